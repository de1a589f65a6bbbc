"""Opening a scanner's file: OpenSlide describes it, we check that it is whole, and decode what we can ourselves."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from tifffile import TiffFile

from wsi_engine.arrays import Pixels
from wsi_engine.grid import Box, Frame
from wsi_engine.slide import dicom
from wsi_engine.slide.base import Reader, TileError
from wsi_engine.slide.direct import DirectReader, SharedFile, StoredImage, pyramid
from wsi_engine.slide.mosaic import Mosaic
from wsi_engine.slide.openslide_reader import OpenSlideReader
from wsi_engine.slide.tiff_check import all_pages, find_damage
from wsi_engine.slide.tiff_tiles import TiffImage, is_colour_jpeg

_TIFF_VENDORS = ("aperio", "leica", "philips", "trestle", "ventana")


def open_scanner_file(path: Path) -> Reader:
    with ExitStack() as reference_open, ExitStack() as files:
        reference = reference_open.enter_context(closing(OpenSlideReader(path)))
        info = reference.info
        images: Sequence[StoredImage] = []
        if info.format in _TIFF_VENDORS:
            with TiffFile(path) as tiff:
                damage = find_damage(tiff)
                if info.format == "aperio":
                    file = SharedFile(files.enter_context(path.open("rb")))
                    images = [
                        TiffImage(file, [page]) for page in all_pages(tiff) if page.is_tiled and is_colour_jpeg(page)
                    ]
        else:
            damage = _find_missing_parts(reference) or _probe_level_ends(reference)
            if info.format == "dicom":
                from wsi_engine.slide.dicom_frames import jpeg_images

                images = jpeg_images(path, files)
        reference.info = replace(info, damage=damage)
        if direct := _verified(reference, images, files):
            return direct
        reference_open.pop_all()
        return reference


def _verified(reference: Reader, found: Sequence[StoredImage], files: ExitStack) -> DirectReader | None:
    """A direct reader, if we found every level and on a busy tile it gives exactly OpenSlide's pixels."""
    by_size = {image.size_px: image for image in found}
    sizes = [(level.width_px, level.height_px) for level in reference.info.levels]
    if not all(size in by_size for size in sizes):
        return None
    images = [by_size[size] for size in sizes]
    info = replace(reference.info, reader="direct", levels=pyramid(images))
    for index in np.argsort(images[0].byte_counts[0])[:-4:-1]:
        row, column = divmod(int(index), images[0].columns)
        box = info.levels[0].tile_box(column, row)
        if (expected := _try_reading(reference, box)) is not None:
            pixels = _try_reading(DirectReader(info, images, files), box)
            same = pixels is not None and np.array_equal(pixels, expected)
            return DirectReader(info, images, files.pop_all()) if same else None
    return None


def _try_reading(reader: Reader, box: Box) -> Pixels | None:
    mosaic = Mosaic(reader)
    pixels = mosaic.read(Frame(reader.info.bounds, 1, 1, 1, 1), box)
    return None if mosaic.losses.findings else pixels


def _find_missing_parts(reader: OpenSlideReader) -> tuple[str, ...]:
    """OpenSlide opens a slide of many files without some of them."""
    path = reader.info.path
    if reader.info.format == "dicom":
        return dicom.find_damage(path, reader.info.levels[0].width_px)
    names = (
        name for key, name in reader.properties.items() if key.startswith("mirax.DATAFILE.FILE_") and key[-1].isdigit()
    )
    missing = [name for name in names if not (path.with_suffix("") / name).is_file()]
    return (f"data files are missing: {', '.join(missing)}",) if missing else ()


def _probe_level_ends(reader: OpenSlideReader) -> tuple[str, ...]:
    """A copy that stopped early lacks its last tiles, which are mostly glass that a run would never read."""
    for level in reader.info.levels:
        try:
            reader.read_tile(
                level, (level.width_px - 1) // level.tile_width_px, (level.height_px - 1) // level.tile_height_px
            )
        except TileError as error:
            return (f"the end of level {level.stored} cannot be decoded ({error})",)
    return ()
