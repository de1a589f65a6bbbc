"""Which tiles of a surveyed slide are scored, and in which blocks."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from shapely.geometry.base import BaseGeometry

from wsi_engine.analysis.survey import Survey
from wsi_engine.common.arrays import Floats, Indices, Mask
from wsi_engine.errors import SlideError
from wsi_engine.execution.blocks import Block
from wsi_engine.geometry.grid import Box, Grid
from wsi_engine.model import Card
from wsi_engine.slide.annotations import rasterise
from wsi_engine.summary import Scope

MAX_TILES = 20_000_000
_MAX_BLOCK_PX = 3072
"""A block this wide holds 28 MB, and decodes less than a tenth of its stored tiles again for its neighbours."""
_MIN_BLOCKS = 24


@dataclass(frozen=True)
class Plan:
    survey: Survey
    grid: Grid
    scope: Scope
    inside: Mask | None
    """The region of interest, at the scale of the survey's masks."""
    shares: Floats
    tiles: Indices
    members: list[Indices]
    """For each block, the positions of its tiles in `tiles`."""
    chunk_px: tuple[int, int]
    store: Path | None = None
    """A tile store that holds the slide's prepared pixels."""

    def block(self, index: int) -> Block:
        return make_block(self.grid, self.tiles[self.members[index]], index)

    def chunks(self) -> Mask:
        """Which chunks of the slide its tiles touch."""
        rows, columns = self.grid.frame.lattice_shape(self.chunk_px)
        touched = np.zeros((rows, columns), bool)
        for left, top, right, bottom in (
            (self.grid.model_boxes(self.tiles) - [0, 0, 1, 1]) // (self.chunk_px * 2)
        ).tolist():
            touched[top : bottom + 1, left : right + 1] = True
        return touched


def make_block(grid: Grid, tiles: Indices, index: int) -> Block:
    return Block(index, tuple(Box(*box) for box in grid.model_boxes(tiles).tolist()))


def group(grid: Grid, tiles: Indices) -> list[Indices]:
    """Blocks as large as memory allows, which wastes least at their edges, but enough to keep the workers busy.

    Their size must not depend on the workers, or a run could not be resumed with another number of them.
    """
    side = max(1, _MAX_BLOCK_PX // max(grid.x.tile_px, grid.y.tile_px))
    while len(members := grid.blocks(tiles, side)) < _MIN_BLOCKS and side > 2:
        side = side * 3 // 4
    return members


def make_plan(path: Path, survey: Survey, card: Card, roi: BaseGeometry | None) -> Plan:
    facts = survey.facts
    tile_px = (card.tile_width_px, card.tile_height_px)
    scope: Scope = "roi" if roi is not None else "image" if facts.is_one_field else "slide"
    grid = Grid.over(facts.frame, tile_px, card.overlap, move_last_in=scope == "image")
    if len(grid.x.cells[0]) * len(grid.y.cells[0]) > MAX_TILES:
        raise SlideError(
            f"{path}: would have a grid of more than {MAX_TILES:,} tiles. Lower --overlap, or check --mpp."
        )
    inside = None
    if roi is not None:
        bounds = facts.frame.bounds
        inside = rasterise(roi, (bounds.width, bounds.height), survey.tissue.shape)
        if not inside.any():
            raise SlideError(
                f"{path}: the --roi annotations lie outside it, or are too small. Export them from this slide."
            )
    shares = grid.cell_shares(survey.tissue if inside is None else survey.tissue & inside)
    tiles = grid.tiles_over(shares > 0)
    return Plan(survey, grid, scope, inside, shares, tiles, group(grid, tiles), tile_px)
