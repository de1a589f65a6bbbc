"""What each pixel looks like, from its colour and the grain around it."""

from dataclasses import dataclass
from enum import IntEnum
from itertools import product
from typing import cast

import cv2
import numpy as np

from wsi_engine.common.arrays import Pixels
from wsi_engine.tissue.glass import GLASS_CHROMA, Glass
from wsi_engine.tissue.shapes import Plane, closed, crowded, grown, mean, minus, within

BLOCK_PX = 496
HALO_PX = 16
FAINTEST_DETAIL = 4
"""In levels of 255: the wall of a fat cell, averaged into a pixel."""
FAINTEST_STAIN = 10

# Hues in degrees, each from its first value upwards and through 360 to its second.
H_AND_E = (250, 345)
BROWN = (13, 50)
GREEN = (70, 200)
BLUE = (201, 249)


class Clue(IntEnum):
    """The bits of a pixel's clues."""

    DETAIL = 1  # A small thing darker than its surroundings: a nucleus, a fibre, a fat cell's wall.
    STAIN = 2  # Coloured by haematoxylin, eosin or DAB.
    PEN = 4  # A colour that no stain has, or a smooth patch that is neither glass nor H&E.
    DIRT = 8  # Small, dark and colourless: dust, a coverslip's edge, black margin ink.
    REDDISH = 16  # These three could be tissue under translucent pen, or just tissue.
    BLUISH = 32
    DUSKY = 64
    BLACK = 128  # As some scanners fill what they did not scan.


@dataclass(frozen=True)
class Colours:
    """Planes of an image. `value` is its brightest channel, and `chroma` that less its darkest."""

    green: Plane
    value: Plane
    chroma: Plane
    half_degrees: Plane

    @classmethod
    def of(cls, image: Pixels) -> "Colours":
        red, green, blue = cast(tuple[Plane, ...], cv2.split(image))
        hue, _, value = cast(tuple[Plane, ...], cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2HSV)))
        return cls(green, value, value - np.minimum(np.minimum(red, green), blue), hue)

    def hued(self, degrees: tuple[int, int]) -> Plane:
        first, last = (degrees[0] + 1) // 2, degrees[1] // 2
        if first <= last:
            return within(self.half_degrees, first, last)
        return ~within(self.half_degrees, last + 1, first - 1)

    def saturated(self, share: float) -> Plane:
        return within(minus(self.chroma, cast(Plane, cv2.convertScaleAbs(self.value, alpha=share))), 1)


def having(clues: Plane, clue: int) -> Plane:
    """The pixels that have any of the bits."""
    return within(clues & np.uint8(clue), 1)


def find_clues(overview: Pixels, glass: Glass, mpp: float) -> Plane:
    """The `Clue` bits of every pixel. Working in blocks bounds the memory and lets bare glass be skipped."""
    height, width = overview.shape[:2]
    clues = np.zeros((height, width), np.uint8)
    for y, x in product(range(0, height, BLOCK_PX), range(0, width, BLOCK_PX)):
        top, left = min(y, HALO_PX), min(x, HALO_PX)
        block = overview[y - top : y + BLOCK_PX + HALO_PX, x - left : x + BLOCK_PX + HALO_PX]
        if not _is_bare(block, glass):
            found = _block_clues(block, glass, mpp)
            clues[y : y + BLOCK_PX, x : x + BLOCK_PX] = found[top : top + BLOCK_PX, left : left + BLOCK_PX]
    return clues


def _is_bare(block: Pixels, glass: Glass) -> bool:
    darkest = block.min(axis=0).min(axis=0)
    return bool((darkest > np.array(glass.rgb) - FAINTEST_DETAIL).all())


