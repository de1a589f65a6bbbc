"""Smooth outlines around groups of heatmap cells, in slide pixels."""

import math
from typing import Any, cast

import contourpy
import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from wsi_engine.common.arrays import Indices, Mask
from wsi_engine.geometry.grid import Frame, Grid

_DETAIL_UM = 10
_MAX_RASTER_PX = 1_000_000
"""A region that would need more is traced in less detail, but never in less than its cells have."""
_BLUR_UM = 20
"""Enough to round off a map's steps, and to close a hole of one cell."""
_MARGIN_PX = 12
_BISECTIONS = 7
_PRECISION_PX = 0.25
_SPECK_MM2 = 0.005


def outline(grid: Grid, cells: Indices, tissue: Mask, area_mm2: float) -> BaseGeometry:
    """A valid polygon or multipolygon of this area, around the tissue in these (row, column) cells.

    `tissue` spans the slide's bounds, at any scale. The cells are drawn into a finer raster, cut to the tissue and
    blurred. The outline is the contour at the level that encloses the given area, so smoothing does not shrink it.
    """
    frame, first = grid.frame, cells.min(axis=0)
    inside = np.zeros(cells.max(axis=0) - first + 1, np.float32)
    inside[tuple((cells - first).T)] = 1
    zoom = max(1, min(math.ceil(max(grid.cell_um) / _DETAIL_UM), math.isqrt(_MAX_RASTER_PX // inside.size)))
    raster = np.pad(inside.repeat(zoom, axis=0).repeat(zoom, axis=1), _MARGIN_PX)
    # The size of the raster's pixels and the centre of its first, as x and y in slide pixels.
    step = np.array([grid.x.stride_px * frame.step_x, grid.y.stride_px * frame.step_y]) / zoom
    origin = (first[::-1] * zoom - _MARGIN_PX + 0.5) * step
    on_tissue = raster * _sample(tissue, frame, origin, step, raster.shape)
    # A sliver of tissue can fall between the samples. The faint copy of the cells then gives it a place.
    field = cv2.GaussianBlur(on_tissue + raster / 100, (0, 0), zoom * min(_BLUR_UM / max(grid.cell_um), 0.8))

    traced = _trace(field, area_mm2 / grid.cell_area_mm2 * zoom**2)
    placed = shapely.transform(
        traced, lambda xy: (origin + xy * step).clip(0, (frame.bounds.width, frame.bounds.height))
    )
    rounded = shapely.set_precision(placed, _PRECISION_PX, mode="pointwise")
    shape = rounded if rounded.is_valid else shapely.make_valid(rounded, method="structure", keep_collapsed=False)
    if shape.is_empty:  # it was thinner than the precision
        return shapely.Point(shapely.get_coordinates(placed)[0]).buffer(_PRECISION_PX, cap_style="square")
    parts = shapely.get_parts(shape)
    return parts[0] if len(parts) == 1 else shape


def mask_outline(mask: Mask, frame: Frame) -> BaseGeometry:
    """The parts of a mask that spans the slide's bounds, but for specks. It may be empty."""
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    step = np.array([frame.bounds.width, frame.bounds.height]) / mask.shape[::-1]
    least_px = _SPECK_MM2 / frame.area_mm2 * mask.size
    contours, nesting = cv2.findContours(
        np.pad(mask[y : y + height, x : x + width].view(np.uint8), 1), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE
    )
    rings = {index: ring[:, 0] for index, ring in enumerate(contours) if cv2.contourArea(ring) >= least_px}
    polygons = [
        shapely.Polygon(ring, [hole for other, hole in rings.items() if nesting[0, other, 3] == index])
        for index, ring in rings.items()
        if nesting[0, index, 3] < 0
    ]
    # A contour runs through the centres of the outermost pixels.
    whole = shapely.union_all(shapely.buffer(polygons, 0.5, join_style="mitre", mitre_limit=1.5)).simplify(0.7)
    placed = shapely.transform(
        whole, lambda xy: ((xy + np.array([x, y]) - 0.5).clip(0, mask.shape[::-1]) * step).round(2)
    )
    return shapely.make_valid(placed, method="structure", keep_collapsed=False)


def diameter_mm(shape: BaseGeometry, frame: Frame) -> float:
    """The greatest distance between two points of a shape in slide pixels."""
    corners_um = shapely.get_coordinates(shape.convex_hull) * (frame.mpp_x, frame.mpp_y)
    return float(np.linalg.norm(corners_um[:, None] - corners_um, axis=2).max()) / 1000


def _sample(
    mask: Mask, frame: Frame, origin: NDArray[np.float64], step: NDArray[np.float64], shape: tuple[int, ...]
) -> Mask:
    """The mask at each pixel of a raster; false past the slide's edge."""
    columns = np.floor((origin[0] + np.arange(shape[1]) * step[0]) * mask.shape[1] / frame.bounds.width).astype(int)
    rows = np.floor((origin[1] + np.arange(shape[0]) * step[1]) * mask.shape[0] / frame.bounds.height).astype(int)
    sampled = mask[np.ix_(rows.clip(0, mask.shape[0] - 1), columns.clip(0, mask.shape[1] - 1))]
    return np.asarray(sampled & (rows < mask.shape[0])[:, None] & (columns < mask.shape[1]))


def _trace(field: NDArray[Any], area_px: float) -> shapely.MultiPolygon:
    """The contour that encloses this area to within half a percent, or as nearly as a few bisections find."""
    contours = contourpy.contour_generator(z=field, fill_type=contourpy.FillType.ChunkCombinedOffsetOffset)
    low, high = 0.0, float(field.max())
    for _ in range(_BISECTIONS):
        level = (low + high) / 2
        (points,), (ring_starts,), (polygon_starts,) = cast(Any, contours.filled(level, 2))
        polygons = shapely.from_ragged_array(shapely.GeometryType.POLYGON, points, (ring_starts, polygon_starts))
        excess = shapely.area(polygons).sum() / area_px - 1
        if abs(excess) < 0.005:
            break
        low, high = (level, high) if excess > 0 else (low, level)
    # Keeping the topology would take quadratic time in a polygon's holes. `outline` repairs what this breaks.
    simplified = shapely.simplify(polygons, 0.08, preserve_topology=False)
    return shapely.MultiPolygon(list(shapely.get_parts(np.where(shapely.is_empty(simplified), polygons, simplified))))
