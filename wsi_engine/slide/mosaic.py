"""Pixels at any place and scale, pieced together from a reader's tiles, with a record of what could not be read."""

import math
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from wsi_engine.common.arrays import Mask, Pixels, Rgb
from wsi_engine.geometry.grid import Box, Frame
from wsi_engine.geometry.resample import resize
from wsi_engine.slide.base import Level, Reader, TileError, cheapest_level

WHITE = (255, 255, 255)
_CACHE_BYTES = 32 << 20


@dataclass(frozen=True)
class Losses:
    """What reading found wrong. Boxes are in canvas pixels."""

    findings: frozenset[str] = frozenset()
    unreadable: frozenset[Box] = frozenset()
    """Areas that no level could give."""
    absent: frozenset[Box] = frozenset()
    """Areas for which the file holds no tile: glass, unless a coarser level shows tissue there."""

    @classmethod
    def union(cls, parts: Iterable["Losses"]) -> "Losses":
        every = list(parts)
        return cls(
            frozenset(finding for part in every for finding in part.findings),
            frozenset(box for part in every for box in part.unreadable),
            frozenset(box for part in every for box in part.absent),
        )


def filled(width_px: int, height_px: int, colour: Rgb) -> Pixels:
    pixels = np.empty((height_px, width_px, 3), np.uint8)
    pixels[:] = np.tile(np.array(colour, np.uint8), (width_px, 1))  # by rows: far faster than by pixels
    return pixels


class Mosaic:
    """For one thread. It keeps recent tiles, so that neighbouring reads decode each once."""

    def __init__(self, reader: Reader, fill: Rgb = WHITE) -> None:
        self._reader = reader
        self._fill = fill
        self._cache: OrderedDict[tuple[int, int, int, int], Pixels | None] = OrderedDict()
        self._findings: set[str] = set()
        self._unreadable: set[Box] = set()
        self._absent: set[Box] = set()

    @property
    def losses(self) -> Losses:
        return Losses(frozenset(self._findings), frozenset(self._unreadable), frozenset(self._absent))

    def read(self, frame: Frame, box: Box) -> Pixels:
        """A box in the frame's model pixels, from the cheapest level. Beyond the bounds it has the fill colour."""
        return resize(self.window(*self._place(frame, box)), box.width, box.height)

    def prefetch(self, frame: Frame, boxes: Iterable[Box]) -> None:
        """Start fetching what `read` will need of a remote slide for these boxes, all at once."""
        level = cheapest_level(self._reader.info.levels, frame.step_x, frame.step_y)
        if level.prefetch:
            level.prefetch([tile for box in boxes for tile in self._tiles_under(*self._place(frame, box))])

    def _place(self, frame: Frame, box: Box) -> tuple[Level, Box]:
        level = cheapest_level(self._reader.info.levels, frame.step_x, frame.step_y)
        to_level = (1 / level.downsample_x, 1 / level.downsample_y)
        return level, box.scaled(frame.step_x, frame.step_y).moved(*frame.bounds[:2]).scaled(*to_level)

    def _tiles_under(self, level: Level, window: Box) -> list[tuple[int, int]]:
        inside = window.intersect(_cover(level, self._reader.info.bounds))
        return inside.squares(level.tile_width_px, level.tile_height_px)

    def window(self, level: Level, window: Box) -> Pixels:
        """A box in the level's own pixels."""
        if level.prefetch:
            level.prefetch(self._tiles_under(level, window))
        inside = window.intersect(_cover(level, self._reader.info.bounds))
        if inside == window and not window.is_empty:
            pixels = np.empty((window.height, window.width, 3), np.uint8)
        else:
            pixels = filled(max(1, window.width), max(1, window.height), self._fill)
        across = _pieces(inside.left, inside.right, level.tile_width_px, window.left)
        for row, tile_rows, rows in _pieces(inside.top, inside.bottom, level.tile_height_px, window.top):
            for column, tile_columns, columns in across:
                if (tile := self._cached_tile(level, column, row)) is not None:
                    pixels[rows, columns] = tile[tile_rows, tile_columns]
                else:
                    pixels[rows, columns] = self._fill
                    self._absent.add(level.tile_box(column, row).scaled(level.downsample_x, level.downsample_y))
        return pixels

    def paint(self, level: Level, tiles: Iterable[tuple[int, int]], area: Box, picture: Pixels, painted: Mask) -> None:
        """Shrink each of these tiles into its place in a picture of `area` (canvas pixels), and mark the place.

        No more than one tile is ever held, however much finer than the picture the level is.
        """
        cover = _cover(level, area)
        across = _places(cover.left, cover.right, level.tile_width_px, picture.shape[1])
        down = _places(cover.top, cover.bottom, level.tile_height_px, picture.shape[0])
        if level.prefetch:
            level.prefetch(tiles := list(tiles))
        for column, row in tiles:
            if (tile := self._tile(level, column, row)) is not None:
                (tile_columns, columns, width), (tile_rows, rows, height) = across[column], down[row]
                if width and height:
                    picture[rows, columns] = resize(tile[tile_rows, tile_columns], width, height)
                    painted[rows, columns] = True

    def _cached_tile(self, level: Level, column: int, row: int) -> Pixels | None:
        key = (level.stored, level.shrink, column, row)
        if key not in self._cache:
            fit = _CACHE_BYTES // (level.tile_width_px * level.tile_height_px * 3)
            if len(self._cache) > max(fit, min(16, 4 * fit), 3):
                self._cache.popitem(last=False)
            self._cache[key] = self._tile(level, column, row)
        self._cache.move_to_end(key)
        return self._cache[key]

    def _tile(self, level: Level, column: int, row: int) -> Pixels | None:
        """A stored tile or, where it is damaged or absent, the same area made from a finer level."""
        damaged = False
        try:
            if (tile := self._reader.read_tile(level, column, row)) is not None:
                return tile
        except TileError:
            damaged = True
            self._findings.add(f"level {level.stored} has tiles that cannot be decoded")
        box = level.tile_box(column, row)
        area = box.scaled(level.downsample_x, level.downsample_y)
        if level.stored == 0:
            if damaged:
                self._unreadable.add(area)
            return None
        levels = self._reader.info.levels
        if not (damaged or _is_known_to_hold(levels[0], area)):
            return None
        finer_levels = tuple(each for each in levels if each.stored < level.stored)
        finer = cheapest_level(finer_levels, level.downsample_x, level.downsample_y)
        picture, painted = filled(box.width, box.height, self._fill), np.zeros((box.height, box.width), bool)
        self.paint(finer, tiles_of(finer, area), area, picture, painted)
        return picture if painted.any() else None


