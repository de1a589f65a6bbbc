"""What every reader offers: a description of the slide, and its stored tiles one at a time."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_engine.common.arrays import Mask, Pixels
from wsi_engine.errors import SlideError
from wsi_engine.geometry.grid import Box

MAX_SIDE_PX = 500_000
MAX_UNTILED_PX = 600_000_000
LEVEL_TOLERANCE = 1.05
"""A level this much coarser than asked for still serves: scanners state a downsample of 4 as 4.0002."""
COPY_AGAIN = "Copy or export it again from its source."
NOT_BRIGHTFIELD = "wsi-engine reads brightfield colour scans, such as H&E."


class TileError(Exception):
    """One stored tile cannot be decoded. The reader still serves the others."""


@dataclass(frozen=True)
class Level:
    width_px: int
    height_px: int
    downsample_x: float
    downsample_y: float
    tile_width_px: int
    tile_height_px: int
    stored: int
    """The file's own level that this one is read from."""
    shrink: int = 1
    """JPEG tiles decode cheaply at a half, quarter or eighth of their size; each is offered as a level."""
    present: Mask | None = field(default=None, compare=False, repr=False)
    """Which tiles the file holds, by row and column, where the reader knows that without decoding."""

    def tile_box(self, column: int, row: int) -> Box:
        """In this level's pixels, cut at its edge."""
        left, top = column * self.tile_width_px, row * self.tile_height_px
        return Box(
            left, top, min(left + self.tile_width_px, self.width_px), min(top + self.tile_height_px, self.height_px)
        )


def downsamples(base_px: tuple[int, int], size_px: tuple[int, int]) -> tuple[float, float]:
    """A level's true downsample on each axis: a whole number, where its size was only rounded from one."""
    whole = max(1, round(max(base_px) / max(size_px)))
    if all(abs(base / whole - size) < 1 for base, size in zip(base_px, size_px, strict=True)):
        return whole, whole
    return base_px[0] / size_px[0], base_px[1] / size_px[1]


def cheapest_level(levels: tuple[Level, ...], step_x: float, step_y: float) -> Level:
    """The level that costs least to read among those fine enough for `step` level-0 pixels a pixel."""
    fine_enough = [
        level
        for level in levels
        if level.downsample_x <= step_x * LEVEL_TOLERANCE and level.downsample_y <= step_y * LEVEL_TOLERANCE
    ]
    return max(fine_enough, key=lambda level: (level.stored, level.shrink), default=levels[0])


@dataclass(frozen=True)
class SlideInfo:
    path: Path
    format: str
    reader: str
    levels: tuple[Level, ...]
    """The first is level 0."""
    bounds: Box
    """The scanned part, in canvas pixels."""
    stated_mpp: tuple[float, float] | None = None
    objective_power: float | None = None
    plain: bool = False
    """A picture with no pyramid, rather than a scanner's file."""
    damage: tuple[str, ...] = ()
    """Signs, found on opening, that the file is not whole."""
    doubts: tuple[str, ...] = ()
    """Sentences on what may be amiss, but need not be."""


class Reader(Protocol):
    """Safe to share between threads. Colours are as stored: no ICC profile is applied."""

    @property
    def info(self) -> SlideInfo: ...

    def read_tile(self, level: Level, column: int, row: int) -> Pixels | None:
        """The pixels of `level.tile_box(column, row)`, or None where nothing was scanned. May raise TileError."""

    def close(self) -> None: ...


def check_size(path: Path, width_px: int, height_px: int, *, tiled: bool) -> None:
    """Refuse a size past our limits, before anything is allocated for it."""
    claim = f"{path}: claims to be {width_px:,} x {height_px:,} px"
    if min(width_px, height_px) < 1 or max(width_px, height_px) > MAX_SIDE_PX:
        raise SlideError(f"{claim}; the limit is {MAX_SIDE_PX:,} px a side. If that is true, export it in parts.")
    if not tiled and width_px * height_px > MAX_UNTILED_PX:
        raise SlideError(
            f"{claim}; the limit for an untiled image is {MAX_UNTILED_PX // 10**6} megapixels. Save it as a tiled TIFF."
        )


def used_bits(brightest: int) -> int:
    """Cameras put 10, 12 or 14 bits into 16, and rarely say so. A brightfield picture reaches into its top two."""
    return max(8, (brightest.bit_length() + 1) // 2 * 2) if brightest else 16


def to_rgb(samples: NDArray[Any], bits: int | None = None, *, premultiplied: bool = False) -> Pixels:
    """Bring 8- or 16-bit RGB or RGBA to 8-bit RGB. What is transparent becomes white, like glass."""
    pixels = samples
    if samples.dtype.itemsize == 2:
        pixels = np.minimum(samples >> ((bits or used_bits(int(samples[..., :3].max()))) - 8), 255).astype(np.uint8)
    if pixels.shape[2] == 3:
        return pixels
    rgb = cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)
    alpha = cv2.extractChannel(pixels, 3)
    if alpha.min() < 255:
        cover = cv2.cvtColor(alpha, cv2.COLOR_GRAY2RGB)
        rgb = cv2.add(rgb if premultiplied else cv2.multiply(rgb, cover, scale=1 / 255), cv2.bitwise_not(cover))
    return cast(Pixels, rgb)
