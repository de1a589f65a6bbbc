"""The most suspicious tiles, read again for people to look at."""

import numpy as np
import shapely

from wsi_engine.analysis.record import Analysis, CloseUp
from wsi_engine.common.arrays import Floats, Pixels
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
    heatmap, card, frame = analysis.tiles, analysis.card, plan.grid.frame
    if not card.classes:
        return ()
    reader = None if slide.source.is_store else slide.reader
    first = card.first_carcinoma if card.carcinoma_classes else min(card.first_lesion, len(card.classes) - 1)
    suspicion = heatmap.values[:, first:].sum(axis=1)
    regions = _choose(analysis, suspicion)

    def pixels(tile: int) -> Pixels:
        place = heatmap.tiles[[tile]]
        if reader is None:
            return read_tiles(slide.file, plan.part(model_ref(job, plan), heatmap.grid.model_boxes(place)))[0]
        box = Box(*heatmap.grid.slide_boxes(place)[0].tolist())
        step = 2 ** max(0, int(np.ceil(np.log2(max(box.width, box.height) / _MAX_SIDE_PX))))
        detail = Frame(frame.bounds, frame.mpp_x, frame.mpp_y, step, step)
        return Mosaic(reader, plan.lattice.glass_rgb).read(detail, box.scaled(1 / step, 1 / step))

    worst = sorted(regions, key=lambda tile: -suspicion[tile])
    return tuple(
        slide.engine.threads.map(lambda tile: CloseUp(tile, pixels(tile), float(suspicion[tile]), regions[tile]), worst)
    )


def _choose(analysis: Analysis, suspicion: Floats) -> dict[int, int | None]:
    """Tiles that show different tissue, each with the region that it stands for.

    One large tumour would fill every place, so the deciding region and the worst others each have one first.
    """
    heatmap, classes = analysis.tiles, analysis.card.classes
    boxes = heatmap.grid.slide_boxes(heatmap.tiles)
    centres, free = (boxes[:, :2] + boxes[:, 2:]) / 2, np.ones(len(boxes), bool)
    chosen: dict[int, int | None] = {}

    def take(scores: Floats, region: int | None) -> None:
        tile = int(np.argmax(np.where(free, scores, -1)))
        if free[tile] and scores[tile] >= 0:
            chosen[tile] = region
            free[(np.abs(centres - centres[tile]) <= 0.6 * (boxes[tile, 2:] - boxes[tile, :2])).all(axis=1)] = False

    regions = analysis.summary.regions if analysis.summary.scope != "image" else ()
    for at in sorted(range(len(regions)), key=lambda at: (at > 0, -classes.index(regions[at].label)))[:_FROM_REGIONS]:
        inside = shapely.intersects_xy(analysis.outlines[at], centres)
        take(np.where(inside, heatmap.values[:, classes.index(regions[at].label)], -1), regions[at].id)
    while free.any() and len(chosen) < _COUNT:
        take(suspicion, None)
    return chosen
