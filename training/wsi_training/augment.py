"""Random changes to a tile that leave its label alone: position, angle, scale, colour and sharpness."""

import math
from collections.abc import Iterable
from typing import Annotated, Literal, cast

import cv2
import numpy as np
from numpy.random import Generator
from pydantic import Field

from wsi_engine.arrays import Indices, Pixels
from wsi_engine.grid import Axis
from wsi_engine.records import Share, Strict
from wsi_engine.stain.spec import EOSIN, HAEMATOXYLIN

_DYES = np.array([HAEMATOXYLIN, EOSIN, (0.27, 0.57, 0.78)])
"""Optical densities of haematoxylin, eosin and what is left (Ruifrok and Johnston, 2001)."""
_DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)
_Zoom = Annotated[float, Field(ge=0.25, le=4)]


class Augmentation(Strict):
    """The `[augment]` table of a recipe. The defaults change nothing but a tile's place and orientation."""

    place: Literal["anywhere", "grid", "centre"] = "anywhere"
    """Where in an image a tile is cut. `grid` is at 50% overlap; `centre` suits tiles as large as an image."""
    shift: Share = 0
    """How far a tile may then move, as a share of its size. Beyond its edge an image is mirrored."""
    flips: bool = True
    """The eight quarter turns and mirror images."""
    rotation_degrees: float = Field(default=0, ge=0, le=180)
    scale: tuple[_Zoom, _Zoom] = (1, 1)
    """The range of a tile's um/px, as multiples of the model's."""
    stain_fit: Share = 0
    """Jitter of the stain fit, since a fit on one image is not a fit on a whole slide."""
    colour: float = Field(default=0, ge=0, le=2)
    """How much the dyes, the light and the camera vary. 1 spans different laboratories."""
    blur: Share = 0
    """The share of tiles that are blurred or sharpened."""
    jpeg: Share = 0
    glass: Share = 0
    """The share of tiles partly covered by glass, as at the edge of a section."""
    mix: Share = 0
    """The share of tiles partly covered by normal tissue, as at the edge of a lesion."""
    ink: Share = 0
    """The share of tiles with specks or smears of margin ink."""


def cut(image: Pixels, width_px: int, height_px: int, step: float, how: Augmentation, rng: Generator) -> Pixels:
    """Cut a tile in which one pixel spans `step` of the image's, before any change of scale."""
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
    matrix = np.column_stack([turn, centre - turn @ ((tile - 1) / 2)])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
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
        depth += _blotches(width, height, 6, rng) * 0.1
    mask = (depth <= np.quantile(depth[::4, ::4], share)).astype(np.uint8)
    return cast(Pixels, cv2.copyTo(other, mask, tile.copy()))


def add_ink(tile: Pixels, rng: Generator) -> Pixels:
    height, width = tile.shape[:2]
    field = _blotches(width, height, 4, rng) + _blotches(width, height, int(rng.integers(12, 60)), rng) * 0.7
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
    density = cv2.transform(cv2.LUT(tile, _DENSITY), -mixing.T.astype(np.float32))
    light = cv2.convertScaleAbs(cv2.exp(density), alpha=255)
    levels = np.linspace(0, 1, 256)[:, None] ** math.exp(rng.uniform(-0.35, 0.35) * amount)
    haze = max(0, rng.uniform(-0.2, 0.25) * amount)
    gains = np.exp(amount * (rng.uniform(-0.09, 0.09, 3) + rng.uniform(-0.2, 0.1)))
    response = (255 * gains * (haze + (1 - haze) * levels)).clip(0, 255).astype(np.uint8)
    return cast(Pixels, cv2.LUT(light, response[None]))


def degrade(tile: Pixels, how: Augmentation, rng: Generator) -> Pixels:
    """Vary the focus and the compression."""
    if rng.random() < how.blur:
        soft = cv2.GaussianBlur(tile, (0, 0), rng.uniform(0.3, 1))
        sharpening = rng.uniform(0.3, 1.2) if rng.random() < 0.5 else -1
        tile = cast(Pixels, cv2.addWeighted(tile, 1 + sharpening, soft, -sharpening, 0))
    if rng.random() < how.jpeg:
        _, data = cv2.imencode(".jpg", tile, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(50, 96))])
        tile = cast(Pixels, cv2.imdecode(data, cv2.IMREAD_COLOR))
    return tile


def _blotches(width: int, height: int, cells: int, rng: Generator) -> np.ndarray:
    return cv2.resize(rng.standard_normal((cells, cells), np.float32), (width, height), interpolation=cv2.INTER_CUBIC)
