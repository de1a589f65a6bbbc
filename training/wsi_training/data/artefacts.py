"""Drawn things that are no lesion, to teach a map so: glass, smudges, debris, blood, folds and inked edges."""

from typing import cast

import cv2
import numpy as np
from numpy.random import Generator

from wsi_engine.common.arrays import Floats, Mask, Pixels, Rgb
from wsi_training.data.augment import blotches

_BLOOD = (205, 60, 80)
_DIRT = np.array([(110, 110, 110), (120, 90, 150), (200, 110, 170), (90, 70, 50), (90, 110, 160), (40, 40, 40)])
_INKS = np.array([(30, 30, 25), (70, 60, 45), (20, 110, 70), (20, 50, 150), (130, 50, 120)])


def blob(side_px: int, share: float, rng: Generator) -> Mask:
    """About this share of a square: islands, what lies around them, or one side of a ragged or straight edge."""
    kind = rng.random()
    if kind < 0.5:
        depth = blotches(side_px, side_px, int(rng.integers(3, 6)), rng)
    else:
        across, down = rng.normal(size=2)
        ramp = np.linspace(0, 4, side_px, dtype=np.float32) / np.hypot(across, down)
        depth = np.add.outer(ramp * down, ramp * across)
    if kind < 0.9:
        depth = depth + blotches(side_px, side_px, int(rng.integers(8, 40)), rng) * rng.uniform(0, 0.25)
    return cast(Mask, depth <= np.quantile(depth[::4, ::4], share))


def islands(side_px: int, centres: np.ndarray, rng: Generator) -> Mask:
    """Round or ragged shapes around these rows and columns, from a quarter to two thirds of the side across."""
    rows, columns = np.ogrid[:side_px, :side_px]
    distances = [np.hypot(rows - y, columns - x) / (side_px * rng.uniform(1 / 8, 1 / 3)) for y, x in centres]
    return cast(Mask, np.min(distances, axis=0) + blotches(side_px, side_px, 12, rng) * rng.uniform(0, 0.25) < 1)


def glass(side_px: int, rgb: Rgb, rng: Generator) -> Pixels:
    """Half of the time it is dirty."""
    noise = blotches(side_px, side_px, side_px // 2, rng)[..., None] * rng.uniform(0, 2)
    pixels = (np.array(rgb, np.float32) * rng.uniform(0.9, 1) + noise).clip(0, 255).astype(np.uint8)
    return dirty(pixels, 1.3, rng) if rng.random() < 0.5 else pixels


def dirty(pixels: Pixels, strength: float, rng: Generator) -> Pixels:
    """Add smudges or specks of one colour, in or out of focus."""
    side = len(pixels)
    shape = blotches(side, side, int(rng.integers(3, 14)), rng) + blotches(side, side, side // 8, rng) * rng.uniform(
        0, 0.6
    )
    grain = 1 + blotches(side, side, int(rng.integers(side // 12, side // 2)), rng) * rng.uniform(0, 0.6)
    amount = np.clip((shape - rng.uniform(0, 1.5)) * rng.uniform(0.5, 5), 0, 1) * grain.clip(0)
    amount = cv2.GaussianBlur(amount.astype(np.float32), (0, 0), np.exp(rng.uniform(-0.7, 1.7)))
    return _dye(pixels, amount * rng.uniform(0.2, 1) * strength, rng.choice(_DIRT), rng)


def blood(side_px: int, rgb: Rgb, rng: Generator) -> Pixels:
    """Red cells, packed or loose, each a few pixels wide."""
    cells = blotches(side_px, side_px, int(side_px / rng.uniform(1.5, 3.5)), rng)
    clots = blotches(side_px, side_px, int(rng.integers(5, 25)), rng)
    amount = np.clip(rng.uniform(0.4, 1.2) + cells * rng.uniform(0.1, 0.45) + clots * 0.25, 0, 1.6)
    return _dye(np.full((side_px, side_px, 3), rgb, np.uint8), amount, np.array(_BLOOD), rng)


def ink_edge(pixels: Pixels, outside: Mask, rng: Generator) -> Pixels:
    """Darken the tissue along the edge of `outside`, as margin ink, cautery and drying do."""
    side = len(pixels)
    near = cv2.GaussianBlur(outside.astype(np.float32), (0, 0), rng.uniform(1.5, 6))
    amount = 4 * near * (1 - near) * (0.6 + blotches(side, side, side // 5, rng) * 0.6).clip(0)
    return _dye(pixels, amount * rng.uniform(0.3, 1.2), rng.choice(_INKS), rng)


def interleave(pixels: Pixels, other: Pixels, level: float, rng: Generator) -> Pixels:
    """Let `other` show through gaps so narrow that they leave the cells' labels alone.

    A `level` of 0 opens half of the area, and 1 a sixth.
    """
    side = len(pixels)
    gaps = (
        blotches(side, side, int(rng.integers(side // 16, side // 6)), rng) + blotches(side, side, side // 3, rng) * 0.3
    )
    opacity = np.clip((gaps - level) * 5 + 0.5, 0, 1).astype(np.float32)
    return cast(Pixels, cv2.blendLinear(other, pixels, opacity, 1 - opacity))


def fold(pixels: Pixels, other: Pixels, rng: Generator) -> Pixels:
    """Lay a band of other tissue over this."""
    band = np.abs(blotches(len(pixels), len(pixels), 3, rng)) < rng.uniform(0.05, 0.3)
    return cast(Pixels, cv2.copyTo(cv2.multiply(pixels, other, scale=1 / 255), band.view(np.uint8), pixels.copy()))


def _dye(pixels: Pixels, amount: Floats, rgb: np.ndarray, rng: Generator) -> Pixels:
    """Where `amount` is 1, white becomes about this colour."""
    density = np.log((rgb * rng.uniform(0.8, 1.2, 3)).clip(10, 250) / 255).astype(np.float32)
    return cast(Pixels, (pixels * cv2.exp(amount.astype(np.float32)[..., None] * density)).astype(np.uint8))
