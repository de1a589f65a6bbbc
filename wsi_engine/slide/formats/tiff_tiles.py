"""A TIFF's stored tiles, in any codec that tifffile knows."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFrame, TiffPage

from wsi_engine.common.arrays import Pixels
from wsi_engine.slide.base import Level, TileError, to_rgb, used_bits
from wsi_engine.slide.formats.direct import SharedFile, StoredImage, jpeg_start

_JPEG_2000 = (
    COMPRESSION.JPEG2000,
    COMPRESSION.JPEG_2000_LOSSY,
    COMPRESSION.APERIO_JP2000_RGB,
    COMPRESSION.APERIO_JP2000_YCBC,
)
_END_OF_STREAM = b"\xff\xd9"
_ZERO_RUN = bytes(1024)


def is_colour_jpeg(page: TiffPage) -> bool:
    return (
        page.compression == COMPRESSION.JPEG
        and page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        and (page.samplesperpixel, page.bitspersample, page.planarconfig) == (3, 8, PLANARCONFIG.CONTIG)
    )


def is_luma_jpeg_2000(page: TiffPage) -> bool:
    """Its decoder converts such tiles to RGB or not, by how they are sampled, and does not say which it did."""
    is_luma = page.photometric == PHOTOMETRIC.YCBCR or page.compression == COMPRESSION.APERIO_JP2000_YCBC
    return is_luma and page.compression in _JPEG_2000


class TiffImage(StoredImage):
    """One image of a TIFF: a page, or three that hold a colour each. Strips count as tiles of the image's width."""

    def __init__(self, file: SharedFile, pages: Sequence[TiffPage | TiffFrame], bits: int | None = None) -> None:
        page = self._page = cast(TiffPage, pages[0].keyframe)
        tile_px = (page.tilewidth, page.tilelength) if page.is_tiled else (page.imagewidth, page.rowsperstrip)
        planes = len(pages) * (page.samplesperpixel if page.planarconfig == PLANARCONFIG.SEPARATE else 1)
        offsets = np.array([each.dataoffsets for each in pages], np.int64).reshape(planes, -1)
        counts = np.array([each.databytecounts for each in pages], np.int64).reshape(planes, -1)
        start = jpeg_start(page.jpegtables, is_rgb=page.photometric == PHOTOMETRIC.RGB) * is_colour_jpeg(page)
        super().__init__(file, (page.imagewidth, page.imagelength), tile_px, (offsets, counts), start)
        self.is_fast = self.is_fast or page.compression == COMPRESSION.APERIO_JP2000_RGB
        self.bits = bits or self._find_bits()
        """How many bits of a sample are used."""

    def _find_bits(self) -> int:
        if self._page.dtype != np.uint16:
            return 8
        brightest, stored = 0, np.flatnonzero(self.byte_counts[0])
        for index in stored[:: len(stored) // 16 + 1].tolist():
            with suppress(TileError, ValueError, RuntimeError):
                brightest = max(brightest, int(self._samples(self.segments(index), index)[..., :3].max()))
        return used_bits(brightest)

    def segments(self, index: int) -> list[bytes]:
        """Refuses zeroed data, which these codecs would decode without a word."""
        segments, page = super().segments(index), self._page
        for segment in filter(None, segments):
            if page.compression in _JPEG_2000 and (_END_OF_STREAM not in segment[-16:] or _ZERO_RUN in segment):
                raise TileError("a JPEG 2000 tile is cut short or partly zeroed")
            if page.compression == COMPRESSION.NONE and page.is_tiled and not segment.strip(b"\0"):
                raise TileError("a tile is all zeros")
        return segments

    def _decode(self, segments: list[bytes], index: int, level: Level) -> Pixels:
        if self._jpeg_start:
            return super()._decode(segments, index, level)
        page, samples = self._page, self._samples(segments, index)
        if page.photometric == PHOTOMETRIC.PALETTE:
            return np.asarray(to_rgb(cast(NDArray[Any], page.colormap).T[None])[0][samples[..., 0]])
        has_alpha = any(page.extrasamples[:1])
        pixels = to_rgb(
            samples[..., : 3 + has_alpha], self.bits, premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples
        )
        if page.photometric == PHOTOMETRIC.YCBCR:
            return cast(Pixels, cv2.cvtColor(pixels[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB))
        return pixels

    def _samples(self, segments: list[bytes], index: int) -> NDArray[Any]:
        page = self._page
        planes: list[NDArray[Any]] = []
        for segment in segments:
            if page.compression == COMPRESSION.JPEG and page.bitspersample == 8 and page.shaped[-1] == 1:
                stream = jpeg_start(page.jpegtables) + segment[2:]
                planes.append(simplejpeg.decode_jpeg(stream, colorspace="GRAY", strict=True))
            else:
                planes.append(cast(NDArray[Any], page.decode(segment, index, jpegtables=page.jpegtables)[0])[0])
        return planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)
