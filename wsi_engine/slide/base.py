"""What every reader offers: a description of the slide, and its stored tiles one at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Protocol

from wsi_engine.common.arrays import Indices, Mask, Pixels
from wsi_engine.errors import SlideError, UnsupportedError
from wsi_engine.geometry.grid import Box

MAX_SIDE_PX = 500_000
MAX_UNTILED_PX = 600_000_000
MAX_TILE_SIDE_PX = 8192
MAX_SCENES = 1000
MAX_SCAN_MPP = 4
"""A picture that is coarser than this, beside one that is finer, is an overview of the glass slide."""
LEVEL_TOLERANCE = 1.05
"""A level this much coarser than asked for still serves: scanners state a downsample of 4 as 4.0002."""
COPY_AGAIN = "Copy or export it again from its source."
NOT_BRIGHTFIELD = "wsi-engine reads brightfield colour scans, such as H&E."
CONVERT = (
    "Convert it with Bio-Formats: bfconvert -noflat -bigtiff -tilex 512 -tiley 512 -compression LZW IN OUT.ome.tif"
)
RESAVE = 'Convert it with libvips: vips colourspace IN "OUT.tif[tile,pyramid,bigtiff,compression=lzw]" srgb'
SMALLER_TILES = "Have the program that wrote it use tiles of about 512 px."
EXPORT = "Export it from the scanner's own software as SVS, DICOM or OME-TIFF."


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
    byte_counts: Indices | None = field(default=None, compare=False, repr=False)
    """The stored size of each tile, by row and column, where the reader knows that without decoding."""
    prefetch: Callable[[Sequence[tuple[int, int]]], None] | None = field(default=None, compare=False, repr=False)
    """For a remote slide: starts fetching the tiles at these (column, row), which will be read soon."""

    @cached_property
    def present(self) -> Mask | None:
        """Which tiles the file holds."""
        return None if self.byte_counts is None else self.byte_counts > 0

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
    scale_doubt: str | None = None
    """Why `stated_mpp` may be wrong."""
    notes: tuple[str, ...] = ()
    """Sentences on how the file is read, which call for no review."""
    scenes: int = 1
    """How many separate scans its file holds."""


class Reader(Protocol):
    """Safe to share between threads. No ICC profile is applied to RGB."""

    @property
    def info(self) -> SlideInfo: ...

    def read_tile(self, level: Level, column: int, row: int) -> Pixels | None:
        """The pixels of `level.tile_box(column, row)`, or None where nothing was scanned. May raise TileError."""

    def close(self) -> None: ...


def check_size(path: Path, width_px: int, height_px: int, *, tiled: bool) -> None:
    """Refuse a size past our limits, before anything is allocated for it."""
    claim = f"{path}: claims to be {width_px:,} x {height_px:,} px"
    if min(width_px, height_px) < 1 or max(width_px, height_px) > MAX_SIDE_PX:
        raise UnsupportedError(f"{claim}; the limit is {MAX_SIDE_PX:,} px a side. If that is true, export it in parts.")
    if not tiled and width_px * height_px > MAX_UNTILED_PX:
        raise UnsupportedError(
            f"{claim}; the limit for an untiled image is {MAX_UNTILED_PX // 10**6} megapixels. {RESAVE}"
        )


def check_tile_size(path: Path, width_px: int, height_px: int) -> None:
    if width_px * height_px > MAX_TILE_SIDE_PX**2:
        raise UnsupportedError(
            f"{path}: has tiles of {width_px:,} x {height_px:,} px; the limit is {MAX_TILE_SIDE_PX:,} px square. "
            + SMALLER_TILES
        )


def damaged(path: Path, cause: str) -> SlideError:
    return SlideError(f"{path}: is damaged or cut short ({cause}). {COPY_AGAIN}")


def not_brightfield(path: Path, cause: str) -> UnsupportedError:
    return UnsupportedError(f"{path}: is not brightfield colour: {cause}. {NOT_BRIGHTFIELD}")


def unsupported(path: Path, what: str, remedy: str = CONVERT) -> UnsupportedError:
    return UnsupportedError(f"{path}: {what}, which is not supported. {remedy}")
