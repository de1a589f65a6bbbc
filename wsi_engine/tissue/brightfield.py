"""Telling brightfield colour from the images that a model of stained tissue must not be given."""

import cv2
import numpy as np

from wsi_engine.common.arrays import Mask, Pixels
from wsi_engine.tissue.clues import BLUE, BROWN, GREEN, Colours
from wsi_engine.tissue.glass import FILL_WHITE, GLASS_CHROMA
from wsi_engine.tissue.shapes import Plane, closed, crowded, grown, minus, opened, within

MOST_SAMPLES = 500_000
DARK = 40
DARK_FIELD = "it is bright on a dark ground, like fluorescence or dark-field"


def brightfield_problem(overview: Pixels, scanned: Mask | None = None) -> str | None:
    """Say why an overview is not brightfield colour, or return None. Blank glass is no problem."""
    if scanned is not None:
        x, y, width, height = cv2.boundingRect(scanned.astype(np.uint8))
        if not width:
            return None
        overview, scanned = overview[y : y + height, x : x + width], scanned[y : y + height, x : x + width]
    step = int((overview.shape[0] * overview.shape[1] / MOST_SAMPLES) ** 0.5) + 1
    sampled = np.ascontiguousarray(overview[::step, ::step])
    colours = Colours.of(sampled)
    seen = np.full_like(colours.value, 255) if scanned is None else scanned[::step, ::step] * np.uint8(255)
    if not (seen & within(colours.chroma, 4)).any():
        return _grey_problem(colours.value, seen)
    if _is_miscoded(sampled, colours, seen):
        return "its glass is magenta or salmon, as when a converter has mixed up RGB and YCbCr"
    return _colour_problem(colours, seen)


def _share(part: Plane, whole: Plane) -> float:
    return cv2.countNonZero(part & whole) / max(1, cv2.countNonZero(whole))


def _is_miscoded(image: Pixels, colours: Colours, seen: Plane) -> bool:
    """Grey glass turns salmon where its YCbCr is shown as RGB, and magenta where its RGB is decoded as YCbCr."""
    red, green, blue = (np.ascontiguousarray(image[..., channel]) for channel in range(3))
    salmon = within(red, 170) & within(green, 121, 135) & within(blue, 121, 135)
    magenta = within(red, 248) & within(green, 105, 145) & within(blue, 248)
    # Eosin can have either colour, but then in every shade: it is not flat, and not the brightest thing in view.
    flat = within(minus(grown(green, 3), green), 0, 3)
    brighter = within(green, 165, FILL_WHITE - 1) & within(colours.chroma, 0, GLASS_CHROMA)
    return _share((salmon | magenta) & flat, seen) > max(0.01, _share(brighter, seen))


def _grey_problem(grey: Plane, seen: Plane) -> str | None:
    """Glass can be perfectly grey, with black pen or margins too; but it has no grain, and no black around shapes."""
    lit = within(grey, 90) & seen
    if _share(lit, seen) < 0.5:
        _, _, width, height = cv2.boundingRect(lit)
        if not width or cv2.countNonZero(lit) < 0.9 * width * height:
            return "it has no colour and is mostly black, like a mask or one fluorescence channel"
    grain = crowded(within(minus(closed(grey, 3), grey), 12) & seen, 9, 0.15)
    if cv2.countNonZero(opened(closed(grain, 5), 11)) >= min(400, grey.size / 4):
        return "it is greyscale, so the stains cannot be told apart"
    return None


def _colour_problem(colours: Colours, seen: Plane) -> str | None:
    margins = within(colours.value, 0, 10) | opened(within(colours.value, 0, DARK) & within(colours.chroma, 0, 3), 5)
    shown = seen & ~margins  # Black margins say nothing either way.
    bright = within(colours.value - colours.chroma, 100)
    stained = colours.hued((215, BROWN[1])) & within(colours.value, DARK) & ~colours.saturated(0.88)
    stained &= ~(colours.hued(BLUE) & colours.saturated(0.7))  # DAPI is a purer blue than haematoxylin.
    if _share(bright | stained, shown) < 0.3:
        return DARK_FIELD
    # Margins and pen are solid; the dark of a dark field runs between the cells.
    dark = within(colours.value, 0, DARK) & seen
    if _share(dark, seen) > 0.3 and _share(grown(dark, 3), seen & ~dark) > 0.5:
        return DARK_FIELD
    # Channels bright enough to fill the field. No usual stain scatters a deep green; pen keeps to its strokes.
    green = colours.hued(GREEN) & colours.saturated(0.3) & within(colours.value, DARK)
    glass = bright & within(colours.value, 170) & within(colours.chroma, 0, 20)
    is_scattered = _share(green & ~grown(opened(green, 5), 3), seen) > 0.04 and _share(grown(green, 15), shown) > 0.6
    if is_scattered and _share(glass, seen) < 0.05:
        return "its colours are those of fluorescence channels, not of a stain"
    return None
