"""The pixels that a slide's stain is fitted to."""

from collections.abc import Sequence

import numpy as np

from wsi_engine.common.arrays import Mask, Pixels, Rgb
from wsi_engine.execution.mapping import Map, batches
from wsi_engine.geometry.grid import Box, Frame, Grid
from wsi_engine.slide.base import Reader
from wsi_engine.slide.mosaic import Losses, Mosaic

SAMPLE_PX = 64
_SAMPLES = 64
_MAX_SAMPLED_PIXELS = 70_000


def sample_tissue(reader: Reader, frame: Frame, tissue: Mask, glass_rgb: Rgb, each: Map = map) -> tuple[Pixels, Losses]:
    """Tissue pixels at the model's scale, as (pixels, 3), from seeded places all over the slide."""
    grid = Grid.over(frame, (SAMPLE_PX, SAMPLE_PX))
    shares = grid.cell_shares(tissue)
    # A place's random number does not depend on the mask, so a slightly different mask gives nearly the same sample.
    random = np.random.default_rng(0).random(shares.shape, np.float32)
    places = np.argwhere(shares > 0)
    places = places[np.sort(np.argsort((random / np.maximum(shares, 1e-6))[shares > 0], kind="stable")[:_SAMPLES])]
    to_mask = np.array(tissue.shape) / (frame.bounds.height / frame.step_y, frame.bounds.width / frame.step_x)

    def read(boxes: Sequence[Box]) -> tuple[list[Pixels], Losses]:
        mosaic, found = Mosaic(reader, glass_rgb), []
        for box in boxes:
            rows = np.minimum((np.arange(box.top, box.bottom) + 0.5) * to_mask[0], tissue.shape[0] - 1).astype(int)
            columns = np.minimum((np.arange(box.left, box.right) + 0.5) * to_mask[1], tissue.shape[1] - 1).astype(int)
            on_tissue = tissue[np.ix_(rows, columns)].ravel()
            found.append(mosaic.read(frame, box).reshape(-1, 3).compress(on_tissue, axis=0))
        return found, mosaic.losses

    whole = Box(0, 0, frame.width_px, frame.height_px)
    boxes = [Box(*box).intersect(whole) for box in grid.model_boxes(places).tolist()]
    Mosaic(reader).prefetch(frame, boxes)
    results = list(each(read, batches(boxes, _SAMPLES // 4)))
    pixels = np.concatenate([np.empty((0, 3), np.uint8), *(part for found, _ in results for part in found)])
    return pixels[:: len(pixels) // _MAX_SAMPLED_PIXELS + 1], Losses.union(losses for _, losses in results)
