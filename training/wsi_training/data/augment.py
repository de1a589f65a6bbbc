"""Random changes to a tile that leave its label alone: position, angle, scale, colour and sharpness."""

import math
from collections.abc import Iterable
from typing import cast

import cv2
import numpy as np
from numpy.random import Generator

from wsi_engine.common.arrays import Floats, Indices, Pixels, Rgb
from wsi_engine.geometry.grid import Axis
from wsi_engine.stain.spec import EOSIN, HAEMATOXYLIN
from wsi_training.recipe import Augmentation

_DYES = np.array([HAEMATOXYLIN, EOSIN, (0.27, 0.57, 0.78)])
"""Optical densities of haematoxylin, eosin and what is left (Ruifrok and Johnston, 2001)."""
DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)
_LEAST_TISSUE_DENSITY = 0.25
_RIDGE = 0.005


def cut(image: Pixels, width_px: int, height_px: int, step: float, how: Augmentation, rng: Generator) -> Pixels:
    """Cut a tile in which one pixel spans `step` of the image's, before any change of scale."""
    return warp(image, place(image, width_px, height_px, step, how, rng), width_px, height_px)


def place(image: Pixels, width_px: int, height_px: int, step: float, how: Augmentation, rng: Generator) -> np.ndarray:
    """Choose where a tile lies: the affine matrix from its pixels to the image's."""
    step *= math.exp(rng.uniform(*np.log(sorted(how.scale))))
    angle = math.radians(rng.uniform(-how.rotation_degrees, how.rotation_degrees))
    turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]) * step
    if how.flips:
        turn = turn * rng.choice([-1, 1], size=2)
        if width_px == height_px and rng.random() < 0.5:
            turn = turn[:, ::-1]
    tile = np.array([width_px, height_px])
    room = np.array(image.shape[1::-1]) - tile * step
    if how.place == "grid":
        corner = np.array([rng.choice(starts) for starts in grid_starts(image, tile * step)])
    else:
        corner = np.floor(room * np.where((room > 0) & (how.place == "anywhere"), rng.random(2), 0.5))
    centre = corner + (tile * step - 1) / 2 + rng.uniform(-how.shift, how.shift, 2) * tile * step
    return np.column_stack([turn, centre - turn @ ((tile - 1) / 2)])


def warp(image: Pixels, matrix: np.ndarray, width_px: int, height_px: int, method: int = cv2.INTER_LINEAR) -> Pixels:
    """The tile that `place` chose. Beyond its edge the image is mirrored."""
    flags = method | cv2.WARP_INVERSE_MAP
    return cast(
        Pixels, cv2.warpAffine(image, matrix, (width_px, height_px), flags=flags, borderMode=cv2.BORDER_REFLECT)
    )


def grid_starts(image: Pixels, tile_px: Iterable[float]) -> list[Indices]:
    """Where tiles at 50% overlap start, across and down. The last ends at the image's edge."""
    sizes = zip(image.shape[1::-1], tile_px, strict=True)
    return [Axis(extent, int(size), int(size / 2), move_last_in=True).tiles[0] for extent, size in sizes]


def cover(tile: Pixels, other: Pixels, share: float, rng: Generator) -> Pixels:
    """Put `other` over a share of the tile, from one side, with a straight or a ragged edge."""
    height, width = tile.shape[:2]
    straight = rng.random() < 0.3
    angle = rng.integers(4) * math.pi / 2 if straight else rng.uniform(0, 2 * math.pi)
    depth = np.add.outer(
        np.linspace(0, math.sin(angle), height, dtype=np.float32),
        np.linspace(0, math.cos(angle), width, dtype=np.float32),
    )
    if not straight:
        depth += blotches(width, height, 6, rng) * 0.1
    mask = (depth <= np.quantile(depth[::4, ::4], share)).astype(np.uint8)
    return cast(Pixels, cv2.copyTo(other, mask, tile.copy()))


def add_ink(tile: Pixels, rng: Generator) -> Pixels:
    height, width = tile.shape[:2]
    field = blotches(width, height, 4, rng) + blotches(width, height, int(rng.integers(12, 60)), rng) * 0.7
    opacity = np.clip((field - rng.uniform(0.9, 1.8)) * 3, 0, rng.uniform(0.6, 1)).astype(np.float32)
    ink = np.array([(30, 30, 25), (70, 60, 45), (20, 110, 70), (20, 50, 150)])[rng.integers(4)] * rng.uniform(
        0.6, 1.3, 3
    )
    return cast(Pixels, cv2.blendLinear(np.full_like(tile, ink), tile, opacity, 1 - opacity))


