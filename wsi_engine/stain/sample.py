"""A sample of pixels, measured against the glass that they lie on."""

from functools import reduce

import numpy as np
from numpy.typing import NDArray

from wsi_engine.common.arrays import Pixels, Rgb

Doubles = NDArray[np.float64]

MAX_SAMPLE = 30_000
"""More pixels than this no longer change a fit."""
_BLACK_LEVEL = 12
"""Pixels with no channel brighter are ink, dust or unscanned canvas, and their hue is noise."""


def density(values: Pixels, glass_rgb: Rgb) -> Doubles:
    """Optical density: zero on glass, and a sum over the dyes that the light has passed."""
    logarithms = np.log(np.maximum(np.arange(256.0), 1))
    return np.asarray(logarithms[list(glass_rgb)] - logarithms[values])


def stained_pixels(pixels: Pixels, glass_rgb: Rgb, min_density: float) -> Pixels:
    """A seeded draw of the pixels that are neither as pale as glass nor black, as rows of RGB."""
    pixels = pixels.reshape(-1, 3)
    if len(pixels) > MAX_SAMPLE:
        pixels = pixels.take(np.random.default_rng(0).integers(len(pixels), size=MAX_SAMPLE), axis=0)
    absorbed = np.maximum(density(pixels, glass_rgb), 0)
    return pixels.compress((lengths(absorbed) >= min_density) & (reduce(np.maximum, pixels.T) > _BLACK_LEVEL), axis=0)


def lengths(rows: Doubles) -> Doubles:
    return np.asarray(np.sqrt(np.einsum("...i,...i", rows, rows)))


def unit(rows: Doubles) -> Doubles:
    return rows / np.maximum(lengths(rows), 1e-12)[..., None]


def degrees_between(first: Doubles, second: Doubles) -> float:
    return float(np.degrees(np.arccos(np.clip(unit(first) @ unit(second), -1, 1))))


def ramp(value: float, at_zero: float, at_one: float) -> float:
    """Go from 0 to 1 as `value` goes from `at_zero` to `at_one`."""
    return min(max((value - at_zero) / (at_one - at_zero), 0), 1)
