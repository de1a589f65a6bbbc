"""Drawing results over a picture of the slide. The report shows the same layers, in the same colours."""

import math
from typing import Any, NamedTuple, cast

import cv2
import numpy as np
import shapely
import simplejpeg
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from wsi_engine.analysis.record import Analysis
from wsi_engine.common.arrays import Mask, Pixels, Rgb
from wsi_engine.geometry.resample import resize
from wsi_engine.model import Card
from wsi_engine.outputs.colours import INK, OUTLINE, OUTSIDE_ROI, UNREADABLE, class_colours
from wsi_engine.summary import RegionSummary

VEIL_OPACITY = 0.75
_HATCH_PX = 8


class LeftOut(NamedTuple):
    name: str
    mask: Mask
    colour: Rgb
    hatched: bool
    """Otherwise it lies under a veil."""


def left_out(analysis: Analysis) -> list[LeftOut]:
    """What was not analysed, and why; only the kinds that this slide has."""
    kinds = [LeftOut("ink, left out", analysis.survey.ink, INK, True)]
    if analysis.summary.scope == "roi":
        outside = analysis.survey.tissue & ~analysis.analysed & ~analysis.unreadable
        kinds.insert(0, LeftOut("outside the region of interest", outside, OUTSIDE_ROI, False))
    kinds.append(LeftOut("unreadable", analysis.unreadable, UNREADABLE, True))
    return [kind for kind in kinds if kind.mask.any()]


def tint_opacity(card: Card) -> float:
    """Light enough to see the tissue; heavier where kinds of healthy tissue must be told apart over the stain."""
    return 0.4 if card.first_lesion == 1 else 0.6


def class_tints(card: Card) -> NDArray[np.float64]:
    """Red, green, blue and strength (0 to 1) for each class, and last for a cell off tissue.

    A single healthy class is tinted faintly, so that lesions stand out.
    """
    healthy = 0.27 if card.first_lesion == 1 else 1
    colours = class_colours(card).values()
    return np.array([*((*rgb, healthy if at < card.first_lesion else 1) for at, rgb in enumerate(colours)), [0] * 4])


def outlined(analysis: Analysis) -> list[tuple[RegionSummary, BaseGeometry]]:
    """The regions worth a line. One image is one region, whose outline would say nothing."""
    if analysis.summary.scope == "image":
        return []
    return list(zip(analysis.summary.regions, analysis.outlines, strict=True))


def rings(analysis: Analysis, outline: BaseGeometry, picture: Pixels) -> list[NDArray[np.float64]]:
    """An outline's outer and inner edges, in the picture's pixels."""
    bounds = analysis.heatmap.grid.frame.bounds
    scale = np.array(picture.shape[1::-1]) / (bounds.width, bounds.height)
    return [shapely.get_coordinates(ring) * scale for ring in shapely.get_rings(shapely.get_parts(outline))]


def mask_on(mask: Mask, picture: Pixels) -> NDArray[np.uint8]:
    """A mask of the slide at the picture's size, as 0 and 255. Shrinking keeps even small parts in sight."""
    height_px, width_px = picture.shape[:2]
    levels = resize(mask.view(np.uint8) * np.uint8(255), width_px, height_px)
    least = 0 if mask.shape[0] > height_px else 127
    return cast(NDArray[np.uint8], cv2.threshold(levels, least, 255, cv2.THRESH_BINARY)[1])


def cells_on(analysis: Analysis, values: NDArray[Any], picture: Pixels) -> NDArray[Any]:
    """Spread a value for each heatmap cell over the pixels of the picture."""
    columns, rows = (
        np.searchsorted(edges, (np.arange(count) + 0.5) * edges[-1] / count, side="right") - 1
        for edges, count in zip(analysis.heatmap.grid.cell_edges(), picture.shape[1::-1], strict=True)
    )
    return np.asarray(values.take(columns, axis=1).take(rows, axis=0))


def paint_classes(analysis: Analysis, picture: Pixels) -> Pixels:
    """Tint the analysed tissue with each cell's class, and mark what was left out."""
    tints, classes = class_tints(analysis.card), analysis.heatmap.cell_classes
    opacity = tints[:, 3:] * tint_opacity(analysis.card)
    kept, added = (
        cells_on(analysis, np.rint(table).astype(np.uint8)[classes], picture)
        for table in ((1 - opacity) * np.full(3, 255), tints[:, :3] * opacity)
    )
    cv2.add(cv2.multiply(picture, kept, kept, scale=1 / 255), added, added)
    painted = cast(Pixels, cv2.copyTo(added, mask_on(analysis.analysed, picture), picture.copy()))
    for kind in left_out(analysis):
        mark(painted, mask_on(kind.mask, picture), kind)
    return painted


def mark(picture: Pixels, mask: NDArray[np.uint8], kind: LeftOut) -> None:
    """Hatch or veil an area, in place."""
    if not kind.hatched:
        veil = np.column_stack([np.eye(3) * (1 - VEIL_OPACITY), np.array(kind.colour) * VEIL_OPACITY])
        cv2.copyTo(cv2.transform(picture, veil), mask, picture)
        return
    rows, columns = np.nonzero(mask)
    stripes = (rows + columns) % _HATCH_PX < _HATCH_PX // 2
    picture[rows, columns] = np.where(stripes[:, None], kind.colour, 255)
    cv2.drawContours(picture, cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0], -1, kind.colour)


def paint_outlines(analysis: Analysis, picture: Pixels) -> None:
    """Outline each region in place: boldly if it counts towards the label, and the most severe on top."""
    colours, line_px = class_colours(analysis.card), 1 + max(picture.shape) // 1500
    for region, outline in outlined(analysis)[::-1]:
        lines = [np.rint(ring).astype(np.int32) for ring in rings(analysis, outline, picture)]
        if region.counts:
            cv2.polylines(picture, lines, True, OUTLINE, 2 * line_px + 2)
        cv2.polylines(picture, lines, True, colours[region.label], line_px + region.counts)


def fit(picture: Pixels, side_px: int) -> Pixels:
    """Resize so that the longer side is this long."""
    zoom = side_px / max(picture.shape[:2])
    return resize(picture, max(1, round(picture.shape[1] * zoom)), max(1, round(picture.shape[0] * zoom)))


def to_jpeg(picture: Pixels) -> bytes:
    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(picture), quality=85, colorsubsampling="420"))


def scale_bar(longest_um: float) -> tuple[float, str]:
    """The longest bar of 1, 2 or 5 times a power of ten that fits: its length in um, and its caption."""
    power = 10.0 ** math.floor(math.log10(longest_um))
    length_um = max(step * power for step in (0.5, 1, 2, 5) if step * power <= longest_um)
    return length_um, f"{length_um / 1000:g} mm"
