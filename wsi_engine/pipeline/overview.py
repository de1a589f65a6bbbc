"""A small picture of a whole slide, from its cheapest level."""

from collections.abc import Sequence

import numpy as np

from wsi_engine.analysis.survey import is_stained
from wsi_engine.common.arrays import Mask, Pixels
from wsi_engine.execution.mapping import Map, batches
from wsi_engine.slide.base import Level, Reader, cheapest_level
from wsi_engine.slide.integrity.hidden_tissue import find_hidden_tissue, lacks_tissue
from wsi_engine.slide.mosaic import WHITE, Losses, Mosaic, filled, tiles_of

_TILES_A_TASK = 48


def read_overview(reader: Reader, width_px: int, height_px: int, *, each: Map) -> tuple[Pixels, Mask, Losses]:
    """The picture, where in it the file has pixels, and what could not be read."""
    levels, bounds = reader.info.levels, reader.info.bounds

    def read(level: Level) -> tuple[Pixels, Mask, Losses]:
        overview, scanned = filled(width_px, height_px, WHITE), np.zeros((height_px, width_px), bool)

        def paint(tiles: Sequence[tuple[int, int]]) -> Losses:
            mosaic = Mosaic(reader)
            mosaic.paint(level, tiles, bounds, overview, scanned)
            return mosaic.losses

        tiles = tiles_of(level, bounds)
        if level.prefetch:
            level.prefetch(tiles)
        return overview, scanned, Losses.union(each(paint, batches(tiles, min(_TILES_A_TASK, len(tiles) // 4 + 1))))

    level = cheapest_level(levels, bounds.width / width_px, bounds.height / height_px)
    overview, scanned, losses = read(level)
    coarser = next((other for other in levels if other.stored > level.stored), None)
    if coarser and level.stored == 0 and not scanned.all():
        # Where level 0 has no tiles, the next level tells glass from tissue that was lost.
        shown, _, _ = read(coarser)
        lost = ~scanned & is_stained(shown, WHITE) & shown.any(axis=2)
        overview[lost], scanned[lost] = shown[lost], True
    between = [each for each in levels if each.shrink == 1 and 0 < each.stored < level.stored]
    hidden = find_hidden_tissue(reader, overview) if level.stored > 0 else []
    if hidden or any(lacks_tissue(reader, each, overview) for each in between):
        # The slide gets no label, since the model too may read a level that lacks it. Lesions there are still listed.
        finest = cheapest_level(
            tuple(each for each in levels if each.stored == 0), level.downsample_x, level.downsample_y
        )
        Mosaic(reader).paint(finest, set(hidden) & set(tiles_of(finest, bounds)), bounds, overview, scanned)
        losses = Losses.union([losses, Losses(frozenset({"its smaller levels lack tissue that level 0 has"}))])
    return overview, scanned, losses
