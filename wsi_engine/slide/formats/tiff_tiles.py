"""A TIFF's stored tiles, in any codec that tifffile knows."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffFrame, TiffPage

from wsi_engine.common.arrays import Pixels
from wsi_engine.slide.base import (
    EXPORT,
    MAX_TILE_SIDE_PX,
    RESAVE,
    SMALLER_TILES,
    TileError,
    check_size,
    check_tile_size,
    not_brightfield,
    unsupported,
)
from wsi_engine.slide.colour import cmyk_converter, to_8_bits, to_rgb
from wsi_engine.slide.files import SharedFile
from wsi_engine.slide.formats.codecs import (
    check_jpeg_2000,
    decode_jpeg,
    decode_tile,
    jpeg_2000_shape,
    jpeg_body,
    jpeg_start,
)
from wsi_engine.slide.formats.direct import DECODE_ERRORS, StoredImage
from wsi_engine.slide.integrity.tiff import is_filled_with_black

_MAX_TILED_PX = 4096 * 4096
_CODECS: dict[int, str] = {
    COMPRESSION.JPEG2000: "jpeg2k",
    COMPRESSION.JPEG_2000_LOSSY: "jpeg2k",
    COMPRESSION.APERIO_JP2000_RGB: "jpeg2k",
    COMPRESSION.APERIO_JP2000_YCBC: "jpeg2k",
    COMPRESSION.PNG: "png",
    COMPRESSION.WEBP: "webp",
    COMPRESSION.JPEGXL: "jpegxl",
    COMPRESSION.JPEGXR: "jpegxr",
    COMPRESSION.JPEGXR_NDPI: "jpegxr",
}
"""Those whose streams state a size of their own."""


def is_tiled(page: TiffPage) -> bool:
    """An image of very large tiles is held in memory, like one of strips."""
    return page.is_tiled and page.tilewidth * page.tilelength <= _MAX_TILED_PX


class TiffImage(StoredImage):
    """One image of a TIFF: a page, or those of red, green and blue. Strips count as tiles of the image's width."""

    def __init__(
        self,
        path: Path,
        file: SharedFile,
        pages: Sequence[TiffPage | TiffFrame],
        bits: int | None = None,
        depth: int = 0,
    ) -> None:
        """`depth` picks a focal plane, where one page holds several."""
        page = self._page = cast(TiffPage, pages[0].keyframe)
        _check(path, page, len(pages))
        tile_px = (page.tilewidth, page.tilelength) if page.is_tiled else (page.imagewidth, page.rowsperstrip)
        planes, depth = len(pages) * page.shaped[0], min(depth, page.imagedepth - 1)
        offsets, counts = (
            np.array(table, np.int64).reshape(planes, page.imagedepth, -1)[:, depth]
            for table in ([each.dataoffsets for each in pages], [each.databytecounts for each in pages])
        )
        super().__init__(file, (page.imagewidth, page.imagelength), tile_px, offsets, counts)
        self.is_planar = planes > 1
        self._codec = _CODECS.get(page.compression)
        self._from_cmyk = cmyk_converter(page.iccprofile) if page.photometric == PHOTOMETRIC.SEPARATED else None
        self.zeros_are_lost = page.compression == COMPRESSION.NONE and not (
            self._from_cmyk or is_filled_with_black(page)
        )
        """Raw pixels decode whatever they are, so zeros are all that shows a loss."""
        if self._codec == "jpeg2k" and page.shaped[-1] > 1:
            with suppress(*DECODE_ERRORS):
                if jpeg_2000_shape(self.first_stream())[2] == 1:
                    raise not_brightfield(path, "its tiles are grey")
        if page.dtype == np.uint16 and bits:
            self.bits = bits
        elif page.dtype == np.uint16:
            self._find_bits()
        is_jpeg, tagged_ycbcr = page.compression == COMPRESSION.JPEG, page.photometric == PHOTOMETRIC.YCBCR
        if is_jpeg and (page.shaped[-1], page.bitspersample) == (3, 8):
            self._use_jpeg(page.jpegtables, tagged_ycbcr=tagged_ycbcr)
        elif tagged_ycbcr or self._codec == "jpeg2k":
            # OpenJPEG converts some YCbCr itself, and Bio-Formats tags its R, G and B planes as YCbCr.
            self._is_ycbcr = self._shows_ycbcr(stated=tagged_ycbcr and not (is_jpeg or self._codec))
        self.is_fast = bool(self._jpeg_start) or page.compression == COMPRESSION.APERIO_JP2000_RGB
        """Whether decoding it ourselves beats OpenSlide."""

    def segments(self, index: int) -> list[bytes]:
        """Refuses zeroed data, which these codecs would decode without a word."""
        segments, page = super().segments(index), self._page
        if self._codec == "jpeg2k":
            for segment in filter(None, segments):
                check_jpeg_2000(segment)
        if page.compression == COMPRESSION.NONE and page.is_tiled and not self._from_cmyk:
            zeroed = [not segment.strip(b"\0") for segment in segments if segment]
            if any(zeroed) and self.zeros_are_lost:
                raise TileError("a tile is all zeros")
            if all(zeroed):
                return []
        return segments

    def _to_rgb(self, samples: NDArray[Any]) -> Pixels:
        page = self._page
        if self._from_cmyk:
            return self._from_cmyk(to_8_bits(samples[..., :4], 16))
        if page.photometric == PHOTOMETRIC.PALETTE:
            return np.asarray(to_8_bits(cast(NDArray[Any], page.colormap).T[None])[0][samples[..., 0]])
        if samples.shape[2] < 3:
            raise ValueError("a tile has no colour")
        has_alpha = any(page.extrasamples[:1])
        premultiplied = EXTRASAMPLE.ASSOCALPHA in page.extrasamples
        pixels = to_rgb(samples[..., : 4 if has_alpha else 3], self.bits, premultiplied=premultiplied)
        if page.compression == COMPRESSION.NONE and page.is_tiled and not self.zeros_are_lost:
            # Its black tiles are glass, so the black that is left at their sides would look like pen.
            is_fill = ~pixels.any(axis=(1, 2), keepdims=True) | ~pixels.any(axis=(0, 2), keepdims=True)
            return np.where(is_fill, np.uint8(255), pixels)
        return pixels

    def _samples(self, segments: list[bytes], index: int) -> NDArray[Any]:
        page = self._page
        planes: list[NDArray[Any]] = []
        for segment in segments:
            if page.compression == COMPRESSION.JPEG and page.bitspersample == 8 and page.shaped[-1] == 1:
                stream = jpeg_start(page.jpegtables, is_ycbcr=False) + jpeg_body(segment)
                planes.append(decode_jpeg(stream, colorspace="GRAY", buffer=np.empty(np.prod(self.tile_px), np.uint8)))
            elif self._codec:
                planes.append(decode_tile(self._codec, segment, self.tile_px))
            elif segment:
                planes.append(cast(NDArray[Any], page.decode(segment, index, jpegtables=page.jpegtables)[0])[0])
        return planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)


