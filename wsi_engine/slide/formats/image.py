"""Untiled pictures, held whole in memory."""

import struct
from pathlib import Path

import numpy as np
import simplejpeg

from wsi_engine.common.arrays import Pixels
from wsi_engine.errors import NotASlideError, SlideError, explain
from wsi_engine.geometry.grid import Box
from wsi_engine.slide.base import COPY_AGAIN, NOT_BRIGHTFIELD, Level, SlideInfo, check_size, to_rgb

PNG_MAGIC = b"\x89PNG"
JPEG_MAGIC = b"\xff\xd8\xff"
_TILE_PX = 1024


class ImageReader:
    def __init__(self, info: SlideInfo, pixels: Pixels) -> None:
        self.info = info
        self._pixels = pixels

    def read_tile(self, level: Level, column: int, row: int) -> Pixels | None:
        return self._pixels[level.tile_box(column, row).within(self.info.bounds)]

    def close(self) -> None:
        self._pixels = np.empty((0, 0, 3), np.uint8)


def untiled_levels(width_px: int, height_px: int) -> tuple[Level, ...]:
    return (Level(width_px, height_px, 1, 1, _TILE_PX, _TILE_PX, stored=0),)


def open_image(path: Path, *, is_png: bool) -> ImageReader:
    """Read a PNG or JPEG. Its dots per inch are for printers, so it states no scale."""
    content = path.read_bytes()
    try:
        if is_png:
            width_px, height_px, colour_type = struct.unpack_from(">IIxB", content, 16)
            is_grey = not colour_type & 2
        else:
            height_px, width_px, colour_space, _ = simplejpeg.decode_jpeg_header(content)
            is_grey = colour_space == "Gray"
        size_px = (width_px, height_px)
        check_size(path, *size_px, tiled=False)
        if is_grey:
            raise NotASlideError(f"{path}: is a grey image, not brightfield colour. {NOT_BRIGHTFIELD}")
        if is_png:
            import imagecodecs

            pixels = to_rgb(imagecodecs.png_decode(content))
        else:
            pixels = simplejpeg.decode_jpeg(content, strict=True)  # Pillow decodes damaged data without a word
    except (struct.error, ValueError, RuntimeError) as error:
        raise SlideError(f"{path}: is damaged or cut short ({explain(error)}). {COPY_AGAIN}") from error
    kind = "png" if is_png else "jpeg"
    return ImageReader(
        SlideInfo(path, kind, "image", untiled_levels(*size_px), Box(0, 0, *size_px), plain=True), pixels
    )
