"""Tissue that level 0 has and a smaller level lacks. A tile's byte count says where to look for it."""

import cv2
import numpy as np

from wsi_engine.common.arrays import Pixels
from wsi_engine.geometry.grid import Box
from wsi_engine.geometry.resample import resize
from wsi_engine.slide.base import Reader, cheapest_level
from wsi_engine.slide.mosaic import Mosaic

_BLANK_RANGE = 20
"""In 8-bit levels of green: the most that glass varies within a tile."""
_DARKER = 25
_MIN_SHARE = 0.05
"""Of a tile, that must be that much darker than the overview."""
_PATIENCE = 12
"""After this many tiles in a row that hide nothing, the smaller ones are not looked at."""


def find_hidden_tissue(reader: Reader, overview: Pixels) -> list[tuple[int, int]]:
    """The (column, row) of level-0 tiles that hold tissue where an overview of the slide's bounds is blank."""
    base, bounds = reader.info.levels[0], reader.info.bounds
    if base.byte_counts is None:
        return []
    darkest, brightest = (
        _by_tile(overview, bounds, base.byte_counts.shape, (base.tile_width_px, base.tile_height_px), each)
        for each in (np.minimum, np.maximum)
    )
    is_blank = (brightest - darkest <= _BLANK_RANGE) & (base.byte_counts > 0)
    if not is_blank.any():
        return []
    # Tissue takes more bytes than glass does, even where most of what looks blank is tissue.
    least = 1.5 * np.median(base.byte_counts[is_blank])
    if (shown := base.byte_counts[~is_blank & (base.byte_counts > 0)]).size:
        least = min(least, np.percentile(shown, 90) / 2)
    suspects = np.argwhere(is_blank & (base.byte_counts > least))
    suspects = suspects[np.argsort(-base.byte_counts[tuple(suspects.T)], kind="stable")]

    level = cheapest_level(tuple(each for each in reader.info.levels if each.stored == 0), 8, 8)
    mosaic, hidden, misses = Mosaic(reader), [], 0
    for row, column in suspects.tolist():
        green = resize(mosaic.window(level, level.tile_box(column, row)), 16, 16)[..., 1]
        # Either may be a fill of black or white, where the other has glass.
        glass = darkest[row, column] if darkest[row, column] > 100 else 255
        is_tissue = (green < min(glass, 235) - _DARKER) & (green > 10)
        if is_tissue.mean() > _MIN_SHARE and np.ptp(green[green > 10]) > _BLANK_RANGE / 2:
            hidden.append((column, row))
            misses = 0
        elif (misses := misses + 1) == _PATIENCE:
            break
    return hidden


def _by_tile(
    overview: Pixels, bounds: Box, shape: tuple[int, ...], tile_px: tuple[int, int], extreme: np.ufunc
) -> Pixels:
    """The darkest or brightest green in and just around each of level 0's tiles, by row and column."""
    spread = cv2.erode if extreme is np.minimum else cv2.dilate
    values = np.asarray(spread(cv2.extractChannel(overview, 1), np.ones((3, 3), np.uint8)), np.uint8)
    for axis, (start, length) in enumerate(((bounds.top, bounds.height), (bounds.left, bounds.width))):
        edges = (np.arange(shape[axis]) * tile_px[1 - axis] - start) * values.shape[axis] // length
        values = extreme.reduceat(values, np.clip(edges, 0, values.shape[axis] - 1), axis)
    return values