def _check(path: Path, page: TiffPage, pages: int) -> None:
    """Refuse an image of this many pages that we cannot read."""
    check_size(path, page.imagewidth, page.imagelength, tiled=page.is_tiled)
    check_tile_size(path, page.tilewidth, page.tilelength)
    if page.is_tiled and not is_tiled(page) and page.imagewidth * page.imagelength > MAX_TILE_SIDE_PX**2:
        raise unsupported(path, "is a large image with tiles of more than 4,096 px square", SMALLER_TILES)
    if page.tiledepth > 1:
        raise unsupported(path, "has tiles that span several focal planes", EXPORT)
    samples = page.samplesperpixel
    in_colour = {
        PHOTOMETRIC.PALETTE: samples == 1,
        PHOTOMETRIC.SEPARATED: samples >= 4,
        PHOTOMETRIC.RGB: samples in (3, 4),
        PHOTOMETRIC.YCBCR: samples in (3, 4),
        PHOTOMETRIC.MINISBLACK: samples in (3, 4),
    }.get(cast(PHOTOMETRIC, page.photometric))
    if in_colour is None and samples >= 3:
        raise unsupported(path, f"has TIFF colour space {int(page.photometric)}", RESAVE)
    if not ((pages, samples) == (3, 1) or (pages == 1 and in_colour)):
        raise not_brightfield(path, f"it has {pages * samples} channel(s), not RGB")
    if page.dtype not in (np.uint8, np.uint16):
        raise unsupported(path, f"has {page.dtype} samples", "Save it as 8- or 16-bit RGB.")
    if page.compression != COMPRESSION.JPEG and page.compression not in TIFF.DECOMPRESSORS:
        raise unsupported(path, f"uses TIFF compression {int(page.compression)}", EXPORT)
    if page.photometric == PHOTOMETRIC.YCBCR and page.is_subsampled and page.compression not in TIFF.IMAGE_COMPRESSIONS:
        raise unsupported(path, "has subsampled YCbCr that is not JPEG", RESAVE)
