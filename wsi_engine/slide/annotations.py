"""Annotations as QuPath, ASAP and ImageScope save them, for `--roi` and for training."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree
from zipfile import BadZipFile, ZipFile

import numpy as np
import shapely
from shapely import affinity
from shapely.errors import ShapelyError
from shapely.geometry import shape
from shapely.geometry.base import BaseGeometry

from wsi_engine.common.arrays import Mask
from wsi_engine.errors import UsageError, explain
from wsi_engine.geometry.grid import Box
from wsi_engine.slide.annotation_xml import xml_outlines

MAX_BYTES = 150_000_000
MAX_VERTICES = 3_000_000
"""With the last, this keeps parsing under 1 GiB, whatever a file holds."""
_EXPORT = "In QuPath, select the annotations and use File > Export objects as GeoJSON."
_MEMBER = re.compile(r"(?i)[^.].*\.((geo)?json|xml)")
_XML_START = re.compile(rb"(\xef\xbb\xbf)?\s*<")
_CORES = ("tmaCore", "tma_core", "TMACoreObject")
_DETECTIONS = ("detection", "cell", "tile", "PathDetectionObject", "PathCellObject", "PathTileObject")


@dataclass(frozen=True)
class Annotation:
    outline: BaseGeometry
    """Valid, with an area, in slide pixels unless `on_canvas`."""
    label: str | None
    on_canvas: bool = False
    """ASAP counts from the canvas's corner, where QuPath counts from that of the scanned part."""
    by_engine: bool = False
    """It is a region of a run's `regions.geojson`, still under the name and class that the run gave it."""


def read_annotations(path: Path) -> list[Annotation]:
    """Every outlined area in an XML file, or in GeoJSON: a collection or list of features, one, or a bare geometry.

    Points and lines have no area, and are passed over. So are TMA cores if there are annotations, and detections, cells
    and tiles if there are either. Planes are not told apart. The file may be a `.zip` or `.gz`, as QuPath offers.
    """
    try:
        contents = list(_unpack(path))
        is_xml = path.suffix.lower() == ".xml" or any(_XML_START.match(content) for content in contents)
        found = _from_xml(path, contents) if is_xml else _from_geojson(path, contents)
    except UsageError:
        raise
    except (gzip.BadGzipFile, BadZipFile, EOFError, zlib.error, NotImplementedError) as error:
        raise UsageError(f"{path}: cannot be unpacked ({explain(error)}). {_EXPORT}") from error
    except OSError as error:
        raise UsageError(f"{path}: {explain(error)}. Check the path.") from error
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RuntimeError, ShapelyError) as error:
        raise UsageError(f"{path}: is not GeoJSON ({explain(error)}). {_EXPORT}") from error
    areas = [each for each in found if each.outline.area > 0]
    if not areas:
        raise UsageError(f"{path}: outlines no area. {_EXPORT}")
    return areas


def _from_geojson(path: Path, contents: list[bytes]) -> list[Annotation]:
    _check_vertices(path, sum(content.count(mark) for content in contents for mark in b",[{") / 3)
    features = [feature for content in contents for feature in _features(json.loads(content))]
    best = min(map(_rank, features), default=0)
    return [_annotation(each) for each in features if _rank(each) == best]


def _from_xml(path: Path, contents: list[bytes]) -> list[Annotation]:
    _check_vertices(path, sum(content.count(mark) for content in contents for mark in b"<=") / 1.5)
    try:
        if any(b"<!ENTITY" in content.replace(b"\0", b"") for content in contents):
            raise ValueError("it defines entities")
        roots = [ElementTree.fromstring(content) for content in contents]
        return [Annotation(*each, root.tag == "ASAP_Annotations") for root in roots for each in xml_outlines(root)]
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UsageError(
            f"{path}: is not ASAP's or ImageScope's XML ({explain(error)}). Save the annotations again."
        ) from error


