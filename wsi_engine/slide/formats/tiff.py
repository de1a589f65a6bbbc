"""TIFFs that no scanner's driver in OpenSlide claims: generic, OME, untiled, or with a codec that it lacks."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import openslide
from tifffile import COMPRESSION, TiffFile

from wsi_engine.common.arrays import Pixels
from wsi_engine.geometry.grid import Box, square
from wsi_engine.slide.base import Level, Reader, SlideInfo, TileError, check_size
from wsi_engine.slide.formats.direct import DirectReader, SharedFile, pyramid
from wsi_engine.slide.formats.image import ImageReader, untiled_levels
from wsi_engine.slide.formats.tiff_scale import stated_scale
from wsi_engine.slide.formats.tiff_scan import find_pyramid, several_scans
from wsi_engine.slide.formats.tiff_tiles import TiffImage
from wsi_engine.slide.integrity.levels import false_levels, without_levels
from wsi_engine.slide.integrity.tiff import find_damage


def open_tiff(path: Path) -> Reader:
    with TiffFile(path, _multifile=False) as tiff, ExitStack() as files:
        file = SharedFile(files.enter_context(path.open("rb")))
        damage = find_damage(tiff)
        found = find_pyramid(path, tiff)
        base, whole = found[0], Box(0, 0, *found[0].size_px)
        check_size(path, *base.size_px, tiled=base.is_tiled)
        images = [TiffImage(file, base.pages)]
        images += [TiffImage(file, each.pages, images[0].bits) for each in found[1:]]
        bounds = _bounds(path, images) if base.is_tiled and not tiff.is_ome else whole
        plain = len(found) == 1 and bounds == whole and not base.page.is_svs
        mpp, power = stated_scale(tiff, base.page)
        kind = "ome-tiff" if tiff.is_ome else "tiff"
        info = SlideInfo(path, kind, "tifffile", pyramid(images), bounds, mpp, power, plain, damage)
        if not base.is_tiled:
            pixels = _read_whole(images[0], info.levels[0], is_raw=base.page.compression == COMPRESSION.NONE)
            return ImageReader(replace(info, levels=untiled_levels(*base.size_px)), pixels)
        false = false_levels(DirectReader(info, images, files), images[0].busiest_boxes())
        if any(not found[stored].is_level for stored in false):
            raise several_scans(path)
        return DirectReader(without_levels(info, false), images, files.pop_all())


def _bounds(path: Path, images: list[TiffImage]) -> Box:
    """OpenSlide, and so QuPath, starts a sparse TIFF at its first tiles. We end it where no level has more."""
    whole = Box(0, 0, *images[0].size_px)
    if (np.diff(np.sign(images[0].byte_counts[0])) <= 0).all():
        return whole  # it is full, or only its end is missing, which may be a writer that stopped
    left = top = right = bottom = 0
    with suppress(openslide.OpenSlideError), openslide.OpenSlide(path) as slide:
        if slide.dimensions == images[0].size_px:
            left, top = (int(slide.properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
    for image in images:
        rows, columns = np.divmod(np.flatnonzero(image.byte_counts[0]), image.columns)
        level = image.levels(images[0].size_px, 0)[0]
        last = square(int(columns.max(initial=0)), int(rows.max(initial=0)), *image.tile_px).scaled(
            level.downsample_x, level.downsample_y
        )
        right, bottom = max(right, last.right), max(bottom, last.bottom)
    return Box(left, top, right, bottom).intersect(whole)


def _read_whole(image: TiffImage, level: Level, *, is_raw: bool) -> Pixels:
    whole = Box(0, 0, *image.size_px)
    pixels = np.empty((whole.height, whole.width, 3), np.uint8)
    for column, row in whole.squares(*image.tile_px):
        if (strip := image.read_tile(level, column, row)) is None:
            raise TileError("a part of it was never written")
        pixels[level.tile_box(column, row).within(whole)] = strip
    # Raw pixels decode whatever they are. A margin may be black, but not whole rows in the middle of a picture.
    if is_raw and (np.diff(np.flatnonzero(pixels.max(axis=(1, 2)))) > 1).any():
        raise TileError("rows in the middle of it are all zeros")
    return pixels
