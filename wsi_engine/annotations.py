"""Annotations as QuPath exports them, for `--roi` and for training."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from shapely.errors import ShapelyError
from shapely.geometry import shape
from shapely.geometry.base import BaseGeometry

from wsi_engine.arrays import Mask
from wsi_engine.errors import UsageError, explain

MAX_BYTES = 500_000_000
_EXPORT = "In QuPath, select the annotations and use File > Export objects as GeoJSON."


@dataclass(frozen=True)
class Annotation:
    outline: BaseGeometry
    """Valid, with an area, in slide pixels."""
    label: str | None


def read_annotations(path: Path) -> list[Annotation]:
    """Every outlined area in a feature collection, a list of features, one feature or a bare geometry.

    Points and lines have no area, and are passed over. So are detections, cells and tiles, if there are annotations.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(
                f"{path}: is larger than {MAX_BYTES // 10**6} MB. Export the annotations without detections."
            )
        features = list(_features(json.loads(path.read_bytes())))
        drawn = [each for each in features if _properties(each).get("objectType", "annotation") == "annotation"]
        found = [_annotation(each) for each in drawn or features if each.get("geometry", each) is not None]
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"{path}: {explain(error)}. Check the path.") from error
    except (ValueError, TypeError, KeyError, IndexError, AttributeError, RecursionError, ShapelyError) as error:
        raise UsageError(f"{path}: is not GeoJSON ({explain(error)}). {_EXPORT}") from error
    areas = [each for each in found if each.outline.area > 0]
    if not areas:
        raise UsageError(f"{path}: outlines no area. {_EXPORT}")
    return areas


def _features(content: Any) -> Iterator[dict[str, Any]]:
    if isinstance(content, list):
        for item in content:
            yield from _features(item)
    elif "features" in content:
        yield from _features(content["features"])
    else:
        yield content


def _properties(feature: dict[str, Any]) -> dict[str, Any]:
    return feature.get("properties") or {}


def _annotation(feature: dict[str, Any]) -> Annotation:
    label = _properties(feature).get("classification")
    if isinstance(label, dict):
        label = label.get("name") or ": ".join(label.get("names", ()))
    outline = shapely.make_valid(shape(feature.get("geometry", feature)), method="structure", keep_collapsed=False)
    return Annotation(shapely.force_2d(outline), str(label) if label else None)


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
