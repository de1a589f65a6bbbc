"""TIFFs that no scanner's driver in OpenSlide claims: generic, OME, untiled, or with a codec that it lacks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import openslide
from tifffile import TiffFile

from wsi_engine.common.arrays import Pixels
from wsi_engine.geometry.grid import Box, square
from wsi_engine.slide.base import Reader, SlideInfo, TileError
from wsi_engine.slide.files import SharedFile
from wsi_engine.slide.formats.direct import DirectReader, pyramid
from wsi_engine.slide.formats.focal_planes import sharpest_plane
from wsi_engine.slide.formats.image import ImageReader, check_raw_rows, untiled_levels
from wsi_engine.slide.formats.tiff_scan import find_scans
from wsi_engine.slide.formats.tiff_tiles import TiffImage, is_tiled
from wsi_engine.slide.integrity.tiff import find_damage
from wsi_engine.slide.local_copies import described_copy


@contextmanager
def parsed(path: Path, files: ExitStack) -> Iterator[tuple[TiffFile, SharedFile]]:
    """A TIFF's directories, and its bytes, which can be read until `files` closes."""
    file = files.enter_context(path.open("rb"))
    with TiffFile(file, _multifile=False) as tiff:
        yield tiff, SharedFile(file)


def count_scenes(path: Path) -> int:
    with ExitStack() as files, parsed(path, files) as (tiff, file):
        return len(find_scans(path, tiff, file))


def open_scene(path: Path, scene: int) -> Reader:
    with ExitStack() as files, parsed(path, files) as (tiff, file):
        scans = find_scans(path, tiff, file)
        base, *smaller = scans[scene]
        depths = range(base.page.imagedepth)
        planes = [TiffImage(path, file, pages, depth=depth) for pages in base.planes for depth in depths]
        sharpest, notes = sharpest_plane(path, planes)
        (plane, depth), images = divmod(sharpest, len(depths)), [planes[sharpest]]
        images += [TiffImage(path, file, each.planes[plane], images[0].bits, depth) for each in smaller]
        whole = Box(0, 0, *base.size_px)
        bounds = _bounds(path, images) if is_tiled(base.page) and not tiff.is_ome else whole
        info = SlideInfo(
            path,
            "ome-tiff" if tiff.is_ome else "tiff",
            "tifffile",
            pyramid(images),
            bounds,
            plain=not smaller and bounds == whole and not base.page.is_svs,
            damage=find_damage(tiff, base.planes[plane][0].aspage()),
            notes=notes,
            scenes=len(scans),
        )
        info = base.scale.added_to(info)
        if not is_tiled(base.page):
            pixels, doubts = _read_whole(images[0])
            return ImageReader(replace(info, levels=untiled_levels(*base.size_px), doubts=doubts), pixels)
        return DirectReader(info, images, files).without_false_levels()


def _bounds(path: Path, images: list[TiffImage]) -> Box:
    """OpenSlide, and so QuPath, starts a sparse TIFF at its first tiles. We end it where no level has more."""
    whole = Box(0, 0, *images[0].size_px)
    if (np.diff(np.sign(images[0].byte_counts.ravel())) <= 0).all():
        return whole  # it is full, or only its end is missing, which may be a writer that stopped
    left = top = right = bottom = 0
    with suppress(openslide.OpenSlideError), described_copy(path) as copy, openslide.OpenSlide(copy) as slide:
        if slide.dimensions == images[0].size_px:
            left, top = (int(slide.properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
    for image in images:
        rows, columns = np.nonzero(image.byte_counts)
        level = image.levels(images[0].size_px, 0)[0]
        last = square(int(columns.max(initial=0)), int(rows.max(initial=0)), *image.tile_px)
        last = last.scaled(level.downsample_x, level.downsample_y)
        right, bottom = max(right, last.right), max(bottom, last.bottom)
        if image is images[0]:  # those bounds are the first scene's, which this may not be
            left, top = min(left, int(columns.min()) * image.tile_px[0]), min(top, int(rows.min()) * image.tile_px[1])
    return Box(left, top, right, bottom).intersect(whole)


def _read_whole(image: TiffImage) -> tuple[Pixels, tuple[str, ...]]:
    """The pixels, and any doubt that they are all there."""
    whole = Box(0, 0, *image.size_px)
    pixels = np.zeros((whole.height, whole.width, 3), np.uint8)
    for column, row in whole.squares(*image.tile_px):
        if not image.byte_counts[row, column]:
            raise TileError("a part of it was never written")
        if (strip := image.read_tile(image.full, column, row)) is not None:
            pixels[image.full.tile_box(column, row).within(whole)] = strip
    return pixels, check_raw_rows(pixels, is_planar=image.is_planar) if image.zeros_are_lost else ()
