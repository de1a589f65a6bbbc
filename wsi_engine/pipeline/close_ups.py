"""The most suspicious tiles, read again for people to look at."""

import math

import numpy as np
import shapely

from wsi_engine.analysis.record import Analysis, CloseUp
from wsi_engine.common.arrays import Floats, Indices, top_class
from wsi_engine.execution.blocks import read_tiles
from wsi_engine.geometry.grid import Box, Frame
from wsi_engine.pipeline.infer import model_ref
from wsi_engine.pipeline.job import Job, Slide
from wsi_engine.pipeline.plan import Plan
from wsi_engine.slide.mosaic import Mosaic

_COUNT = 6
_FROM_REGIONS = 4
_MAX_SIDE_PX = 1400


def read_close_ups(slide: Slide, job: Job, plan: Plan, analysis: Analysis) -> tuple[CloseUp, ...]:
    """From the slide at level 0, halved only if very large; from a tile store, as they are stored."""
    tiles, card, frame = analysis.tiles, analysis.card, plan.grid.frame
    if not card.classes:
        return ()
    reader = None if slide.source.is_store else slide.reader
    first = card.first_carcinoma if card.carcinoma_classes else min(card.first_lesion, len(card.classes) - 1)
    suspicion = tiles.values[:, first:].sum(axis=1)
    views = tiles.grid.model_boxes(tiles.tiles)
    if card.output == "map":  # its tiles are too small to show a duct, so their neighbours are shown too
        views += np.array([-1, -1, 1, 1]) * tiles.grid.x.tile_px
    regions = _choose(analysis, views, suspicion)

    def close_up(tile: int) -> CloseUp:
        box = Box(*views[tile].tolist()).scaled(frame.step_x, frame.step_y)
        if reader is None:
            pixels = read_tiles(slide.file, plan.part(model_ref(job, plan), views[[tile]]))[0]
        else:
            step = 2 ** max(0, math.ceil(math.log2(max(box.width, box.height) / _MAX_SIDE_PX)))
            detail = Frame(frame.bounds, frame.mpp_x, frame.mpp_y, step, step)
            pixels = Mosaic(reader, plan.lattice.glass_rgb).read(detail, box.scaled(1 / step, 1 / step))
        top = int(top_class(tiles.values[tile]))
        return CloseUp(
            box, pixels, card.classes[top], float(tiles.values[tile, top]), float(suspicion[tile]), regions[tile]
        )

    return tuple(slide.engine.threads.map(close_up, sorted(regions, key=lambda tile: -suspicion[tile])))


def _choose(analysis: Analysis, views: Indices, suspicion: Floats) -> dict[int, int | None]:
    """Tiles whose views show different tissue, each with the region that it stands for.

    One large tumour would fill every place, so the deciding region and the worst others each have one first.
    """
    tiles, classes = analysis.tiles, analysis.card.classes
    free = np.ones(len(views), bool)
    chosen: dict[int, int | None] = {}

    def take(scores: Floats, region: int | None) -> None:
        tile = int(np.argmax(np.where(free, scores, -np.inf)))
        if free[tile] and scores[tile] > -np.inf:
            chosen[tile] = region
            is_near = np.abs(views[:, :2] - views[tile, :2]) <= 0.6 * (views[tile, 2:] - views[tile, :2])
            free[is_near.all(axis=1)] = False

    regions = analysis.summary.regions if analysis.summary.scope != "image" else ()
    boxes = tiles.grid.slide_boxes(tiles.tiles)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    for at in sorted(range(len(regions)), key=lambda at: (at > 0, -classes.index(regions[at].label)))[:_FROM_REGIONS]:
        inside = shapely.intersects_xy(analysis.outlines[at], centres)
        if not inside.any():  # the region is smaller than a tile, or a sliver of tissue at a tile's edge
            point = shapely.get_coordinates(analysis.outlines[at])[0]
            inside[np.abs(centres - point).sum(axis=1).argmin()] = True
        take(np.where(inside, tiles.values[:, classes.index(regions[at].label)], -np.inf), regions[at].id)
    while free.any() and len(chosen) < _COUNT:
        take(suspicion, None)
    return chosen
