"""Untiled pictures, held whole in memory."""

import io
import re
import struct
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import BmpImagePlugin, ImageFile, Jpeg2KImagePlugin, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from wsi_engine.common.arrays import Pixels
from wsi_engine.errors import NotASlideError
from wsi_engine.geometry.grid import Box
from wsi_engine.slide.base import NOT_BRIGHTFIELD, Level, SlideInfo, TileError, check_size, unsupported
from wsi_engine.slide.colour import cmyk_converter, from_ycbcr, holds_ycbcr, to_rgb
from wsi_engine.slide.formats.codecs import JPEG_2000_START, check_jpeg_2000, decode_jpeg, is_ordinary_jpeg

_TILE_PX = 1024
_MIN_DPI = 2500
"""Up to this, a density is a printer's or a document scanner's."""
_SIGNATURES = {
    "png": rb"\x89PNG",
    "jpeg": rb"\xff\xd8\xff",
    "jpeg2000": rb"\0\0\0\x0cjP  |" + re.escape(JPEG_2000_START),
    "bmp": rb"BM.{10}\0\0.\0",
    "webp": rb"RIFF.{4}WEBP",
}
# Pillow's own `open` has a lower limit of size than ours.
_PARSERS: dict[str, type[ImageFile.ImageFile]] = {
    "png": PngImagePlugin.PngImageFile,
    "jpeg": JpegImagePlugin.JpegImageFile,
    "jpeg2000": Jpeg2KImagePlugin.Jpeg2KImageFile,
    "bmp": BmpImagePlugin.BmpImageFile,
    "webp": WebPImagePlugin.WebPImageFile,
}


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


def check_raw_rows(pixels: Pixels, *, is_planar: bool = False) -> tuple[str, ...]:
    """Raise TileError if rows of an uncompressed picture were zeroed; return a doubt if they may have been."""
    # Where each colour is stored apart, a run of zeros takes only one of them.
    rows = np.flatnonzero(pixels.max(axis=1).all(axis=1) if is_planar else pixels.max(axis=(1, 2)))
    if (np.diff(rows) > 1).any():
        raise TileError("rows in the middle of it are all zeros")
    if len(rows) < len(pixels):
        return ("Its first or last rows are all zeros: a black margin, or data that was lost.",)
    return ()


def image_format(start: bytes) -> str | None:
    """The format of a picture, from the first 16 bytes of its file."""
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, start, re.DOTALL)), None)


def count_scenes(path: Path) -> int:
    return 1


def open_scene(path: Path, scene: int) -> ImageReader:
    with path.open("rb") as file:
        content = file.read()
    kind, header = image_format(content[:16]) or "", None
    if kind == "jpeg" and not is_ordinary_jpeg(content):
        raise unsupported(path, "is a 12-bit or lossless JPEG", "Save it as a PNG or TIFF.")
    with warnings.catch_warnings(action="ignore"):
        if kind == "png":
            width_px, height_px, colour_type = struct.unpack_from(">IIxB", content, 16)
            is_grey = not colour_type & 2
            with suppress(ValueError):  # Pillow refuses long text chunks
                header = _PARSERS[kind](io.BytesIO(content))
        else:
            header = _PARSERS[kind](io.BytesIO(content))
            (width_px, height_px), is_grey = header.size, header.mode in ("1", "L", "LA", "I;16")
    check_size(path, width_px, height_px, tiled=False)
    if is_grey:
        raise NotASlideError(f"{path}: is a grey image, not brightfield colour. {NOT_BRIGHTFIELD}")
    if getattr(header, "is_animated", False):
        raise unsupported(path, "is an animation", "Save each of its pictures as a file.")
    x, y = header.info.get("dpi", (0, 0)) if header else (0, 0)
    mpp = (25_400 / float(x), 25_400 / float(y)) if min(x, y) > _MIN_DPI else None
    levels, bounds = untiled_levels(width_px, height_px), Box(0, 0, width_px, height_px)
    pixels = to_rgb(_decode(kind, content, header))
    if kind == "jpeg2000" and holds_ycbcr(pixels):  # a bare stream does not say what its components are
        pixels = from_ycbcr(pixels)
    doubts = check_raw_rows(pixels) if kind == "bmp" else ()
    return ImageReader(SlideInfo(path, kind, "image", levels, bounds, mpp, plain=True, doubts=doubts), pixels)


def _decode(kind: str, content: bytes, header: ImageFile.ImageFile | None) -> NDArray[Any]:
    if header and kind == "jpeg":
        pixels = decode_jpeg(content)  # Pillow decodes damaged data without a word
        if header.mode == "CMYK" and (profile := header.info.get("icc_profile")):
            return cmyk_converter(profile)(np.asarray(header))
        return pixels
    if header and kind == "bmp":
        return np.asarray(header.convert("RGB"))
    import imagecodecs

    if header and kind == "png":
        header.verify()  # imagecodecs never frees the pixels of a PNG that it fails on
    if kind == "jpeg2000":
        check_jpeg_2000(content[: content.rfind(b"\xff\xd9") + 2])  # a JP2 file may have other boxes after its stream
        return np.asarray(imagecodecs.jpeg2k_decode(content))
    return np.asarray(imagecodecs.png_decode(content) if kind == "png" else imagecodecs.webp_decode(content))
