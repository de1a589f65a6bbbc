"""Where the tissue is, found on a small overview of the slide."""

from dataclasses import dataclass

import numpy as np

from wsi_engine.arrays import Mask, Pixels, Rgb

MASK_MPP = 8.0
"""The scale of overview, in um a pixel, that the mask is made for."""


@dataclass(frozen=True)
class Tissue:
    """Masks in the overview's frame."""

    mask: Mask
    ink: Mask
    inked_tissue: Mask
    glass_rgb: Rgb


def find_tissue(overview: Pixels, mpp: float, scanned: Mask | None = None) -> Tissue:
    """Find the tissue. `scanned` is False where the file has no pixels."""
    mask = overview.max(axis=2) - overview.min(axis=2) > 12
    if scanned is not None:
        mask &= scanned
    return Tissue(mask, np.zeros_like(mask), np.zeros_like(mask), (243, 243, 243))


def brightfield_problem(overview: Pixels, scanned: Mask | None = None) -> str | None:
    """Say why this is not a brightfield colour image, or return None."""
    pixels = overview if scanned is None else overview[scanned]
    if pixels.size and pixels.mean() < 30:
        return "its background is dark, as in fluorescence"
    return None