def _check_vertices(path: Path, count: float) -> None:
    """`count` is of vertices in GeoJSON, or of whatever takes as much memory to parse."""
    if count > MAX_VERTICES:
        raise UsageError(f"{path}: holds too many vertices. Export the annotations without detections.")


def _unpack(path: Path) -> Iterator[bytes]:
    def check(size_bytes: int) -> None:
        if size_bytes > MAX_BYTES:
            raise UsageError(
                f"{path}: holds more than {MAX_BYTES // 10**6} MB. Export the annotations without detections."
            )

    check(path.stat().st_size)
    if not path.is_file():
        raise UsageError(f"{path}: is not a file. Check the path.")
    match path.suffix.lower():
        case ".zip":
            with ZipFile(path) as archive:
                members = [each for each in archive.infolist() if _MEMBER.fullmatch(PurePosixPath(each.filename).name)]
                check(sum(member.file_size for member in members))
                yield from map(archive.read, members)
        case ".gz":
            with gzip.open(path) as file:
                check(file.seek(MAX_BYTES + 1))  # stops at the end, and keeps nothing
                file.seek(0)
                yield file.read()
        case _:
            yield path.read_bytes()


def _features(content: Any) -> Iterator[dict[str, Any]]:
    """Those with a geometry. Where a script exported the hierarchy, its root has none, and the rest are nested."""
    if isinstance(content, list):
        for item in content:
            yield from _features(item)
    elif "features" in content or "root" in content:
        yield from _features(content.get("features", content.get("root")))
    else:
        if content.get("geometry", content) and not _properties(content).get("isMissing"):
            yield content
        yield from _features(_properties(content).get("childObjects", []))


def _properties(feature: dict[str, Any]) -> dict[str, Any]:
    return feature.get("properties") or {}


def _rank(feature: dict[str, Any]) -> int:
    """As in QuPath, whatever is of no known kind is an annotation. Releases before 0.4 named the kind elsewhere."""
    properties = _properties(feature)
    kind = properties.get("objectType") or properties.get("object_type") or feature.get("id")
    return 2 if kind in _DETECTIONS else int(kind in _CORES)


def _annotation(feature: dict[str, Any]) -> Annotation:
    label = _properties(feature).get("classification")
    if isinstance(label, dict):
        label = label.get("name") or ": ".join(label.get("names", ()))
    with np.errstate(invalid="ignore"):
        drawn = shapely.force_2d(shape(feature.get("geometry", feature)))
    if not np.isfinite(shapely.get_coordinates(drawn)).all():
        raise ValueError("a coordinate is not a finite number")
    label = str(label) if label else None
    name = re.fullmatch(r"\d+: (.*?)( \(below limits\))?", str(_properties(feature).get("name")))
    by_engine = bool(name and label and name[1] == label.replace("_", " "))
    return Annotation(shapely.make_valid(drawn, method="structure", keep_collapsed=False), label, by_engine=by_engine)


def in_slide_pixels(outline: BaseGeometry, bounds: Box) -> BaseGeometry:
    """An outline in canvas pixels, on a slide whose scanned part is this box."""
    return affinity.translate(outline, -bounds.left, -bounds.top)


def rasterise(outline: BaseGeometry, size_px: tuple[int, int], mask_shape: tuple[int, ...]) -> Mask:
    """The pixels whose centres lie in the outline, of a mask that spans a slide of this width and height."""
    xs, ys = ((np.arange(count) + 0.5) * size / count for size, count in zip(size_px, mask_shape[1::-1], strict=True))
    mask = np.zeros(mask_shape[:2], bool)
    for part in shapely.get_parts(outline):
        shapely.prepare(part)
        left, top, right, bottom = part.bounds
        columns, rows = slice(*np.searchsorted(xs, (left, right))), slice(*np.searchsorted(ys, (top, bottom)))
        mask[rows, columns] |= shapely.contains_xy(part, xs[None, columns], ys[rows, None])
    return mask
