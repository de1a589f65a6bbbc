"""Outlines in ASAP's and ImageScope's XML. Their coordinates are level-0 pixels."""

from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element

import numpy as np
import shapely
from shapely import affinity
from shapely.geometry.base import BaseGeometry

_ASAP_AREAS = ("Polygon", "Rectangle", "Spline")
_RECTANGLE, _ELLIPSE = "1", "2"
_IMAGESCOPE_AREAS = ("0", _RECTANGLE, _ELLIPSE)
"""The other types are arrows, rulers and counters."""


def xml_outlines(root: Element) -> Iterator[tuple[BaseGeometry, str | None]]:
    """Each valid outline, which may be empty, and its label."""
    if root.tag == "ASAP_Annotations":
        return _from_asap(root)
    if root.tag == "Annotations":
        return _from_imagescope(root)
    raise ValueError(f"its root is {root.tag[:40]!r}")


def _from_asap(root: Element) -> Iterator[tuple[BaseGeometry, str | None]]:
    for annotation in root.iter("Annotation"):
        if annotation.get("Type", "Polygon") in _ASAP_AREAS:
            vertices = sorted(annotation.iter("Coordinate"), key=lambda each: int(each.get("Order", 0)))
            group = annotation.get("PartOfGroup")
            yield _polygon(_points(vertices)), group if group and group != "None" else None


def _from_imagescope(root: Element) -> Iterator[tuple[BaseGeometry, str | None]]:
    for layer in root.iter("Annotation"):
        regions = [each for each in layer.iter("Region") if each.get("Type", "0") in _IMAGESCOPE_AREAS]
        # The negative pen cuts holes in the regions of its own layer.
        holes = shapely.union_all([_region(each) for each in regions if each.get("NegativeROA") == "1"])
        for region in regions:
            if region.get("NegativeROA") != "1":
                names = [
                    region.get("Text"),
                    *(each.get("Value") for each in region.iter("Attribute")),
                    layer.get("Name"),
                ]
                yield _region(region).difference(holes), next(filter(None, names), None)


def _region(region: Element) -> BaseGeometry:
    points = _points(region.iter("Vertex"))
    if len(points) != 2 or region.get("Type") not in (_RECTANGLE, _ELLIPSE):
        return _polygon(points)
    (left, top), (right, bottom) = points  # two opposite corners
    if region.get("Type") == _RECTANGLE:
        return shapely.box(left, top, right, bottom)
    circle = shapely.Point((left + right) / 2, (top + bottom) / 2).buffer(1)
    return affinity.scale(circle, (right - left) / 2, (bottom - top) / 2)


def _points(vertices: Iterable[Element]) -> list[list[float]]:
    # Both programs write the decimal comma of the computer's language.
    points = [[float(each.attrib[axis].replace(",", ".")) for axis in "XY"] for each in vertices]
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is not a finite number")
    return points


def _polygon(points: list[list[float]]) -> BaseGeometry:
    polygon = shapely.Polygon(points if len(points) > 2 else None)
    return shapely.make_valid(polygon, method="structure", keep_collapsed=False)
