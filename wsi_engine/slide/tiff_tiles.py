"""Decoding a TIFF's stored tiles directly, which is several times faster than OpenSlide and runs on threads."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFrame, TiffPage

from wsi_engine.arrays import Pixels
from wsi_engine.errors import explain
from wsi_engine.slide.base import Level, TileError, downsamples, to_rgb

_START = b"\xff\xd8"
# Aperio stores RGB in JPEG streams that do not say so. This Adobe segment does: "no colour transform".
_RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_SHRINKS = (2, 4, 8)


def is_colour_jpeg(page: TiffPage) -> bool:
    return (
        page.compression == COMPRESSION.JPEG
        and page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        and (page.samplesperpixel, page.bitspersample, page.planarconfig) == (3, 8, PLANARCONFIG.CONTIG)
    )


class TiffImage:
    """One image of a TIFF: a page, or three that hold a colour each. Strips count as tiles of the image's width."""

    def __init__(self, pages: Sequence[TiffPage | TiffFrame]) -> None:
        page = self.page = cast(TiffPage, pages[0].keyframe)
        self.size_px = (page.imagewidth, page.imagelength)
        self.tile_px = (page.tilewidth, page.tilelength) if page.is_tiled else (page.imagewidth, page.rowsperstrip)
        self.columns, self.rows = (
            math.ceil(size / tile) for size, tile in zip(self.size_px, self.tile_px, strict=True)
        )
        # As (planes, tiles); this fails where a damaged header and the index disagree.
        planes = len(pages) * (page.samplesperpixel if page.planarconfig == PLANARCONFIG.SEPARATE else 1)
        shape = (planes, self.columns * self.rows)
        self._offsets = np.array([each.dataoffsets for each in pages], np.int64).reshape(shape)
        self.byte_counts = np.array([each.databytecounts for each in pages], np.int64).reshape(shape)
        self._file = page.parent.filehandle
        self._file.set_lock(True)
        self._jpeg_header: bytes | None = None
        if is_colour_jpeg(page):
            marker = _RGB_MARKER if page.photometric == PHOTOMETRIC.RGB else b""
            self._jpeg_header = _START + marker + (page.jpegtables or b"")[2:-2]

    def levels(self, base_px: tuple[int, int], stored: int) -> list[Level]:
        """This image as a level, followed by the smaller sizes at which it decodes."""
        full = Level(*self.size_px, *downsamples(base_px, self.size_px), *self.tile_px, stored, indexed=True)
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
            if self._jpeg_header and not (full.tile_width_px % shrink or full.tile_height_px % shrink)
        ]

    def read_tile(self, level: Level, column: int, row: int) -> Pixels | None:
        index = row * self.columns + column
        segments = [self._segment(plane, index) for plane in range(len(self._offsets))]
        if not any(segments):
            return None
        box = level.tile_box(column, row)
        try:
            pixels = self._decode_jpeg(segments[0], level) if self._jpeg_header else self._decode(segments, index)
        except (ValueError, RuntimeError, IndexError) as error:
            raise TileError(explain(error)) from error
        if not (
            box.height <= pixels.shape[0] <= level.tile_height_px
            and box.width <= pixels.shape[1] <= level.tile_width_px
        ):
            raise TileError("a tile has the wrong size")
        if self.page.compression == COMPRESSION.NONE and not pixels.any():
            return None  # never written
        return pixels[: box.height, : box.width]

    def _segment(self, plane: int, index: int) -> bytes:
        offset, count = self._offsets.item(plane, index), self.byte_counts.item(plane, index)
        if not count:
            return b""
        if not (offset > 0 and 0 < count <= self._file.size - offset):
            raise TileError("a tile lies past the end of the file")
        with self._file.lock:
            self._file.seek(offset)
            return self._file.read(count)

    def _decode_jpeg(self, segment: bytes, level: Level) -> Pixels:
        # Strict, as OpenSlide is: libjpeg only warns of corrupt data, and fills the rest of the tile with grey.
        assert self._jpeg_header is not None
        if not segment.startswith(_START):
            raise ValueError("a tile is no JPEG stream")
        stream = self._jpeg_header + segment[2:]
        # A buffer of the expected size, so that a damaged header cannot claim gigabytes.
        buffer = np.empty(level.tile_width_px * level.tile_height_px * 3, np.uint8)
        if level.shrink == 1:
            return cast(Pixels, simplejpeg.decode_jpeg(stream, buffer=buffer, strict=True))
        size = {"min_width": level.tile_width_px, "min_height": level.tile_height_px}
        return cast(Pixels, simplejpeg.decode_jpeg(stream, buffer=buffer, strict=True, **size))

    def _decode(self, segments: list[bytes], index: int) -> Pixels:
        page = self.page
        planes: list[NDArray[Any]] = []
        for segment in segments:
            if page.compression == COMPRESSION.JPEG and page.bitspersample == 8 and page.shaped[-1] == 1:
                stream = _START + (page.jpegtables or b"")[2:-2] + segment[2:]
                planes.append(simplejpeg.decode_jpeg(stream, colorspace="GRAY", strict=True))
            else:
                planes.append(cast(NDArray[Any], page.decode(segment, index, jpegtables=page.jpegtables)[0])[0])
        samples = planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)
        if page.photometric == PHOTOMETRIC.PALETTE:
            return to_rgb(cast(NDArray[Any], page.colormap).T[samples[..., 0]])
        has_alpha = any(page.extrasamples[:1])
        pixels = to_rgb(samples[..., : 3 + has_alpha], premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples)
        if page.photometric == PHOTOMETRIC.YCBCR or page.compression == COMPRESSION.APERIO_JP2000_YCBC:
            return cast(Pixels, cv2.cvtColor(pixels[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB))
        return pixels