def _is_known_to_hold(base: Level, area: Box) -> bool:
    rows = slice(area.top // base.tile_height_px, (area.bottom - 1) // base.tile_height_px + 1)
    columns = slice(area.left // base.tile_width_px, (area.right - 1) // base.tile_width_px + 1)
    return base.present is not None and bool(base.present[rows, columns].any())


def _pieces(start: int, stop: int, tile_px: int, origin: int) -> list[tuple[int, slice, slice]]:
    """Cut a span at the tiles' edges: each tile's number, the piece in that tile, and the piece from `origin`."""
    pieces = []
    while start < stop:
        index, offset = divmod(start, tile_px)
        length = min(tile_px - offset, stop - start)
        pieces.append((index, slice(offset, offset + length), slice(start - origin, start - origin + length)))
        start += length
    return pieces


@lru_cache(maxsize=16)
def _places(start: int, stop: int, tile_px: int, length_px: int) -> dict[int, tuple[slice, slice, int]]:
    """For each tile of a span that is shrunk to this length: its piece, where that lands, and how long it is there."""
    scale, places = length_px / (stop - start), {}
    for index, piece, within in _pieces(start, stop, tile_px, start):
        first, last = round(within.start * scale), round(within.stop * scale)
        places[index] = (piece, slice(first, last), last - first)
    return places


def _cover(level: Level, area: Box) -> Box:
    """The pixels of a level that touch an area of the canvas."""
    x, y = level.downsample_x, level.downsample_y
    box = Box(int(area.left // x), int(area.top // y), math.ceil(area.right / x), math.ceil(area.bottom / y))
    return box.intersect(Box(0, 0, level.width_px, level.height_px))


def tiles_of(level: Level, area: Box) -> list[tuple[int, int]]:
    return _cover(level, area).squares(level.tile_width_px, level.tile_height_px)