def recolour(tile: Pixels, amount: float, rng: Generator) -> Pixels:
    """Change the hue and strength of each dye, then the light and the camera's response."""
    amount *= rng.uniform(0.3, 1)
    dyes = _DYES + rng.normal(0, 0.09 * amount, (3, 3))
    strengths = np.exp(amount * (rng.uniform(-0.35, 0.35, 3) + rng.uniform(-0.55, 0.3)))
    mixing = np.linalg.inv(_DYES) @ (dyes * strengths[:, None])
    saturation = math.exp(rng.uniform(-0.8, 0.35) * amount)
    mixing = mixing @ (saturation * np.eye(3) + (1 - saturation) / 3)
    density = cv2.transform(cv2.LUT(tile, DENSITY), -mixing.T.astype(np.float32))
    light = cv2.convertScaleAbs(cv2.exp(density), alpha=255)
    levels = np.linspace(0, 1, 256)[:, None] ** math.exp(rng.uniform(-0.35, 0.35) * amount)
    haze = max(0, rng.uniform(-0.2, 0.25) * amount)
    gains = np.exp(amount * (rng.uniform(-0.09, 0.09, 3) + rng.uniform(-0.2, 0.1)))
    response = (255 * gains * (haze + (1 - haze) * levels)).clip(0, 255).astype(np.uint8)
    return cast(Pixels, cv2.LUT(light, response[None]))


def palette(pixels: Pixels, glass_rgb: Rgb) -> Floats:
    """The optical densities of an image's glass, stroma and nuclei, as three rows."""
    glass = DENSITY[list(glass_rgb)]
    density = DENSITY[pixels[::3, ::3].reshape(-1, 3)]
    tissue = density[(density - glass).sum(axis=1) > _LEAST_TISSUE_DENSITY]
    if len(tissue) < max(len(density) / 10, 100):
        return np.empty((0, 3), np.float32)
    tissue = tissue[np.argsort(nuclear_dye(tissue))]
    return np.stack([glass, tissue[: len(tissue) * 2 // 5].mean(axis=0), tissue[-len(tissue) // 25 :].mean(axis=0)])


def nuclear_dye(density: Floats) -> Floats:
    """Haematoxylin absorbs red; eosin and blood absorb green, and little red."""
    return np.asarray(density[..., 0] - density[..., 1] / 4, np.float32)


def restain(tile: Pixels, own: Floats, other: Floats) -> Pixels:
    """Move the colours of one palette to those of another, by the least change of optical density that does so."""
    spread, wanted = own[1:] - own[0], other[1:] - other[0]
    # The ridge keeps an image whose stroma and nuclei have one hue from having its noise turned into colour.
    mixing = np.eye(3) + np.linalg.solve(spread.T @ spread + _RIDGE * np.eye(3), spread.T @ (wanted - spread))
    matrix = np.column_stack([mixing.T, other[0] - own[0] @ mixing])
    return cast(Pixels, cv2.convertScaleAbs(cv2.exp(cv2.transform(cv2.LUT(tile, DENSITY), -matrix)), alpha=255))


def condense(tile: Pixels, own: Floats, rng: Generator) -> Pixels:
    """Make nuclei solid and dark, as freezing and strong haematoxylin do. `own` is the tile's palette."""
    _, stroma, nuclei = nuclear_dye(own)
    share = (nuclear_dye(cast(Floats, cv2.LUT(tile, DENSITY))) - stroma) / max(nuclei - stroma, 0.15)
    share = cv2.GaussianBlur(share, (0, 0), rng.uniform(0.4, 1))
    opacity = np.clip((share - rng.uniform(0.35, 0.7)) * 4, 0, rng.uniform(0.5, 1)).astype(np.float32)
    dark = np.full_like(tile, 255 * np.exp(-own[2] * rng.uniform(1, 1.8)))
    return cast(Pixels, cv2.blendLinear(dark, tile, opacity, 1 - opacity))


def deepen(tile: Pixels, rng: Generator) -> Pixels:
    """Stretch the levels below the brightest, by at most three times, so that stroma and glass do not turn to noise."""
    dark, bright = np.percentile(tile[::4, ::4].mean(axis=2), (2, 98))
    gain = np.clip((bright - rng.uniform(15, 80)) / max(bright - dark, 1), 1, 3)
    levels = np.arange(256)
    stretched = np.minimum(levels, bright - (bright - levels) * gain).clip(0, 255)
    return cast(Pixels, cv2.LUT(tile, stretched.astype(np.uint8)))


def degrade(tile: Pixels, how: Augmentation, rng: Generator) -> Pixels:
    """Vary the focus and the compression."""
    if rng.random() < how.blur:
        soft = cv2.GaussianBlur(tile, (0, 0), rng.uniform(0.3, how.blur_px))
        sharpening = rng.uniform(0.3, how.sharpening) if rng.random() < 0.5 else -1
        tile = cast(Pixels, cv2.addWeighted(tile, 1 + sharpening, soft, -sharpening, 0))
    if rng.random() < how.jpeg:
        _, data = cv2.imencode(".jpg", tile, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(how.jpeg_quality, 96))])
        tile = cast(Pixels, cv2.imdecode(data, cv2.IMREAD_COLOR))
    return tile


def blotches(width: int, height: int, cells: int, rng: Generator) -> np.ndarray:
    """Smooth noise with about this many blotches a side."""
    return cv2.resize(rng.standard_normal((cells, cells), np.float32), (width, height), interpolation=cv2.INTER_CUBIC)
