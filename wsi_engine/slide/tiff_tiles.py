"""A TIFF's stored tiles, in any codec that tifffile knows."""

from collections.abc import Sequence
from typing import Any, cast

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFrame, TiffPage

from wsi_engine.arrays import Pixels
from wsi_engine.slide.base import Level, to_rgb
from wsi_engine.slide.direct import SharedFile, StoredImage, jpeg_start


def is_colour_jpeg(page: TiffPage) -> bool:
    return (
        page.compression == COMPRESSION.JPEG
        and page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        and (page.samplesperpixel, page.bitspersample, page.planarconfig) == (3, 8, PLANARCONFIG.CONTIG)
    )


class TiffImage(StoredImage):
    """One image of a TIFF: a page, or three that hold a colour each. Strips count as tiles of the image's width."""

    def __init__(self, file: SharedFile, pages: Sequence[TiffPage | TiffFrame]) -> None:
        page = self._page = cast(TiffPage, pages[0].keyframe)
        tile_px = (page.tilewidth, page.tilelength) if page.is_tiled else (page.imagewidth, page.rowsperstrip)
        planes = len(pages) * (page.samplesperpixel if page.planarconfig == PLANARCONFIG.SEPARATE else 1)
        offsets = np.array([each.dataoffsets for each in pages], np.int64).reshape(planes, -1)
        counts = np.array([each.databytecounts for each in pages], np.int64).reshape(planes, -1)
        start = jpeg_start(page.jpegtables, is_rgb=page.photometric == PHOTOMETRIC.RGB) * is_colour_jpeg(page)
        super().__init__(file, (page.imagewidth, page.imagelength), tile_px, (offsets, counts), start)

    def _decode(self, segments: list[bytes], index: int, level: Level) -> Pixels | None:
        if self._jpeg_start:
            return super()._decode(segments, index, level)
        if self._page.compression == COMPRESSION.NONE and not any(segment.strip(b"\0") for segment in segments):
            return None  # never written
        page = self._page
        planes: list[NDArray[Any]] = []
        for segment in segments:
            if page.compression == COMPRESSION.JPEG and page.bitspersample == 8 and page.shaped[-1] == 1:
                stream = jpeg_start(page.jpegtables) + segment[2:]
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
