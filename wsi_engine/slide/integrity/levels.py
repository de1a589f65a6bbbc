"""Whether a pyramid's smaller levels show what level 0 does. One that is blank or misplaced would hide tissue."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wsi_engine.geometry.grid import Box
from wsi_engine.geometry.resample import resize
from wsi_engine.slide.base import Level, Reader, SlideInfo
from wsi_engine.slide.mosaic import Mosaic

_MAX_DIFFERENCE = 20
"""In 8-bit levels, between coarse pictures of the same place."""
_PICTURE_PX = 6


def false_levels(reader: Reader, busy: Sequence[Box]) -> set[int]:
    """The stored levels that differ from level 0 at most of these busy places."""
    base, *others = (level for level in reader.info.levels if level.shrink == 1)
    mosaic, false = Mosaic(reader), set()

    def differs(level: Level, box: Box) -> bool:
        window = box.scaled(1 / level.downsample_x, 1 / level.downsample_y)
        side = min(_PICTURE_PX, window.width // 3, window.height // 3)
        if side < 1:
            return False
        found, true = (resize(mosaic.window(*each), side, side) for each in ((level, window), (base, box)))
        return bool(np.abs(found.astype(int) - true).mean() > _MAX_DIFFERENCE)

    for level in others:
        if 2 * sum(differs(level, box) for box in busy) > len(busy):
            false.add(level.stored)
    return set() if mosaic.losses.unreadable else false  # with level 0 itself damaged, there is nothing to go by


def without_levels(info: SlideInfo, stored: set[int]) -> SlideInfo:
    """Their pixels then come from finer levels."""
    return replace(info, levels=tuple(level for level in info.levels if level.stored not in stored))
