"""Whether a pyramid's smaller levels show what level 0 does. One that is blank or misplaced would hide tissue."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import cv2
import numpy as np

from wsi_engine.common.arrays import Mask
from wsi_engine.geometry.grid import Box
from wsi_engine.geometry.resample import resize
from wsi_engine.slide.base import Level, Reader, SlideInfo
from wsi_engine.slide.mosaic import Mosaic, tiles_of

_MAX_DIFFERENCE = 20
"""In 8-bit levels, between coarse pictures of the same place."""
_MIN_CORRELATION = 0.65
_MIN_SPREAD = 2
"""A picture whose standard deviation is less has no pattern to compare."""
_MIN_PATTERN_PX, _MAX_PATTERN_PX = 14, 128
_MIN_HELD_PX = 36
_PICTURE_PX = 16
_MAX_SEARCHED_TILES = 36


def false_levels(reader: Reader, busy: Sequence[Box]) -> set[int]:
    """The stored levels that differ from the last true one at most of these busy places, in canvas pixels."""
    true, *others = (level for level in reader.info.levels if level.shrink == 1)
    mosaics, false = {level.stored: Mosaic(reader) for level in (true, *others)}, set()
    for level in others:
        areas = {_area_around(box, true, level).intersect(reader.info.bounds) for box in busy}
        for each in (true, level):
            if each.prefetch:
                each.prefetch([tile for area in areas for tile in tiles_of(each, area)])
        if 2 * sum(_differ(mosaics, true, level, area) for area in areas) > len(areas):
            false.add(level.stored)
        else:
            true = level
    # With level 0 itself damaged, there is nothing to go by.
    return set() if any(mosaic.losses.unreadable for mosaic in mosaics.values()) else false


def _area_around(box: Box, finer: Level, coarser: Level) -> Box:
    """The finer level's tile that holds the middle of a box, grown to a size that can be compared; in canvas pixels."""
    x, y = (box.left + box.right) / 2 / finer.downsample_x, (box.top + box.bottom) / 2 / finer.downsample_y
    tile = finer.tile_box(int(x // finer.tile_width_px), int(y // finer.tile_height_px))
    left, top, right, bottom = tile.scaled(finer.downsample_x, finer.downsample_y)
    least = math.ceil(min(4 * _MIN_PATTERN_PX * coarser.downsample_x, 1024 * finer.downsample_x))
    return Box(left, top, max(right, left + least), max(bottom, top + least))


def _differ(mosaics: Mapping[int, Mosaic], finer: Level, coarser: Level, area: Box) -> bool:
    windows = [(level, area.scaled(1 / level.downsample_x, 1 / level.downsample_y)) for level in (finer, coarser)]
    # Four of the coarser level's pixels to one of the picture's, so that a level may be off by a pixel.
    side = min(_MAX_PATTERN_PX, windows[1][1].width // 4, windows[1][1].height // 4)
    if side < 1:
        return False
    true, found = (resize(mosaics[level.stored].window(level, box), side, side) for level, box in windows)
    # Where the finer level has no tile, the coarser is not at fault for showing tissue: it is the proof of a loss.
    held = _outside(mosaics[finer.stored].losses.absent, area, side)
    if not held.any():
        return False
    coarse = [resize(each * held[..., None], min(side, 4), min(side, 4)).astype(int) for each in (true, found)]
    if np.abs(coarse[0] - coarse[1]).mean() > _MAX_DIFFERENCE * held.mean():
        return True
    # Even tissue looks alike wherever it lies, but its pattern does not.
    pattern, held = true[1:-1, 1:-1, 1], held[1:-1, 1:-1]  # stitched levels may be off by a little more
    if side < _MIN_PATTERN_PX or held.sum() < _MIN_HELD_PX or pattern[held].std() < _MIN_SPREAD:
        return False
    mask = None if held.all() else held.astype(np.uint8)
    correlations = cv2.matchTemplate(found[..., 1], pattern, cv2.TM_CCOEFF_NORMED, mask=mask)
    return bool(np.nan_to_num(correlations, posinf=0).max() < _MIN_CORRELATION)


def _outside(boxes: Iterable[Box], area: Box, side_px: int) -> Mask:
    """The pixels of a square picture of the area that lie in none of the boxes."""
    mask = np.ones((side_px, side_px), bool)
    x, y = side_px / area.width, side_px / area.height
    for box in boxes:
        if not (part := box.intersect(area).moved(-area.left, -area.top)).is_empty:
            mask[int(part.top * y) : math.ceil(part.bottom * y), int(part.left * x) : math.ceil(part.right * x)] = False
    return mask


def find_busy_boxes(reader: Reader) -> list[Box]:
    """Up to three places that show tissue, in canvas pixels, for a reader that knows no byte counts."""
    mosaic, bounds = Mosaic(reader), reader.info.bounds
    for level in reversed(reader.info.levels):
        tiles, darkest = tiles_of(level, bounds), []
        for column, row in tiles[:: len(tiles) // _MAX_SEARCHED_TILES + 1]:
            box = level.tile_box(column, row)
            green = resize(mosaic.window(level, box), _PICTURE_PX, _PICTURE_PX)[..., 1].astype(int)
            for place in np.argsort(np.abs(green - 120), axis=None)[:3].tolist():  # neither glass nor black fill
                down, across = divmod(place, _PICTURE_PX)
                x = round((box.left + (across + 0.5) * box.width / _PICTURE_PX) * level.downsample_x)
                y = round((box.top + (down + 0.5) * box.height / _PICTURE_PX) * level.downsample_y)
                darkest.append((abs(green[down, across] - 120), Box(x, y, x + 1, y + 1)))
        if found := [box for distance, box in sorted(darkest)[:3] if distance < 90]:
            return found
    return []


def without_levels(info: SlideInfo, stored: set[int]) -> SlideInfo:
    """Their pixels then come from finer levels."""
    return replace(info, levels=tuple(level for level in info.levels if level.stored not in stored))
