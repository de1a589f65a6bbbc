"""Decoding a file's stored tiles directly, which is several times faster than OpenSlide and runs on threads."""

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsi_engine.common.arrays import Indices, Pixels
from wsi_engine.errors import explain
from wsi_engine.geometry.grid import Box
from wsi_engine.slide.base import Level, SlideInfo, TileError, downsamples
from wsi_engine.slide.colour import from_ycbcr, holds_ycbcr, to_rgb, used_bits
from wsi_engine.slide.files import SharedFile
from wsi_engine.slide.formats.codecs import decode_jpeg, jpeg_body, jpeg_says_ycbcr, jpeg_start
from wsi_engine.slide.integrity.levels import false_levels, without_levels

DECODE_ERRORS = (ValueError, RuntimeError, IndexError, struct.error)


class TiledImage(ABC):
    """One stored level of one focal plane."""

    shrinks: tuple[int, ...] = ()
    """The fractions of their size at which its tiles decode cheaply."""
    downsample: tuple[float, float] | None = None
    """Where the file states it. The size of a level that is padded to whole tiles does not give it."""

    is_remote = False

    def __init__(self, size_px: tuple[int, int], tile_px: tuple[int, int], byte_counts: Indices) -> None:
        self.size_px, self.tile_px = size_px, tile_px
        self.columns, rows = tile_counts(size_px, tile_px)
        # The reshape fails where a damaged header and the index disagree.
        self.byte_counts = byte_counts.reshape(rows, self.columns)
        self.full = Level(*size_px, 1, 1, *tile_px, stored=0, byte_counts=self.byte_counts)
        """This image as if it were level 0."""

    @abstractmethod
    def read_tile(self, level: Level, column: int, row: int) -> Pixels | None:
        """As `Reader.read_tile`, for one of this image's `levels`."""

    def prefetch(self, tiles: Sequence[tuple[int, int]]) -> None:  # noqa: B027 (an image need not)
        """As `Level.prefetch`."""

    def levels(self, base_px: tuple[int, int], stored: int) -> list[Level]:
        """This image as a level, followed by the smaller sizes at which it decodes."""
        x, y = self.downsample or downsamples(base_px, self.size_px)
        return [
            replace(
                self.full,
                width_px=math.ceil(self.size_px[0] / shrink),
                height_px=math.ceil(self.size_px[1] / shrink),
                downsample_x=x * shrink,
                downsample_y=y * shrink,
                tile_width_px=self.tile_px[0] // shrink,
                tile_height_px=self.tile_px[1] // shrink,
                stored=stored,
                shrink=shrink,
                prefetch=self.prefetch if self.is_remote else None,
            )
            for shrink in (1, *self.shrinks)
            if not (self.tile_px[0] % shrink or self.tile_px[1] % shrink)
        ]

    def tiles_by_size(self) -> Indices:
        """The numbers of the stored tiles, those that compressed worst first. They show tissue if any do."""
        return np.argsort(self.byte_counts, axis=None)[::-1][: np.count_nonzero(self.byte_counts)]

    def busiest_boxes(self) -> list[Box]:
        """Three tiles, in this image's own pixels."""
        return [
            self.full.tile_box(index % self.columns, index // self.columns)
            for index in self.tiles_by_size()[:3].tolist()
        ]

    def try_tile(self, index: int) -> Pixels | None:
        """A tile by its number; None if it is absent or damaged."""
        try:
            return self.read_tile(self.full, index % self.columns, index // self.columns)
        except TileError:
            return None


class StoredImage(TiledImage):
    """An image whose tiles are runs of bytes in a file. A subclass decodes whatever is not colour JPEG."""

    bits = 8
    """How many bits of a sample are used."""
    _is_ycbcr = False
    _jpeg_start = b""
    """Empty unless the tiles are 8-bit colour JPEGs."""

    def __init__(
        self, file: SharedFile, size_px: tuple[int, int], tile_px: tuple[int, int], offsets: Indices, counts: Indices
    ) -> None:
        """The tiles' offsets and byte counts are each (planes, tiles)."""
        super().__init__(size_px, tile_px, counts.max(axis=0))
        self._file, self._offsets, self._counts = file, offsets.reshape(counts.shape), counts
        self.is_remote = file.is_remote

    def prefetch(self, tiles: Sequence[tuple[int, int]]) -> None:
        indices = [row * self.columns + column for column, row in tiles]
        offsets, counts = (table[:, indices].T.ravel().tolist() for table in (self._offsets, self._counts))
        self._file.prefetch(zip(offsets, counts, strict=True))

    def segments(self, index: int) -> list[bytes]:
        """A tile's stored bytes in each plane. May raise TileError."""
        offsets, counts = self._offsets, self._counts
        return [self._file.read(offsets.item(plane, index), counts.item(plane, index)) for plane in range(len(offsets))]

    @abstractmethod
    def _samples(self, segments: list[bytes], index: int) -> NDArray[Any]:
        """A tile's components as stored, as (y, x, component)."""

    def _to_rgb(self, samples: NDArray[Any]) -> Pixels:
        return to_rgb(samples, self.bits)

    def read_tile(self, level: Level, column: int, row: int) -> Pixels | None:
        index = row * self.columns + column
        if not any(segments := self.segments(index)):
            return None
        try:
            if self._jpeg_start:
                pixels = self._decode_jpeg(segments[0], level)
            else:
                pixels = self._to_rgb(self._samples(segments, index))
                pixels = from_ycbcr(pixels) if self._is_ycbcr else pixels
        except DECODE_ERRORS as error:
            raise TileError(explain(error)) from error
        left, top, right, bottom = level.tile_box(column, row)
        height, width = pixels.shape[:2]
        if not (bottom - top <= height <= level.tile_height_px and right - left <= width <= level.tile_width_px):
            raise TileError("a tile has the wrong size")
        return pixels[: bottom - top, : right - left]

    def _decode_jpeg(self, segment: bytes, level: Level) -> Pixels:
        width, height = level.tile_width_px, level.tile_height_px
        return decode_jpeg(
            self._jpeg_start + jpeg_body(segment),
            min_width=width if level.shrink > 1 else 0,
            min_height=height if level.shrink > 1 else 0,
            buffer=np.empty(width * height * 3, np.uint8),  # so that a damaged header cannot claim gigabytes
        )

    def first_stream(self) -> bytes:
        """The bytes of one tile, to read its header. Empty if they cannot be had."""
        with suppress(TileError, IndexError):
            return self.segments(int(self.byte_counts.argmax()))[0]
        return b""

    def _find_bits(self) -> None:
        pictures, stored = [], np.flatnonzero(self.byte_counts)
        for index in stored[:: len(stored) // 16 + 1].tolist():
            with suppress(TileError, *DECODE_ERRORS):
                pictures.append(self._samples(self.segments(index), index))
        self.bits = used_bits(pictures)

    def _use_jpeg(self, tables: bytes | None, *, tagged_ycbcr: bool) -> None:
        """Decode the tiles as colour JPEGs. Their own header outweighs the file's tag."""
        says = jpeg_says_ycbcr(self.first_stream())
        self._jpeg_start, self.shrinks = jpeg_start(tables, is_ycbcr=False), (2, 4, 8)
        self._jpeg_start = jpeg_start(tables, is_ycbcr=self._shows_ycbcr(stated=tagged_ycbcr if says is None else says))

    def _shows_ycbcr(self, *, stated: bool) -> bool:
        """Whether the tiles, as they decode now, are YCbCr: as stated, unless their pixels show only the opposite."""
        tiles, answer = self.tiles_by_size(), stated
        for rank in sorted({len(tiles) * 3 // 4, len(tiles) // 3, 0}, reverse=True)[: len(tiles)]:
            pixels = self.try_tile(int(tiles[rank]))
            shown = None if pixels is None else holds_ycbcr(pixels)
            if shown == stated:
                return stated
            answer = answer if shown is None else shown
        return answer


def tile_counts(size_px: tuple[int, int], tile_px: tuple[int, int]) -> tuple[int, int]:
    """The columns and the rows."""
    return math.ceil(size_px[0] / tile_px[0]), math.ceil(size_px[1] / tile_px[1])


def stated_downsample(
    base: TiledImage, image: TiledImage, base_scale: Sequence[float] | None, scale: Sequence[float] | None
) -> tuple[float, float] | None:
    """A level's downsample from the size of its pixels and the base's; None if padding cannot explain its size then."""
    if not (base_scale and scale):
        return None
    ratios = []
    for axis in (0, 1):
        ratio = scale[axis] / base_scale[axis]
        if math.isclose(ratio, round(ratio), rel_tol=0.004):  # scales are written with few digits
            ratio = round(ratio)
        excess = image.size_px[axis] * ratio - base.size_px[axis]
        if ratio < 1 or not -base.tile_px[axis] - ratio <= excess <= image.tile_px[axis] * ratio:
            return None
        ratios.append(ratio)
    return ratios[0], ratios[1]


def pyramid(images: Sequence[TiledImage]) -> tuple[Level, ...]:
    return tuple(level for stored, image in enumerate(images) for level in image.levels(images[0].size_px, stored))


class DirectReader:
    def __init__(self, info: SlideInfo, images: Sequence[TiledImage], files: ExitStack) -> None:
        self.info = info
        self._images = images
        self.files = files

    def read_tile(self, level: Level, column: int, row: int) -> Pixels | None:
        return self._images[level.stored].read_tile(level, column, row)

    def close(self) -> None:
        self.files.close()

    def without_false_levels(self) -> "DirectReader":
        """A reader of the levels that show what level 0 does. It takes over the open files."""
        false = false_levels(self, self._images[0].busiest_boxes())
        return DirectReader(without_levels(self.info, false), self._images, self.files.pop_all())
