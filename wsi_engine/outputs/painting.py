"""Drawing results over a picture of the slide. The report shows the same layers, in the same colours."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import cv2
import numpy as np
import shapely
import simplejpeg
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from wsi_engine.analysis.record import Analysis
from wsi_engine.analysis.survey import ARTEFACTS
from wsi_engine.common.arrays import Mask, Pixels, Rgb
from wsi_engine.geometry.grid import Box
from wsi_engine.geometry.resample import resize
from wsi_engine.model import Card
from wsi_engine.outputs.colours import ANALYSED, ARTEFACT_COLOURS, OUTLINE, OUTSIDE_ROI, RAMP, UNREADABLE, class_colours
from wsi_engine.summary import RegionSummary

VEIL_OPACITY = 0.75
_HATCH_PX = 8
_SUBPIXEL_BITS = 3
_CLEAR = (0, 0, 0, 0)
_STAIN_LIGHTNESS = 170
_HEALTHY_ALPHA = 45
"""A single healthy class is tinted faintly, so that lesions stand out."""

Tints = tuple[NDArray[Any], NDArray[np.uint8]]
"""Each cell's place in a palette, and that palette in RGBA. Off tissue is -1: the last colour, which is clear."""


class LeftOut(NamedTuple):
    name: str
    mask: Mask
    colour: Rgb
    hatched: bool
    """Otherwise it lies under a veil."""


def left_out(analysis: Analysis) -> list[LeftOut]:
    """What was not analysed, and why; only the kinds that this slide has."""
    kinds = [LeftOut("ink, left out", analysis.survey.ink, ARTEFACT_COLOURS["ink"], True)]
    for kind, mask in analysis.survey.artefacts.items():
        kinds.append(LeftOut(ARTEFACTS[kind], mask, ARTEFACT_COLOURS[kind], True))
    if analysis.summary.scope == "roi":
        outside = analysis.survey.tissue & ~analysis.analysed & ~analysis.unreadable
        kinds.insert(0, LeftOut("outside the region of interest", outside, OUTSIDE_ROI, False))
    kinds.append(LeftOut("unreadable", analysis.unreadable, UNREADABLE, True))
    return [kind for kind in kinds if kind.mask.any()]


def tint_opacity(card: Card) -> float:
    """Light enough to see the tissue; heavier where values, or kinds of healthy tissue, must be told apart."""
    return 0.4 if card.first_lesion == 1 or (card.features and not card.head) else 0.6


def cell_tints(analysis: Analysis) -> Tints:
    """What a picture of the result shows: each cell's class, else the first value, else only what was analysed."""
    card = analysis.card
    if card.values:
        return channel_tints(analysis, card.values[0])
    if card.features:
        return np.where(analysis.heatmap.shares > 0, 0, -1), np.array([(*ANALYSED, 255), _CLEAR], np.uint8)
    palette = np.array([*((*rgb, 255) for rgb in class_colours(card).values()), _CLEAR], np.uint8)
    if card.first_lesion == 1:
        palette[0, 3] = _HEALTHY_ALPHA
    return analysis.heatmap.cell_classes, palette


def channel_tints(analysis: Analysis, name: str) -> Tints:
    """One class's probability, or one value, in the colours of the ramp."""
    ranges = analysis.summary.display_ranges()
    cells, (low, high) = analysis.heatmap.cells[..., list(ranges).index(name)], ranges[name]
    percents = np.rint((cells - low) / (high - low) * 100).clip(0, 100)
    palette = np.vstack([np.column_stack([RAMP, np.full(len(RAMP), 255)]), _CLEAR])
    return np.nan_to_num(percents, nan=-1).astype(np.int8), palette.astype(np.uint8)


def outlined(analysis: Analysis) -> list[tuple[RegionSummary, BaseGeometry]]:
    """The regions worth a line. To a classifier one image is one region, whose outline would say nothing."""
    if analysis.summary.scope == "image" and analysis.card.output == "classes":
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


def cell_px(analysis: Analysis, picture: Pixels) -> NDArray[np.float64]:
    """The width and height of a heatmap cell, in the picture's pixels."""
    grid, frame = analysis.heatmap.grid, analysis.heatmap.grid.frame
    slide_px = np.array([grid.x.stride_px * frame.step_x, grid.y.stride_px * frame.step_y])
    return np.asarray(slide_px * picture.shape[1::-1] / (frame.bounds.width, frame.bounds.height))


def _cells_on(analysis: Analysis, colours: Pixels, picture: Pixels) -> Pixels:
    """Spread a colour for each heatmap cell over the pixels of the picture: smoothly for a map, else in blocks."""
    x, y = 1 / cell_px(analysis, picture)
    to_cells = np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2]])
    flags = cv2.WARP_INVERSE_MAP | (cv2.INTER_LINEAR if analysis.card.output == "map" else cv2.INTER_NEAREST)
    return cast(Pixels, cv2.warpAffine(colours, to_cells, picture.shape[1::-1], None, flags, cv2.BORDER_REPLICATE))


def paint_heatmap(analysis: Analysis, picture: Pixels) -> Pixels:
    """Tint the analysed tissue, and mark what was left out."""
    indices, palette = cell_tints(analysis)
    opacity = palette[:, 3:] / 255 * tint_opacity(analysis.card)
    kept, added = (
        _cells_on(analysis, np.rint(table).astype(np.uint8)[indices], picture)
        for table in ((1 - opacity) * np.full(3, 255), palette[:, :3] * opacity)
    )
    if analysis.card.classes:  # the colour is as dark as the tissue under it, so that nuclei and ducts stay in sight
        lightness = cv2.cvtColor(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
        cv2.multiply(added, lightness, added, scale=1 / _STAIN_LIGHTNESS)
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


def mark_unreadable(pixels: Pixels, view: Box, lost: Iterable[Box]) -> bool:
    """Hatch what was lost of a picture of `view`, and say whether any was. Boxes are in canvas pixels."""
    height, width = pixels.shape[:2]
    mask = np.zeros((height, width), np.uint8)
    for box in lost:
        if not (part := box.intersect(view)).is_empty:
            place = part.moved(-view.left, -view.top).scaled(width / view.width, height / view.height)
            mask[place.top : place.bottom, place.left : place.right] = 255
    if is_lost := bool(mask.any()):
        mark(pixels, mask, LeftOut("unreadable", mask > 0, UNREADABLE, True))
    return is_lost


def paint_outlines(analysis: Analysis, picture: Pixels) -> None:
    """Outline each region in place: boldly if it counts towards the label, and the most severe on top."""
    colours, line_px = class_colours(analysis.card), 1 + max(picture.shape) // 1500
    for region, outline in outlined(analysis)[::-1]:
        lines = [
            np.rint((ring - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32) for ring in rings(analysis, outline, picture)
        ]
        if region.counts:
            cv2.polylines(picture, lines, True, OUTLINE, line_px + 1, cv2.LINE_AA, _SUBPIXEL_BITS)
        cv2.polylines(picture, lines, True, colours[region.label], 1, cv2.LINE_AA, _SUBPIXEL_BITS)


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
