"""Whole strokes of pen, patches of paint, and the black of an unscanned margin, which is neither."""

from typing import cast

import cv2
import numpy as np

from wsi_engine.common.arrays import Pixels, Rgb
from wsi_engine.tissue.clues import Clue, Colours, having
from wsi_engine.tissue.shapes import Plane, closed, distance_px, grown, minus, opened, span_px, touching, within

RIM_PX = 2
"""How far the blurred edge of a stroke reaches."""
STREAK_UM = 130
"""A streaky stroke is first found in patches, up to this far apart."""
STEP_UM = 24
"""Strokes are wide, so they are followed on a coarser lattice."""
PATCH_UM = 300
"""Paint without a colour is known only by its shade, so it must be this wide."""


def find_patches(overview: Pixels, absent: Plane, glass_rgb: Rgb, mpp: float) -> Plane:
    """Flat islands of white or grey that are plainly lighter or darker than the glass, as no hole in tissue is."""
    step = max(1, round(STEP_UM / mpp))
    colours = Colours.of(np.ascontiguousarray(overview[::step, ::step]))
    value, darkest = colours.value, colours.value - colours.chroma
    grey = within(value, 0, 0.8 * max(glass_rgb)) & within(colours.chroma, 0, 8 + np.ptp(glass_rgb))
    odd = within(darkest, max(240, max(glass_rgb) + 12)) | grey & within(minus(grown(value, 3), value), 0, 6)
    odd = closed(odd, 3)
    patches = opened(odd, span_px(PATCH_UM, mpp * step))
    if not patches.any():
        return np.zeros_like(absent)
    # What reaches the edge of the scan is a scanner's fill, or glass of another shade.
    outside = grown(np.ascontiguousarray(absent[::step, ::step]), 3)
    outside[[0, -1]] = outside[:, [0, -1]] = 255
    patches = touching(odd & ~touching(odd, outside), patches)
    fine = cv2.resize(grown(patches, 3), None, fx=step, fy=step, interpolation=cv2.INTER_NEAREST)
    return cast(Plane, fine)[: len(absent), : absent.shape[1]]


def black_margins(clues: Plane) -> Plane:
    """Black that runs along most of a side of the image."""
    black, sides = having(clues, Clue.BLACK), np.zeros_like(clues)
    for side in (np.s_[0], np.s_[-1], np.s_[:, 0], np.s_[:, -1]):
        if black[side].mean() >= 127:
            sides[side] = 255
    return grown(touching(black, sides), 2 * RIM_PX + 3) if sides.any() else sides


def find_pen(overview: Pixels, clues: Plane, mpp: float) -> Plane:
    """Pen with its rim, followed across tissue where it is translucent."""
    pen = having(clues, Clue.PEN)
    if not pen.any():
        return pen
    step = max(1, round(STEP_UM / mpp))
    height, width = clues.shape
    for tint in (Clue.REDDISH, Clue.BLUISH, Clue.DUSKY):
        coarse = clues[::step, ::step]
        strokes = _followed(overview[::step, ::step], having(coarse, tint), having(coarse, Clue.PEN), mpp * step)
        if strokes.any():
            fine = cv2.resize(grown(strokes, 3), None, fx=step, fy=step, interpolation=cv2.INTER_NEAREST)
            pen |= cast(Plane, fine)[:height, :width] & having(clues, tint)
    return grown(pen, 2 * RIM_PX + 1)


def _followed(image: Pixels, tinted: Plane, pen: Plane, mpp: float) -> Plane:
    """The strokes of one tint, continued through pixels of that tint."""
    strokes = opened(tinted & pen, 3)
    if not strokes.any():
        return strokes
    colour = np.percentile(image[strokes > 0], 90, axis=0)
    strokes = closed(strokes, span_px(STREAK_UM, mpp)) & tinted
    # Tissue can have the same tint, and must not be lost. So only a band continues a stroke, about as wide as it
    # is and no brighter in any channel: tissue under a stroke can only darken it.
    band = tinted & (image <= np.minimum(colour + 12, 255).astype(np.uint8)).all(axis=2) * np.uint8(255)
    radius_px = int(distance_px(strokes).max())
    band = opened(closed(band, 3), max(3, radius_px // 2 * 2 - 1))
    band &= ~grown(opened(band, 3 * radius_px | 1), 2 * radius_px + 1)
    return strokes | touching(band, strokes)
