"""From the clues of single pixels to regions of tissue and of ink."""

from dataclasses import dataclass, field

import cv2
import numpy as np

from wsi_engine.common.arrays import Mask, Pixels, Rgb
from wsi_engine.tissue.clues import Clue, find_clues, having
from wsi_engine.tissue.glass import find_glass
from wsi_engine.tissue.ink import black_margins, find_patches, find_pen
from wsi_engine.tissue.shapes import (
    Plane,
    closed,
    crowded,
    distance_px,
    grown,
    mean,
    minus,
    opened,
    span_px,
    touching,
    within,
)

MASK_MPP = 8.0
"""The scale of overview, in um a pixel, that the mask is made for: about one nucleus a pixel."""
FAT_CELL_UM = 130
"""Gaps up to this wide belong to the tissue around them."""
LEAST_STAIN_UM2 = 800
"""A piece with less stain than this in one place, about ten nuclei, is debris..."""
LEAST_UNSTAINED_UM = 300
"""...unless it is this wide, as a piece of pure fat is."""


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
    artefacts: dict[str, Mask] = field(default_factory=dict)
    """Tissue that quality control has taken out of `mask`, by kind; only the kinds that were found."""


def find_tissue(overview: Pixels, mpp: float, scanned: Mask | None = None) -> Tissue:
    """Find the tissue and the ink in an overview at `mpp`. `scanned` is False where the file has no pixels."""
    glass = find_glass(overview, scanned)
    clues = find_clues(overview, glass, mpp)
    if scanned is not None:
        clues *= scanned
    box = _box(clues, _unstained_px(mpp))
    found = _regions(overview[box], clues[box], None if scanned is None else scanned[box], glass.rgb, mpp)
    mask, ink, inked = (np.zeros(clues.shape, bool) for _ in found)
    mask[box], ink[box], inked[box] = found
    return Tissue(mask, ink, inked, glass.rgb)


def _unstained_px(mpp: float) -> int:
    # On a coarse overview a few specks of dust would span the length.
    return max(21, span_px(LEAST_UNSTAINED_UM, mpp))


def _box(clues: Plane, margin_px: int) -> tuple[slice, slice]:
    """The box around every clue, with a margin: the glass outside it costs nothing more."""
    x, y, width, height = cv2.boundingRect(clues)
    return slice(max(0, y - margin_px), y + height + margin_px), slice(max(0, x - margin_px), x + width + margin_px)


def _regions(
    overview: Pixels, clues: Plane, scanned: Mask | None, glass_rgb: Rgb, mpp: float
) -> tuple[Plane, Plane, Plane]:
    """The tissue, the ink and the inked tissue."""
    absent = black_margins(clues)
    if scanned is not None:
        absent[~scanned] = 255
    ink = (
        find_pen(overview, clues, mpp) | find_patches(overview, absent, glass_rgb, mpp) | having(clues, Clue.DIRT)
    ) & ~absent
    tissue = _tissue(clues, grown(ink, 3) | absent, mpp) & ~(ink | absent)
    inked = ink_on_tissue(tissue, ink)
    if (wide := opened(ink, span_px(FAT_CELL_UM, mpp))).any():
        # A whole fragment may lie under translucent pen, with no tissue beside it. Its grain shows through.
        inked |= opened(wide & within(mean(having(clues, Clue.DETAIL), 15), 255 * 0.3), span_px(FAT_CELL_UM, mpp))
    return tissue, ink, inked


def ink_on_tissue(tissue: Plane, ink: Plane) -> Plane:
    """Ink hides what is under it, so it counts as whichever is nearer: tissue or open glass."""
    if not ink.any() or not tissue.any():
        return np.zeros_like(ink)
    to_glass = distance_px(closed(np.maximum(tissue, ink), 5))
    return ink & within(minus(to_glass, distance_px(~tissue)), 1)


def _tissue(clues: Plane, hidden: Plane, mpp: float) -> Plane:
    """Stain, and the grain around it, with the gaps of fat filled."""
    gap_px = span_px(FAT_CELL_UM, mpp)
    stain = having(clues, Clue.STAIN) & ~hidden
    # Unstained detail counts only where it spreads both ways: a scratch or a coverslip's edge is a line.
    tissue = crowded(having(clues, Clue.DETAIL) & ~hidden, gap_px, 0.05) | stain
    tissue = opened(closed(tissue, gap_px), span_px(FAT_CELL_UM / 2, mpp))
    tissue = closed(tissue | stain, span_px(FAT_CELL_UM / 2, mpp))
    least_px = min(max(LEAST_STAIN_UM2 / mpp**2, 4), clues.size / 4)
    stain &= ~grown(hidden, 7)  # Compression smears the colour of ink further than its darkness.
    # A fine line of blue pen is coloured like nuclei, but has no grain around it.
    stain &= ~grown(having(clues, Clue.BLUISH), 15) | within(mean(having(clues, Clue.DETAIL), 15), 255 * 0.65)
    side_px = min(gap_px, 2 * max(clues.shape) + 1)
    seeds = crowded(stain, side_px, least_px / side_px**2)
    del stain
    seeds |= ~grown(~tissue | hidden, _unstained_px(mpp))
    return touching(tissue, seeds)
