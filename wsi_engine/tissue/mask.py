"""From the clues of single pixels to regions of tissue and of ink."""

from dataclasses import dataclass

import cv2
import numpy as np

from wsi_engine.arrays import Mask, Pixels, Rgb
from wsi_engine.tissue.clues import Clue, find_clues, having
from wsi_engine.tissue.glass import find_glass
from wsi_engine.tissue.shapes import Plane, closed, crowded, distance_px, grown, opened, span_px, touching

MASK_MPP = 8.0
"""The scale of overview, in um a pixel, that the mask is made for: about one nucleus a pixel."""
FAT_CELL_UM = 130
"""Gaps up to this wide belong to the tissue around them."""
LEAST_STAIN_UM2 = 800
"""A piece with less stain than this in one place, about ten nuclei, is debris..."""
LEAST_UNSTAINED_UM = 300
"""...unless it is this wide, as a piece of pure fat is."""
PEN_RIM_PX = 2
WIDEST_PEN_UM = 1500


@dataclass(frozen=True)
class Tissue:
    """What an overview shows. The masks have its shape."""

    mask: Mask
    """Tissue to classify."""
    ink: Mask
    """Pen, margin ink, coverslip edges and dust: left out."""
    inked_tissue: Mask
    """The part of `ink` that lies on or in tissue."""
    glass_rgb: Rgb
    """The colour of the glass, or a near-white where the image shows none."""


def find_tissue(overview: Pixels, mpp: float, scanned: Mask | None = None) -> Tissue:
    """Find the tissue and the ink in an overview at `mpp`. `scanned` is False where the file has no pixels."""
    glass = find_glass(overview, scanned)
    clues = find_clues(overview, glass, mpp)
    if scanned is not None:
        clues *= scanned
    mask, ink, inked = (np.zeros(clues.shape, bool) for _ in range(3))
    for window in _windows(clues, span_px(LEAST_UNSTAINED_UM, mpp)):
        part = clues[window]
        absent = _black_margins(part)
        if scanned is not None:
            absent[~scanned[window]] = 255
        pen = _pen(part, mpp)
        marks = (pen | having(part, Clue.DIRT)) & ~absent
        tissue = _tissue(part, grown(marks, 3) | absent, mpp) & ~(marks | absent)
        del pen, absent
        mask[window], ink[window] = tissue, marks
        if marks.any() and tissue.any():
            # Ink hides what is under it, so it counts as whichever is nearer: tissue or glass.
            inked[window] = marks & (distance_px(~tissue) <= distance_px(tissue | marks))
    return Tissue(mask, ink, inked, glass.rgb)


def _windows(clues: Plane, margin_px: int) -> list[tuple[slice, slice]]:
    """The box around every clue, with a margin; none on blank glass."""
    x, y, width, height = cv2.boundingRect(clues)
    if not width:
        return []
    return [np.s_[max(0, y - margin_px) : y + height + margin_px, max(0, x - margin_px) : x + width + margin_px]]


def _black_margins(clues: Plane) -> Plane:
    """Black that runs along most of a side of the image. It is unscanned canvas, and so not ink."""
    black, sides = having(clues, Clue.BLACK), np.zeros_like(clues)
    for side in (np.s_[0], np.s_[-1], np.s_[:, 0], np.s_[:, -1]):
        if black[side].mean() >= 127:
            sides[side] = 255
    return grown(touching(black, sides), 2 * PEN_RIM_PX + 3) if sides.any() else sides


def _pen(clues: Plane, mpp: float) -> Plane:
    """Pen with its blurred rim, followed across tissue where it is translucent."""
    pen = having(clues, Clue.PEN)
    if not pen.any():
        return pen
    for tint in (Clue.REDDISH, Clue.BLUISH, Clue.DUSKY):
        x, y, width, height = cv2.boundingRect(strokes := having(clues, tint) & pen)
        if min(width, height) < 5:
            continue
        radius_px = min(int(distance_px(strokes).max()), span_px(WIDEST_PEN_UM, mpp) // 2)
        if radius_px < 3:
            continue
        del strokes
        # Tissue can have the same colour, so only a band about as wide as the stroke itself continues it.
        band = opened(having(clues, tint), radius_px // 2 * 2 - 1)
        band &= ~grown(opened(band, 3 * radius_px | 1), 2 * radius_px + 1)
        pen |= touching(band, opened(having(clues, tint) & pen, 3))
    return grown(pen, 2 * PEN_RIM_PX + 1)


def _tissue(clues: Plane, hidden: Plane, mpp: float) -> Plane:
    """Stain, and the grain around it, with the gaps of fat filled."""
    gap_px = span_px(FAT_CELL_UM, mpp)
    stain = having(clues, Clue.STAIN) & ~hidden
    # Unstained detail counts only where it spreads both ways: a scratch or a coverslip's edge is a line.
    tissue = crowded(having(clues, Clue.DETAIL) & ~hidden, gap_px, 0.05) | stain
    tissue = opened(closed(tissue, gap_px), span_px(FAT_CELL_UM / 2, mpp))
    tissue = closed(tissue | stain, span_px(FAT_CELL_UM / 2, mpp))
    least_px = min(max(LEAST_STAIN_UM2 / mpp**2, 4), clues.size / 4)
    seeds = crowded(stain, gap_px, least_px / gap_px**2)
    del stain
    seeds |= ~grown(~tissue | hidden, max(21, span_px(LEAST_UNSTAINED_UM, mpp)))
    return touching(tissue, seeds)
