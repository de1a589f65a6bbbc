"""`heatmap.ome.zarr`: a channel a class and a pixel a cell, from the slide's bounds; NaN off tissue."""

from pathlib import Path

import numpy as np

from wsi_engine.analysis.record import Analysis
from wsi_engine.common.arrays import Floats, divide_or_nan
from wsi_engine.outputs.colours import class_colours
from wsi_engine.outputs.ome_zarr import create_image

_CHUNK_PX = 512
_SMALLEST_LEVEL_PX = 64


def write_heatmap(analysis: Analysis, path: Path) -> None:
    levels = [np.moveaxis(analysis.heatmap.cells, 2, 0)]
    while max(levels[-1].shape[1:]) > (_SMALLEST_LEVEL_PX if len(levels) > 1 else 1):
        levels.append(_halve(levels[-1]))
    sizes_px = [(level.shape[2], level.shape[1]) for level in levels]
    channels, cell_um = class_colours(analysis.card), analysis.heatmap.grid.cell_um
    arrays = create_image(path, channels, sizes_px, (_CHUNK_PX, _CHUNK_PX), cell_um, np.float32("nan"))
    for array, level in zip(arrays, levels, strict=True):
        array[:] = level


def _halve(level: Floats) -> Floats:
    """The mean of the cells on tissue in each 2 x 2 square."""
    channels, height, width = level.shape
    padded = np.pad(level, ((0, 0), (0, height % 2), (0, width % 2)), constant_values=np.nan)
    squares = padded.reshape(channels, padded.shape[1] // 2, 2, padded.shape[2] // 2, 2)
    counts = np.isfinite(squares).sum(axis=(2, 4), dtype=np.float32)
    return divide_or_nan(np.nansum(squares, axis=(2, 4)), counts)
