"""The most suspicious tiles, read again for people to look at."""

import math

import numpy as np
import shapely

from wsi_engine.analysis.record import Analysis, CloseUp
from wsi_engine.common.arrays import Floats, Indices, Mask, top_class
from wsi_engine.execution.blocks import read_tiles
from wsi_engine.geometry.grid import Box, Frame
from wsi_engine.outputs import words
from wsi_engine.outputs.painting import mark_unreadable, outlined
from wsi_engine.pipeline.fuse import find_damage
from wsi_engine.pipeline.infer import model_ref
from wsi_engine.pipeline.job import Job, Slide
from wsi_engine.pipeline.plan import Plan
from wsi_engine.slide.mosaic import Losses, Mosaic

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

    def close_up(choice: tuple[int, int | None]) -> CloseUp:
        (tile, region), losses = choice, plan.survey.facts.losses
        box = Box(*views[tile].tolist()).scaled(frame.step_x, frame.step_y)
        if reader is None:
            pixels = read_tiles(slide.file, plan.part(model_ref(job, plan), views[[tile]]))[0].copy()
        else:
            step = 2 ** max(0, math.ceil(math.log2(max(box.width, box.height) / _MAX_SIDE_PX)))
            detail = Frame(frame.bounds, frame.mpp_x, frame.mpp_y, step, step)
            mosaic = Mosaic(reader, plan.lattice.glass_rgb)
            pixels = mosaic.read(detail, box.scaled(1 / step, 1 / step))
            losses = Losses.union([losses, mosaic.losses])
        is_lost = mark_unreadable(pixels, box.moved(*frame.bounds[:2]), find_damage(plan.survey, losses)[1])
        top = int(top_class(tiles.values[tile]))
        return CloseUp(
            box, pixels, card.classes[top], float(tiles.values[tile, top]), float(suspicion[tile]), region, is_lost
        )

    chosen = sorted(_choose(analysis, views, suspicion), key=lambda choice: -suspicion[choice[0]])
    return tuple(slide.engine.threads.map(close_up, chosen))


def _choose(analysis: Analysis, views: Indices, suspicion: Floats) -> list[tuple[int, int | None]]:
    """Tiles to show, each with the id of the region that it stands for.

    One large tumour would fill every place, so the deciding region, the worst others and those in doubt have one first.
    The rest show other tissue than these.
    """
    tiles, summary = analysis.tiles, analysis.summary
    free = np.ones(len(views), bool)
    chosen: list[tuple[int, int | None]] = []

    def take(allowed: Mask, scores: Floats, region: int | None) -> None:
        tile = int(np.argmax(np.where(allowed, scores, -np.inf)))
        chosen.append((tile, region))
        is_near = np.abs(views[:, :2] - views[tile, :2]) <= 0.6 * (views[tile, 2:] - views[tile, :2])
        free[is_near.all(axis=1)] = False

    ranked = [region.id for region in (*summary.regions[:1], *words.worst_first(summary))]
    wanted = {
        *list(dict.fromkeys(ranked))[:_FROM_REGIONS],
        *(each.id for each in words.doubted(summary)[: words.MAX_DOUBTED]),
    }
    boxes = tiles.grid.slide_boxes(tiles.tiles)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    for region, outline in outlined(analysis):
        if region.id in wanted:
            inside = shapely.intersects_xy(outline, centres)
            if not inside.any():  # the region is smaller than a tile, or a sliver of tissue at a tile's edge
                inside[np.abs(centres - shapely.get_coordinates(outline).mean(axis=0)).sum(axis=1).argmin()] = True
            take(inside, tiles.values[:, summary.model.classes.index(region.label)], region.id)
    while free.any() and len(chosen) < _COUNT:
        take(free, suspicion, None)
    return chosen
