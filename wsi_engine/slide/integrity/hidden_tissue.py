"""Tissue that level 0 has and a smaller level lacks. A tile's byte count says where to look for it."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_engine.common.arrays import Pixels
from wsi_engine.geometry.grid import Box
from wsi_engine.geometry.resample import resize
from wsi_engine.slide.base import Level, Reader, cheapest_level
from wsi_engine.slide.mosaic import Mosaic

_BLANK_RANGE = 20
"""In 8-bit levels of green: the most that glass varies within a tile."""
_DARKER = 25
_MIN_SHARE = 0.05
"""Of a tile, that must be that much darker than the overview."""
_PATIENCE = 12
"""After this many tiles in a row that hide nothing, the smaller ones are not looked at."""
_RAW_SAMPLE_BYTES = 64 << 20


def find_hidden_tissue(reader: Reader, overview: Pixels) -> list[tuple[int, int]]:
    """The (column, row) of level-0 tiles that hold tissue where an overview of the slide's bounds is blank."""
    base, bounds = reader.info.levels[0], reader.info.bounds
    if base.byte_counts is None:
        return []
    darkest, brightest = (
        _by_tile(_spread(overview, spread), bounds, base, extreme)
        for spread, extreme in ((cv2.erode, np.minimum), (cv2.dilate, np.maximum))
    )
    is_blank = (brightest - darkest <= _BLANK_RANGE) & (base.byte_counts > 0)
    if not is_blank.any():
        return []
    # Tissue takes more bytes than glass does, even where most of what looks blank is tissue.
    least = 1.5 * np.median(base.byte_counts[is_blank])
    if (shown := base.byte_counts[~is_blank & (base.byte_counts > 0)]).size:
        least = min(least, np.percentile(shown, 90) / 2)
    suspects = np.random.default_rng(0).permutation(np.argwhere(is_blank & (base.byte_counts > least)))
    suspects = suspects[np.argsort(-base.byte_counts[tuple(suspects.T)], kind="stable")]

    # Uncompressed tiles all take as many bytes, so the shuffle makes a sample of them.
    is_raw = np.ptp(base.byte_counts[base.byte_counts > 0]) == 0
    patience = max(_PATIENCE, is_raw * _RAW_SAMPLE_BYTES // int(base.byte_counts.max()))
    level = cheapest_level(tuple(each for each in reader.info.levels if each.stored == 0), 8, 8)
    mosaic, hidden, misses = Mosaic(reader), [], 0
    if level.prefetch:
        level.prefetch(suspects[:_PATIENCE, ::-1].tolist())
    for row, column in suspects.tolist():
        green = resize(mosaic.window(level, level.tile_box(column, row)), 16, 16)[..., 1]
        # Either may be a fill of black or white, where the other has glass.
        glass = darkest[row, column] if darkest[row, column] > 100 else 255
        is_tissue = (green < min(glass, 235) - _DARKER) & (green > 10)
        if is_tissue.mean() > _MIN_SHARE and np.ptp(green[green > 10]) > _BLANK_RANGE / 2:
            hidden.append((column, row))
            misses = 0
        elif (misses := misses + 1) == patience:
            break
    return hidden


def lacks_tissue(reader: Reader, level: Level, overview: Pixels) -> bool:
    """Whether a level is blank where an overview from a smaller one shows tissue. A model may read just that level."""
    counts, bounds = level.byte_counts, reader.info.bounds
    if counts is None:
        return False
    brightest = _spread(overview, cv2.dilate)
    is_tissue = (brightest < np.percentile(brightest[::8, ::8], 99) - 2 * _DARKER) & (brightest > 10)
    tissue_px = _by_tile(is_tissue.astype(np.int32), bounds, level, np.add) * (counts > 0)
    places = np.argwhere(tissue_px > _MIN_SHARE * tissue_px.max())
    if not len(places):
        return False
    cost = (counts - counts[counts > 0].min())[tuple(places.T)] / tissue_px[tuple(places.T)]
    cheap = np.argsort(cost, kind="stable")[: min(_PATIENCE, np.count_nonzero(cost < np.median(cost) / 2))]
    mosaic = Mosaic(reader)
    if level.prefetch:
        level.prefetch(places[cheap, ::-1].tolist())
    for row, column in places[cheap].tolist():
        area = level.tile_box(column, row).scaled(level.downsample_x, level.downsample_y).intersect(bounds)
        box = area.moved(-bounds.left, -bounds.top).scaled(
            overview.shape[1] / bounds.width, len(overview) / bounds.height
        )
        if (tissue := is_tissue[box.top : box.bottom, box.left : box.right]).any():
            window = mosaic.window(level, area.scaled(1 / level.downsample_x, 1 / level.downsample_y))
            green = _spread(resize(window, tissue.shape[1], len(tissue)), cv2.erode).astype(int)
            is_lost = (green > brightest[box.top : box.bottom, box.left : box.right] + _DARKER) | (window.max() < 10)
            if (tissue & is_lost).mean() > _MIN_SHARE:
                return True
    return False


def _spread(picture: Pixels, spread: Callable[..., Any]) -> Pixels:
    """The darkest or brightest green around each pixel, since levels may be off by one."""
    return np.asarray(spread(cv2.extractChannel(picture, 1), np.ones((3, 3), np.uint8)), np.uint8)


def _by_tile(values: NDArray[Any], bounds: Box, level: Level, reduce: np.ufunc) -> NDArray[Any]:
    """An overview's values, reduced to one for each of a level's tiles."""
    down = np.arange(0, level.height_px, level.tile_height_px) * level.downsample_y - bounds.top
    across = np.arange(0, level.width_px, level.tile_width_px) * level.downsample_x - bounds.left
    for axis, shares in enumerate((down / bounds.height, across / bounds.width)):
        length = values.shape[axis]
        values = reduce.reduceat(values, np.clip(shares * length, 0, length - 1).astype(int), axis)
    return values
