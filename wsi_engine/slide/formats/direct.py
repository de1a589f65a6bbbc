"""Decoding a file's stored tiles directly, which is several times faster than OpenSlide and runs on threads."""

import math
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import BinaryIO, cast

import numpy as np
import simplejpeg

from wsi_engine.common.arrays import Indices, Pixels
from wsi_engine.errors import explain
from wsi_engine.geometry.grid import Box, square
from wsi_engine.slide.base import Level, SlideInfo, TileError, downsamples

_START = b"\xff\xd8"
# Some scanners store RGB in JPEG streams that do not say so. This Adobe segment does: "no colour transform".
_RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_SHRINKS = (2, 4, 8)


def jpeg_start(tables: bytes | None = None, *, is_rgb: bool = False) -> bytes:
    """What replaces a stored tile's first two bytes, to make it a whole JPEG stream."""
    return _START + _RGB_MARKER * is_rgb + (tables or b"")[2:-2]


class SharedFile:
    """An open file that many threads read from."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        self._lock = threading.Lock()

    def read(self, offset: int, count: int) -> bytes:
        if not count:
            return b""
        if not (offset > 0 and 0 < count <= self._size - offset):
            raise TileError("a tile lies past the end of the file")
        if sys.platform != "win32":  # one call, and threads do not queue behind a slow share
            return os.pread(self._file.fileno(), count, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.read(count)


class StoredImage:
    """One level of a slide, as colour JPEG tiles. A subclass may decode others."""

    def __init__(
        self,
        file: SharedFile,
        size_px: tuple[int, int],
        tile_px: tuple[int, int],
        segments: tuple[Indices, Indices],
        start: bytes,
    ) -> None:
        """`segments` are the tiles' offsets and lengths, each as (planes, tiles). `start` is empty unless JPEG."""
        self.size_px, self.tile_px = size_px, tile_px
        self.columns, rows = (math.ceil(size / tile) for size, tile in zip(size_px, tile_px, strict=True))
        # This fails where a damaged header and the index disagree.
        self._offsets, self.byte_counts = (each.reshape(len(each), self.columns * rows) for each in segments)
        self._file = file
        self._jpeg_start = start
        self.is_fast = bool(start)
        """Whether decoding it ourselves beats OpenSlide."""

    def levels(self, base_px: tuple[int, int], stored: int) -> list[Level]:
        """This image as a level, followed by the smaller sizes at which it decodes."""
        present = self.byte_counts[0].reshape(-1, self.columns) > 0
        full = Level(*self.size_px, *downsamples(base_px, self.size_px), *self.tile_px, stored, present=present)
        return [full] + [
            replace(
                full,
                width_px=math.ceil(full.width_px / shrink),
                height_px=math.ceil(full.height_px / shrink),
                downsample_x=full.downsample_x * shrink,
                downsample_y=full.downsample_y * shrink,
                tile_width_px=full.tile_width_px // shrink,
                tile_height_px=full.tile_height_px // shrink,
                shrink=shrink,
            )
            for shrink in _SHRINKS
            if self._jpeg_start and not (full.tile_width_px % shrink or full.tile_height_px % shrink)
        ]

    def busiest_boxes(self) -> list[Box]:
        """The three tiles that compressed worst, which show tissue if any do."""
        counts, whole = self.byte_counts[0], Box(0, 0, *self.size_px)
        places = (divmod(int(index), self.columns) for index in np.argsort(counts)[:-4:-1] if counts[index])
        return [square(column, row, *self.tile_px).intersect(whole) for row, column in places]

    def segments(self, index: int) -> list[bytes]:
        """A tile's stored bytes in each plane. May raise TileError."""
        offsets, counts = self._offsets, self.byte_counts
        return [self._file.read(offsets.item(plane, index), counts.item(plane, index)) for plane in range(len(offsets))]

    def read_tile(self, level: Level, column: int, row: int) -> Pixels | None:
        index = row * self.columns + column
        if not any(segments := self.segments(index)):
            return None
        try:
            pixels = self._decode(segments, index, level)
        except (ValueError, RuntimeError, IndexError) as error:
            raise TileError(explain(error)) from error
        left, top, right, bottom = level.tile_box(column, row)
        height, width = pixels.shape[:2]
        if not (bottom - top <= height <= level.tile_height_px and right - left <= width <= level.tile_width_px):
            raise TileError("a tile has the wrong size")
        return pixels[: bottom - top, : right - left]

    def _decode(self, segments: list[bytes], index: int, level: Level) -> Pixels:
        if not segments[0].startswith(_START):
            raise ValueError("a tile is no JPEG stream")
        width, height = level.tile_width_px, level.tile_height_px
        pixels = simplejpeg.decode_jpeg(
            self._jpeg_start + segments[0][2:],
            min_width=width if level.shrink > 1 else 0,
            min_height=height if level.shrink > 1 else 0,
            buffer=np.empty(width * height * 3, np.uint8),  # so that a damaged header cannot claim gigabytes
            strict=True,  # as OpenSlide is: libjpeg only warns of corrupt data, and fills the rest with grey
        )
        return cast(Pixels, pixels)


def pyramid(images: Sequence[StoredImage]) -> tuple[Level, ...]:
    return tuple(level for stored, image in enumerate(images) for level in image.levels(images[0].size_px, stored))


class DirectReader:
    def __init__(self, info: SlideInfo, images: Sequence[StoredImage], files: ExitStack) -> None:
        self.info = info
        self._images = images
        self.files = files

    def read_tile(self, level: Level, column: int, row: int) -> Pixels | None:
        return self._images[level.stored].read_tile(level, column, row)

    def close(self) -> None:
        self.files.close()
