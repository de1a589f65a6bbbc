"""A model's values over a slide: for each tile, and for each cell of the heatmap."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from wsi_engine.common.arrays import Floats, Indices, divide_or_nan, top_class
from wsi_engine.geometry.grid import Grid

MAX_POOLED_TILES = 48_000
"""With the regions, QuPath then gets at most 50,000 objects."""
_MIN_POOLED_UM = 100


@dataclass(frozen=True)
class Heatmap:
    """In a map, each tile is one cell."""

    grid: Grid
    tiles: Indices
    """(row, column) of each scored tile, row by row."""
    values: Floats
    """(tiles, channels)"""
    shares: Floats
    """(rows, columns): how much of each cell is tissue."""
    cells: Floats
    """(rows, columns, channels): the mean of the tiles over each cell; NaN off tissue."""
    cell_classes: Indices
    """(rows, columns): each cell's class; -1 off tissue."""

    @classmethod
    def of(cls, grid: Grid, tiles: Indices, values: Floats, shares: Floats) -> "Heatmap":
        cells = grid.cell_means(tiles, values)
        cells[shares == 0] = np.nan
        classes = top_class(cells) if values.shape[1] else 0
        return cls(grid, tiles, values, shares, cells, np.where(shares > 0, classes, -1))

    @cached_property
    def areas_mm2(self) -> Floats:
        """(rows, columns): the tissue in each cell."""
        return self.shares * np.float32(self.grid.cell_area_mm2)

    @cached_property
    def tile_of_cell(self) -> Indices:
        """For each cell, the position in `tiles` of the tile that has it nearest to its middle."""
        position = np.full(self.grid.shape, -1)
        position[tuple(self.tiles.T)] = np.arange(len(self.tiles))
        return position[np.ix_(self.grid.y.central_tile, self.grid.x.central_tile)]

    def class_areas_mm2(self) -> list[float]:
        areas = np.bincount(self.cell_classes.ravel() + 1, self.shares.ravel(), self.cells.shape[2] + 1)
        return [float(area) * self.grid.cell_area_mm2 for area in areas[1:]]

    def pooled(self) -> "Heatmap":
        """A map with its cells averaged, by their tissue, into tiles that are few enough for tables and QuPath."""
        side = math.ceil(_MIN_POOLED_UM / min(self.grid.cell_um))
        while np.count_nonzero(sums := sum_squares(self.shares, side)) > MAX_POOLED_TILES:
            side += 1
        cells = divide_or_nan(sum_squares(np.nan_to_num(self.cells) * self.shares[..., None], side), sums[..., None])
        grid = Grid.over(self.grid.frame, (side * self.grid.x.stride_px, side * self.grid.y.stride_px))
        return Heatmap.of(grid, np.argwhere(sums > 0), cells[sums > 0], sums / np.float32(side**2))


def sum_squares(values: Floats, side: int) -> Floats:
    """The sum in each square of `side` rows and columns. The last squares may be smaller."""
    rows, columns = (np.arange(0, length, side) for length in values.shape[:2])
    return np.add.reduceat(np.add.reduceat(values, rows, axis=0), columns, axis=1)