def _block_clues(block: Pixels, glass: Glass, mpp: float) -> Plane:
    # Taking out the glass's tint only ever darkens, so that nothing clips.
    white = min(glass.rgb)
    colours = Colours.of(cast(Pixels, cv2.transform(block, np.diag(white / np.array(glass.rgb)))))
    green, value, chroma = colours.green, colours.value, colours.chroma
    h_and_e, blue, brown = (colours.hued(hues) for hues in (H_AND_E, BLUE, BROWN))
    # Glass of a second shade gains a colour from that correction, so a strong colour must have been there before it.
    r, g, b = cast(tuple[Plane, ...], cv2.split(block))
    sure_chroma = np.minimum(chroma, np.maximum(np.maximum(r, g), b) - np.minimum(np.minimum(r, g), b))
    vivid = within(sure_chroma, GLASS_CHROMA)
    tinted = within(chroma, max(FAINTEST_STAIN, 5 * glass.noise))

    # A closing and a median both keep steps and slopes: the edge of a stroke, a seam and a vignette have no grain.
    # Compression rings beside dark things, in proportion to their darkness.
    ringing = minus(green, ~grown(~green, 9)) // 16
    detail = within(minus(minus(closed(green, 5), green), ringing), max(FAINTEST_DETAIL, 5 * glass.noise))
    # A smudge lies on the coverslip, out of focus, and has no colour. The wall of a fat cell is a pixel wide.
    narrow, wide = (minus(closed(green, side_px), green) for side_px in (3, 9))
    detail &= within(chroma, FAINTEST_STAIN / 2) | within(narrow, FAINTEST_DETAIL) & ~within(
        minus(wide // 2, narrow), 1
    )
    residue = cast(Plane, cv2.absdiff(green, cv2.medianBlur(green, 3)))
    smooth = ~within(mean(within(residue, max(3, 2.5 * glass.noise)), 7), 255 * 0.2)

    # Colours that no stain has: black, green and a pure blue.
    foreign = within(value, 0, 0.33 * white) & within(chroma, 0, 22)
    foreign |= colours.hued(GREEN) & vivid & colours.saturated(0.3)
    foreign |= colours.hued((201, 243)) & colours.saturated(0.75) & vivid
    # Real strokes are streaky, but less so than blood or nuclei of so deep a colour.
    deep = (colours.hued((201, 241)) | colours.hued((348, 8))) & colours.saturated(0.5) & vivid
    streaky = deep & ~within(mean(within(residue, 8), 11), 255 * 0.22)
    # Any other colour but that of H&E, and dark grey, is pen where it is smooth.
    painted = (within(sure_chroma, 55) | vivid & within(green, 0, 0.84 * white)) & ~h_and_e
    painted |= within(value, 0, 0.66 * white) & within(chroma, 0, 16)
    pen = crowded(foreign, 3, 0.3) | crowded(np.maximum(painted & smooth, streaky), 7, 0.4)

    depth = minus(closed(value, 15), value)
    dirt = within(depth, 30) & within(minus(depth // 3, chroma), 1) & ~(tinted & colours.hued((201, 335)))
    # IHC and washed-out scans have colourless nuclei, but all around: dirt stands out on glass or on eosin.
    drab = within(green, 0, 0.92 * white) & ~(tinted & h_and_e)
    dirt &= ~grown(within(mean(drab, 25), 255 * 0.5), 7)
    dirt &= grown(dirt & within(value, 0, 0.62 * white), 5) | ~within(mean(detail, 25), 255 * 0.3)
    stain = ((h_and_e & vivid) | (detail & tinted & (h_and_e | (blue | brown) & ~smooth))) & ~dirt

    clues = np.zeros_like(green)
    for clue, plane in (
        (Clue.DETAIL, detail | (h_and_e & within(sure_chroma, 25) & tinted)),
        (Clue.STAIN, stain),
        (Clue.PEN, pen),
        (Clue.DIRT, crowded(dirt, 3, 0.3)),
        (Clue.REDDISH, colours.hued((342, 20)) & vivid),
        (Clue.BLUISH, colours.hued((170, 247)) & vivid),
        (Clue.DUSKY, within(value, 0, 0.55 * white) & within(chroma, 0, 36)),
        (Clue.BLACK, within(value, 0, 10)),
    ):
        clues |= plane & np.uint8(clue)
    return clues
