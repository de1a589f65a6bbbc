"""`heatmap.ome.zarr`: a channel a class or value, and a pixel a cell, from the slide's bounds; NaN off tissue."""

from pathlib import Path

import numpy as np

from wsi_engine.analysis.heatmap import sum_squares
from wsi_engine.analysis.record import Analysis
from wsi_engine.common.arrays import Floats, divide_or_nan
from wsi_engine.outputs.colours import channel_colours
from wsi_engine.outputs.ome_zarr import create_image

_CHUNK_PX = 512
_SMALLEST_LEVEL_PX = 64


def write_heatmap(analysis: Analysis, path: Path) -> None:
    levels = [analysis.heatmap.cells]
    while max(levels[-1].shape[:2]) > (_SMALLEST_LEVEL_PX if len(levels) > 1 else 1):
        levels.append(_halve(levels[-1]))
    sizes_px = [(level.shape[1], level.shape[0]) for level in levels]
    channels, cell_um = channel_colours(analysis.card), analysis.heatmap.grid.cell_um
    ranges = analysis.summary.display_ranges()
    arrays = create_image(path, channels, sizes_px, (_CHUNK_PX, _CHUNK_PX), cell_um, np.float32("nan"), ranges)
    for array, level in zip(arrays, levels, strict=True):
        array[:] = np.moveaxis(level, 2, 0)


def _halve(level: Floats) -> Floats:
    """The mean of the cells on tissue in each 2 x 2 square."""
    return divide_or_nan(sum_squares(np.nan_to_num(level), 2), sum_squares(np.isfinite(level).astype(np.float32), 2))
