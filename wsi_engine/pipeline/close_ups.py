"""The most suspicious tiles, read again for people to look at."""

import numpy as np

from wsi_engine.analysis import Analysis, CloseUp
from wsi_engine.grid import Box, Frame
from wsi_engine.pipeline.blocks import Block, Job, cut_tiles, prepare
from wsi_engine.pipeline.surveying import Map
from wsi_engine.slide.base import Reader
from wsi_engine.slide.mosaic import Mosaic

_COUNT = 6
_MAX_SIDE_PX = 1400


def read_close_ups(analysis: Analysis, job: Job, reader: Reader | None, each: Map) -> tuple[CloseUp, ...]:
    """From the slide at level 0, halved only if very large; from a tile store, as they are stored."""
    heatmap, card, frame = analysis.heatmap, analysis.card, job.frame
    first = card.first_carcinoma if card.carcinoma_classes else min(card.first_lesion, len(card.classes) - 1)
    worst = np.argsort(-heatmap.probabilities[:, first:].sum(axis=1), kind="stable")[:_COUNT]

    def read(tile: int) -> CloseUp:
        place = heatmap.tiles[[tile]]
        if reader is None:
            block = Block(0, (Box(*heatmap.grid.model_boxes(place)[0].tolist()),))
            return CloseUp(tile, cut_tiles(job, prepare(job, block))[0])
        box = Box(*heatmap.grid.slide_boxes(place)[0].tolist())
        step = 2 ** max(0, int(np.ceil(np.log2(max(box.width, box.height) / _MAX_SIDE_PX))))
        detail = Frame(frame.bounds, frame.mpp_x, frame.mpp_y, step, step)
        return CloseUp(tile, Mosaic(reader, job.glass_rgb).read(detail, box.scaled(1 / step, 1 / step)))

    return tuple(each(read, worst.tolist()))
