"""The plan stage: lay one model's grid over a surveyed slide, fit the stain, and choose the tiles."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from wsi_engine.analysis.survey import Survey
from wsi_engine.common.arrays import Floats, Indices, Mask
from wsi_engine.errors import SlideError
from wsi_engine.execution.blocks import Lattice, ModelRef, Part
from wsi_engine.execution.mapping import Map
from wsi_engine.geometry.grid import Box, Frame, Grid
from wsi_engine.geometry.windows import Windows, squares_under
from wsi_engine.model import Card
from wsi_engine.pipeline.job import Job, Slide
from wsi_engine.pipeline.stain_sample import sample_tissue
from wsi_engine.slide.annotations import in_slide_pixels, rasterise
from wsi_engine.slide.base import Reader
from wsi_engine.slide.mosaic import Losses
from wsi_engine.stain import StainFit, fit_stain
from wsi_engine.summary import Scope

MAX_TILES = 20_000_000
_TILE_AGAIN = "Make it again with `wsi-engine tile` and this run's options"
_MAP_CHUNK_PX = 128
"""Small beside a map's window, so that little is read beyond its margin and the tissue."""


@dataclass(frozen=True)
class Plan:
    survey: Survey
    lattice: Lattice
    grid: Grid
    """Where the predictions lie. The tiles of a map's grid are its cells."""
    windows: Windows
    """What the network is shown to predict them."""
    scope: Scope
    inside: Mask | None
    """The region of interest, at the scale of the survey's masks."""
    shares: Floats
    """How much of each cell is tissue."""
    tiles: Indices
    """The (row, column) of each tile that needs a prediction, row by row."""
    context_px: int = 0
    """How far beyond those tiles the pixels matter."""

    @cached_property
    def chunks(self) -> Mask:
        """Which chunks of the lattice are read."""
        boxes = self.grid.model_boxes(self.tiles) + np.array([-1, -1, 1, 1]) * self.context_px
        return squares_under(boxes, self.lattice.chunk_px, self.lattice.shape)

    def part(self, target: ModelRef | Path, boxes: Indices) -> Part:
        """The work of reading these boxes, in model pixels, for a model or a tile store."""
        touched = {chunk for box in boxes.tolist() for chunk in Box(*box).squares(*self.lattice.chunk_px)}
        rows, columns = self.lattice.shape
        wanted = [(x, y) for x, y in touched if 0 <= x < columns and 0 <= y < rows and self.chunks[y, x]]
        return Part(target, self.lattice, boxes, tuple(sorted(wanted, key=lambda chunk: chunk[::-1])))


def make_plan(slide: Slide, job: Job, survey: Survey) -> Plan:
    card, path = job.card, slide.source.path
    if card.needs_he and survey.facts.other_stain:
        raise SlideError(
            f"{path}: is not H&E: {survey.facts.other_stain}. The model {card.name} needs H&E. "
            "Give --model one that was trained on this stain."
        )
    if slide.source.is_store:
        lattice, stored = _lattice_of_store(path, survey, card, slide.mpp)
    else:
        lattice, losses = make_lattice(slide.reader, survey, card, slide.engine.threads.map)
        survey, stored = survey.with_losses(losses), None
    inside = _inside_roi(slide, survey)
    whole: Scope = "scene" if survey.facts.is_scene else "image" if survey.facts.is_one_field else "slide"
    scope: Scope = whole if inside is None else "roi"
    grid, windows = lay_grid(lattice.frame, card, scope == "image")
    if len(grid.x.cells[0]) * len(grid.y.cells[0]) > MAX_TILES:
        raise SlideError(
            f"{path}: would have a grid of more than {MAX_TILES:,} tiles. Lower --overlap, or check --mpp."
        )
    shares = grid.cell_shares(survey.tissue if inside is None else survey.tissue & inside)
    plan = Plan(survey, lattice, grid, windows, scope, inside, shares, grid.tiles_over(shares > 0), card.margin_px)
    if stored is not None and (plan.chunks & ~stored).any():
        raise SlideError(
            f"{path}: does not hold every pixel that this tile size, --overlap and --roi need. {_TILE_AGAIN}."
        )
    return plan


def lay_grid(frame: Frame, card: Card, is_one_image: bool) -> tuple[Grid, Windows]:
    """Where a model's predictions lie, and what its network is shown to make them."""
    if card.cell_px:
        grid = Grid.over(frame, (card.cell_px, card.cell_px))
        return grid, Windows.of_map(grid, card.tile_px, card.margin_px, card.overlap)
    grid = Grid.over(frame, card.tile_px, card.overlap, move_last_in=is_one_image)
    return grid, Windows(grid)


def make_lattice(reader: Reader, survey: Survey, card: Card, each: Map = map) -> tuple[Lattice, Losses]:
    """The model's scale and one stain fit for the whole slide, with any damage that the stain's sample met."""
    facts = survey.facts
    chunk_px = (_MAP_CHUNK_PX, _MAP_CHUNK_PX) if card.cell_px else card.tile_px
    frame = Frame.at_scale(facts.frame.bounds, (facts.frame.mpp_x, facts.frame.mpp_y), card.mpp, chunk_px)
    lattice = Lattice(frame, chunk_px, facts.glass_rgb, StainFit())
    if card.stain.method == "none":
        return lattice, Losses()
    sample, losses = sample_tissue(reader, frame, survey.tissue, facts.glass_rgb, each)
    if len(sample):
        lattice = replace(lattice, stain_fit=fit_stain(sample, card.stain, facts.glass_rgb))
    return lattice, losses


def _lattice_of_store(path: Path, survey: Survey, card: Card, mpp: float | None) -> tuple[Lattice, Mask]:
    """The store's lattice and which of its chunks it holds. Raises SlideError if they do not suit this run."""
    from wsi_engine.storage.tile_store import open_store

    manifest, stored = open_store(path)
    frame, method = manifest.frame, manifest.stain.method
    if not math.isclose(manifest.mpp, card.mpp, rel_tol=1e-4):
        raise SlideError(
            f"{path}: holds pixels at {manifest.mpp:g} um/px, but the model needs {card.mpp:g}. {_TILE_AGAIN}."
        )
    if mpp and not math.isclose(mpp, frame.mpp_x, rel_tol=1e-4):
        raise SlideError(
            f"{path}: was made from a slide at {frame.mpp_x:g} um/px, which --mpp cannot change now. {_TILE_AGAIN}."
        )
    if method != card.stain.method:
        raise SlideError(
            f"{path}: was made with --stain {method}, but this run uses {card.stain.method}. "
            f"{_TILE_AGAIN}, or give --stain {method}."
        )
    if method != "none" and manifest.stain != card.stain:
        raise SlideError(f"{path}: its stain was normalised for another model. {_TILE_AGAIN}.")
    return Lattice(frame, manifest.chunk_px, survey.facts.glass_rgb, manifest.stain_fit, path), stored


def _inside_roi(slide: Slide, survey: Survey) -> Mask | None:
    if slide.engine.roi is None:
        return None
    bounds = survey.facts.frame.bounds
    outline = in_slide_pixels(slide.engine.roi, bounds) if slide.engine.roi_is_on_canvas else slide.engine.roi
    inside = rasterise(outline, (bounds.width, bounds.height), survey.tissue.shape)
    if not inside.any():
        raise SlideError(
            f"{slide.source.path}: the --roi annotations lie outside it, or are too small. Export them from this slide."
        )
    return inside
