"""Quality control: the tissue that is out of focus, folded, under a bubble or under pen."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_engine.common.arrays import Floats, Mask, Pixels, Rgb
from wsi_engine.geometry.grid import Box
from wsi_engine.tissue.bubbles import find_bubbles
from wsi_engine.tissue.clues import Colours
from wsi_engine.tissue.folds import find_folds
from wsi_engine.tissue.mask import Tissue, ink_on_tissue
from wsi_engine.tissue.shapes import Plane, closed, grown, opened, plane_of
from wsi_engine.tissue.texture import (
    CELL_PX,
    Texture,
    cell_means,
    find_blur,
    find_veil,
    showing_through,
    softness,
    without_blur,
)

Measure = Callable[[Sequence[Box]], Iterable[Floats]]
"""Gives `measure_texture` of the slide in boxes of the overview."""
_BLOCK_CELLS = 16
_LEAST_BLOCKS = 8
_SHARE_OF_BLOCKS = 0.08
_MARGIN_PX = 60


def set_artefacts_aside(overview: Pixels, mpp: float, tissue: Tissue, measure: Measure, *, by_darkness: bool) -> Tissue:
    """Take them out of the mask. `by_darkness` also finds folds and pen by how little light they let through."""
    x, y, width, height = cv2.boundingRect((tissue.mask | tissue.ink).view(np.uint8))
    if not width:
        return tissue
    left, top = max(0, x - _MARGIN_PX), max(0, y - _MARGIN_PX)
    box = np.s_[top : y + height + _MARGIN_PX, left : x + width + _MARGIN_PX]
    image, mask, ink = np.ascontiguousarray(overview[box]), plane_of(tissue.mask[box]), plane_of(tissue.ink[box])

    def measure_here(boxes: Sequence[Box]) -> Iterable[Floats]:
        return measure([each.moved(left, top) for each in boxes])

    texture, blurred, under_pen = _look_closely(
        image, mask, ink, tissue.glass_rgb, measure_here, by_darkness=by_darkness
    )
    blurred = _in_pixels(blurred, mask.shape)
    folded = find_folds(image, mpp, mask, tissue.glass_rgb) if by_darkness else np.zeros_like(mask)
    bubble = find_bubbles(image, mpp)
    inked = plane_of(tissue.inked_tissue[box])
    # The overview takes a bubble's rim for ink, and blurred tissue too if it is blue.
    mistaken = ink & (blurred | inked & bubble)
    mask, ink = mask | mistaken, ink & ~mistaken
    if under_pen.any():
        # The mask keeps clear of the ink that the overview found, which would leave a seam within a stroke.
        pen = _in_pixels(grown(under_pen, 3), mask.shape) & (mask | closed(mask | ink, 7) & ~ink) & ~(folded | bubble)
        mask, ink = mask & ~pen, ink | pen
        inked |= ink_on_tissue(mask, ink) | _in_pixels(showing_through(under_pen, texture), mask.shape) & pen

    def placed(plane: Plane) -> Mask:
        whole = np.zeros_like(tissue.mask)
        whole[box] = plane
        return whole

    found = {"out_of_focus": blurred & ~(bubble | folded), "folded": folded & ~bubble, "bubble": bubble}
    return replace(
        tissue,
        mask=placed(mask & ~(bubble | folded | blurred)),
        ink=placed(ink),
        inked_tissue=placed(inked & ink),
        artefacts={kind: placed(part) for kind, plane in found.items() if (part := plane & mask).any()},
    )


def _look_closely(
    overview: Pixels, tissue: Plane, ink: Plane, glass_rgb: Rgb, measure: Measure, *, by_darkness: bool
) -> tuple[Texture, Plane, Plane]:
    """The texture of the cells that were looked at, and which of them are blurred and which under pen.

    To read all tissue twice would slow a run. So blocks are read in the order of the overview's hints, together with
    the neighbours of whatever was found, until a batch of them shows nothing new.
    """
    blue_ink = ink.copy()
    if ink.any():
        colours = Colours.of(overview[ink > 0][None])
        blue_ink[ink > 0] = (colours.hued((228, 250)) & ~colours.saturated(0.5))[0]
    on_tissue, covered = (cell_means(tissue | other, CELL_PX) > 127 for other in (blue_ink, ink))
    hints = np.where(on_tissue, softness(overview, glass_rgb), np.inf)
    waiting, by_block = _by_block(on_tissue, np.maximum), _by_block(hints, np.minimum)
    ranks = by_block.reshape(2, -1).argsort(kind="stable").argsort().min(axis=0).reshape(waiting.shape)
    batch = max(_LEAST_BLOCKS, round(_SHARE_OF_BLOCKS * waiting.sum()))
    values = np.full((len(fields(Texture)), *on_tissue.shape), np.nan, np.float32)
    white = min(1, max(0.5, float(overview[..., 1].max()) / glass_rgb[1]))
    texture = Texture(*values)
    blurred = veiled = np.zeros(on_tissue.shape, np.uint8)
    side_px, whole = _BLOCK_CELLS * CELL_PX, Box(0, 0, tissue.shape[1], len(tissue))
    while waiting.any():
        chosen = _by_block(grown(blurred | veiled, 7) > 0, np.maximum) | (ranks <= np.sort(ranks[waiting])[:batch][-1])
        places = np.argwhere(chosen & waiting).tolist()
        boxes = [Box(x, y, x + 1, y + 1).scaled(side_px, side_px).intersect(whole) for y, x in places]
        for (y, x), found in zip(places, measure(boxes), strict=True):
            values[:, y * _BLOCK_CELLS : (y + 1) * _BLOCK_CELLS, x * _BLOCK_CELLS : (x + 1) * _BLOCK_CELLS] = found
        waiting &= ~chosen
        before = blurred | veiled
        blurred = find_blur(texture, on_tissue)
        veiled = find_veil(texture, white) & plane_of(covered) if by_darkness else veiled
        if not ((blurred | veiled) & ~before).any():
            break
    pen = without_blur(veiled, texture, on_tissue)
    return texture, opened((blurred | veiled) & ~grown(pen, 3) & plane_of(on_tissue), 3), pen


def _by_block(cells: NDArray[Any], reduce: np.ufunc) -> NDArray[Any]:
    for axis in (-2, -1):
        cells = reduce.reduceat(cells, np.arange(0, cells.shape[axis], _BLOCK_CELLS), axis=axis)
    return cells


def _in_pixels(cells: Plane, shape: tuple[int, ...]) -> Plane:
    smooth = cv2.resize(cells, None, fx=CELL_PX, fy=CELL_PX, interpolation=cv2.INTER_LINEAR)
    return plane_of(cast(Plane, smooth)[: shape[0], : shape[1]] > 127)
