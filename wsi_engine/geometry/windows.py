"""The network's inputs, and how they are grouped into blocks. Boxes are left, top, right and bottom in model pixels."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from wsi_engine.common.arrays import Indices, Mask, group_by
from wsi_engine.geometry.grid import Grid

_MAX_BLOCK_PX = 3072
"""A block this wide holds 28 MB, and decodes less than a tenth of its stored tiles again for its neighbours."""
_MIN_BLOCKS = 24


@dataclass(frozen=True)
class Windows:
    """A classifier's window is one tile of the grid. A map's holds many, and a margin whose cells are thrown away.

    Windows are named by (row, column) pairs, as tiles are.
    """

    grid: Grid
    tiles_across: int = 1
    tiles_down: int = 1
    margin_px: int = 0

    @classmethod
    def of_map(cls, cells: Grid, size_px: tuple[int, int], margin_px: int, overlap: float) -> Self:
        """Neighbours share their margins, so an `overlap` beyond that share widens the margins."""
        cell_px = cells.x.tile_px
        wanted_px = int(overlap * min(size_px) / 2) // cell_px * cell_px
        margin_px = max(margin_px, wanted_px)
        across, down = ((side - 2 * margin_px) // cell_px for side in size_px)
        return cls(cells, across, down, margin_px)

    @property
    def size_px(self) -> tuple[int, int]:
        """Width and height, without the margin."""
        return self.tiles_across * self.grid.x.tile_px, self.tiles_down * self.grid.y.tile_px

    def over(self, tiles: Indices) -> Indices:
        """The windows that predict these tiles, row by row."""
        needed = np.zeros(self.grid.shape, bool)
        needed[tiles[:, 0] // self.tiles_down, tiles[:, 1] // self.tiles_across] = True
        return np.argwhere(needed)

    def boxes(self, windows: Indices) -> Indices:
        corners = self.grid.model_boxes(self._first_tiles(windows))[:, :2]
        return np.hstack([corners - self.margin_px, corners + self.size_px + self.margin_px])

    def tiles_of(self, windows: Indices) -> Indices:
        """Every tile of each window in turn, row by row. Those of the last windows may lie beyond the grid."""
        offsets = np.argwhere(np.ones((self.tiles_down, self.tiles_across), bool))
        return (self._first_tiles(windows)[:, None] + offsets).reshape(-1, 2)

    def block_px(self, windows: Indices) -> tuple[float, float]:
        """The size of a block in slide pixels: as large as memory allows, but with enough blocks for the workers."""
        frame, (width, height) = self.grid.frame, self.size_px
        side = max(1, _MAX_BLOCK_PX // max(width, height))
        least = 2 if self.tiles_across == 1 else 1  # a single small tile is not worth a task
        while True:
            size = (side * width * frame.step_x, side * height * frame.step_y)
            if side <= least or len(group_by(self.blocks_of(windows, size))) >= _MIN_BLOCKS:
                return size
            side = math.floor(side * 3 / 4)

    def blocks_of(self, windows: Indices, block_px: tuple[float, float]) -> Indices:
        """The (row, column) of the block that holds each window's top left corner, margin aside."""
        frame = self.grid.frame
        corners = (self.boxes(windows)[:, :2] + self.margin_px + 0.5) * [frame.step_x, frame.step_y]
        return np.asarray(corners // block_px, np.int64)[:, ::-1]

    def _first_tiles(self, windows: Indices) -> Indices:
        return windows * np.array([self.tiles_down, self.tiles_across], np.int64)


def squares_under(boxes: Indices, square_px: tuple[int, int], shape: tuple[int, int]) -> Mask:
    """Which squares of a lattice with this many rows and columns the boxes touch."""
    touched = np.zeros(shape, bool)
    last = np.array(shape[::-1] * 2) - 1
    lefts, tops, rights, bottoms = np.clip((boxes - [0, 0, 1, 1]) // (square_px * 2), 0, last).T
    for down in range((bottoms - tops).max(initial=0) + 1):
        for across in range((rights - lefts).max(initial=0) + 1):
            touched[np.minimum(tops + down, bottoms), np.minimum(lefts + across, rights)] = True
    return touched
