"""Tile, cell and block geometry: plain arithmetic, apart from all I/O.

Three frames are in use. *Canvas* pixels are level-0 pixels as OpenSlide counts them. *Slide* pixels are the same less
the origin of the slide's bounds, as QuPath counts them. *Model* pixels are the slide's at the model's scale.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsi_engine.common.arrays import Floats, Indices, Mask, divide_or_nan

Spans = tuple[NDArray[Any], NDArray[Any]]
"""The starts and the ends of intervals on one axis, both ascending."""


class Box(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    @property
    def width(self) -> int:
        return self.right - self.left

    @property
    def height(self) -> int:
        return self.bottom - self.top

    @property
    def is_empty(self) -> bool:
        return self.right <= self.left or self.bottom <= self.top

    def intersect(self, other: "Box") -> "Box":
        return Box(max(self[0], other[0]), max(self[1], other[1]), min(self[2], other[2]), min(self[3], other[3]))

    def scaled(self, x: float, y: float) -> "Box":
        """Multiply each edge and round it, so that boxes that met still meet."""
        return Box(round(self.left * x), round(self.top * y), round(self.right * x), round(self.bottom * y))

    def moved(self, x: int, y: int) -> "Box":
        return Box(self.left + x, self.top + y, self.right + x, self.bottom + y)

    def within(self, outer: "Box") -> tuple[slice, slice]:
        """Index this box in an array that holds `outer`."""
        rows = slice(self.top - outer.top, self.bottom - outer.top)
        return rows, slice(self.left - outer.left, self.right - outer.left)

    def squares(self, width: int, height: int) -> list[tuple[int, int]]:
        """The (column, row) of each square that this box touches, in a lattice that starts at the origin."""
        if self.is_empty:
            return []
        columns = range(self.left // width, (self.right - 1) // width + 1)
        rows = range(self.top // height, (self.bottom - 1) // height + 1)
        return [(column, row) for row in rows for column in columns]


def square(column: int, row: int, width: int, height: int) -> Box:
    return Box(column * width, row * height, (column + 1) * width, (row + 1) * height)


@dataclass(frozen=True)
class Frame:
    """How model pixels lie on the slide."""

    bounds: Box
    """The scanned part, in canvas pixels."""
    mpp_x: float
    mpp_y: float
    step_x: float
    """Level-0 pixels in one model pixel."""
    step_y: float

    @classmethod
    def at_scale(cls, bounds: Box, mpp: tuple[float, float], model_mpp: float, tile_px: tuple[int, int]) -> "Frame":
        """Round the scale so that a tile spans whole level-0 pixels. Every position derives from it, so none drifts."""
        step_x, step_y = (max(1, round(tile * model_mpp / own)) / tile for tile, own in zip(tile_px, mpp, strict=True))
        return cls(bounds, *mpp, step_x, step_y)

    @property
    def width_px(self) -> int:
        return math.ceil(self.bounds.width / self.step_x - 1e-6)

    @property
    def height_px(self) -> int:
        return math.ceil(self.bounds.height / self.step_y - 1e-6)

    @property
    def area_mm2(self) -> float:
        return self.bounds.width * self.mpp_x * self.bounds.height * self.mpp_y / 1e6

    def lattice_shape(self, square_px: tuple[int, int]) -> tuple[int, int]:
        """The rows and columns of squares, of this width and height in model pixels, that cover the slide."""
        return math.ceil(self.height_px / square_px[1]), math.ceil(self.width_px / square_px[0])


@dataclass(frozen=True)
class Axis:
    """Tiles and heatmap cells along one axis, in model pixels. A cell is one stride."""

    extent_px: int
    tile_px: int
    stride_px: int
    move_last_in: bool = False
    """End the last tile at the edge, where it would otherwise be padded."""

    @cached_property
    def tiles(self) -> Spans:
        room = max(0, self.extent_px - self.tile_px)
        starts = np.arange(math.ceil(room / self.stride_px) + 1) * self.stride_px
        if self.move_last_in:
            starts[-1] = room
        return starts, starts + self.tile_px

    @cached_property
    def cells(self) -> Spans:
        starts = np.arange(0, self.extent_px, self.stride_px)
        return starts, np.minimum(starts + self.stride_px, self.extent_px)

    @cached_property
    def central_tile(self) -> Indices:
        """For each cell, the tile that has it nearest to its middle."""
        behind = (self.tile_px // self.stride_px - 1) // 2
        return np.clip(np.arange(len(self.cells[0])) - behind, 0, len(self.tiles[0]) - 1)


def _sum_rows(values: NDArray[Any], source: Spans, target: Spans) -> Floats:
    """For each target interval, sum the rows of `values`, each times the length that its own interval shares."""
    first = np.searchsorted(source[1], target[0], side="right")
    stop = np.searchsorted(source[0], target[1], side="left")
    total = np.zeros((len(first), *values.shape[1:]), np.float32)
    for offset in range(int((stop - first).max())):
        index = np.minimum(first + offset, len(values) - 1)
        shared = np.minimum(source[1][index], target[1]) - np.maximum(source[0][index], target[0])
        weight = np.where(first + offset < stop, shared, 0).astype(np.float32)
        total += values[index] * weight.reshape(-1, *[1] * (values.ndim - 1))
    return total


def _sum_over(values: NDArray[Any], source: tuple[Spans, Spans], target: tuple[Spans, Spans]) -> Floats:
    """`_sum_rows` down, then across: a sum weighted by shared area."""
    rows = _sum_rows(values, source[0], target[0])
    return _sum_rows(rows.swapaxes(0, 1), source[1], target[1]).swapaxes(0, 1)


@dataclass(frozen=True)
class Grid:
    """Tiles are named by (row, column) pairs."""

    frame: Frame
    x: Axis
    y: Axis

    @classmethod
    def over(cls, frame: Frame, tile_px: tuple[int, int], overlap: float = 0, move_last_in: bool = False) -> "Grid":
        x, y = (
            Axis(extent, tile, max(1, round(tile * (1 - overlap))), move_last_in)
            for extent, tile in zip((frame.width_px, frame.height_px), tile_px, strict=True)
        )
        return cls(frame, x, y)

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of tiles."""
        return len(self.y.tiles[0]), len(self.x.tiles[0])

    @property
    def cell_um(self) -> tuple[float, float]:
        frame = self.frame
        return self.x.stride_px * frame.step_x * frame.mpp_x, self.y.stride_px * frame.step_y * frame.mpp_y

    @property
    def cell_area_mm2(self) -> float:
        return math.prod(self.cell_um) / 1e6

    def cell_shares(self, mask: Mask) -> Floats:
        """The share of each cell that a mask covers. The mask spans the slide's bounds, at any scale."""
        frame = self.frame
        down = np.linspace(0, frame.bounds.height / frame.step_y, mask.shape[0] + 1)
        across = np.linspace(0, frame.bounds.width / frame.step_x, mask.shape[1] + 1)
        area = _sum_over(mask, ((down[:-1], down[1:]), (across[:-1], across[1:])), (self.y.cells, self.x.cells))
        shares = area / np.float32(self.x.stride_px * self.y.stride_px)
        shares[shares < 1e-7] = 0  # rounding, where a mask's pixel ends exactly at a cell's edge
        return shares

    def tiles_over(self, cells: Mask) -> Indices:
        """Every tile that touches one of these cells, row by row."""
        return np.argwhere(_sum_over(cells, (self.y.cells, self.x.cells), (self.y.tiles, self.x.tiles)) > 0)

    def cell_means(self, tiles: Indices, values: Floats) -> Floats:
        """The mean of the tiles over each cell, as (rows, columns, channels); NaN where there is none."""
        dense = np.zeros((*self.shape, values.shape[1] + 1), np.float32)
        dense[tiles[:, 0], tiles[:, 1]] = np.column_stack([values, np.ones(len(values))])
        sums = _sum_over(dense, (self.y.tiles, self.x.tiles), (self.y.cells, self.x.cells))
        return divide_or_nan(sums[..., :-1], sums[..., -1:])

    def model_boxes(self, tiles: Indices) -> Indices:
        """Left, top, right and bottom of each tile, in model pixels."""
        rows, columns = tiles.T
        (lefts, rights), (tops, bottoms) = self.x.tiles, self.y.tiles
        return np.column_stack([lefts[columns], tops[rows], rights[columns], bottoms[rows]])

    def slide_boxes(self, tiles: Indices) -> Indices:
        """Left, top, right and bottom of each tile, in slide pixels. All have one size; the last may pass the edge."""
        steps = np.array([self.frame.step_x, self.frame.step_y])
        corners = np.rint(self.model_boxes(tiles)[:, :2] * steps)
        return np.hstack([corners, corners + np.rint(steps * [self.x.tile_px, self.y.tile_px])]).astype(np.int64)
