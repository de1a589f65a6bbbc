"""Untiled pictures, held whole in memory."""

from pathlib import Path

import numpy as np
import simplejpeg

from wsi_engine.arrays import Pixels
from wsi_engine.errors import NotASlideError, SlideError, explain
from wsi_engine.grid import Box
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
    from PIL import JpegImagePlugin, PngImagePlugin

    try:
        # Pillow reads the header, but not the pixels: it decodes damaged JPEG data without a word.
        with (PngImagePlugin.PngImageFile if is_png else JpegImagePlugin.JpegImageFile)(path) as image:
            size_px, mode = image.size, image.mode
        check_size(path, *size_px, tiled=False)
        if mode not in ("RGB", "RGBA", "P", "CMYK"):
            raise NotASlideError(f"{path}: is a grey image, not brightfield colour. {NOT_BRIGHTFIELD}")
        if is_png:
            import imagecodecs

            pixels = to_rgb(imagecodecs.png_decode(path.read_bytes()))
        else:
            pixels = simplejpeg.decode_jpeg(path.read_bytes(), strict=True)
    except (OSError, SyntaxError, ValueError, RuntimeError) as error:
        raise SlideError(f"{path}: is damaged or cut short ({explain(error)}). {COPY_AGAIN}") from error
    kind = "png" if is_png else "jpeg"
    return ImageReader(
        SlideInfo(path, kind, "image", untiled_levels(*size_px), Box(0, 0, *size_px), plain=True), pixels
    )
