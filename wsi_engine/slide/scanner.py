"""Opening a scanner's file: OpenSlide describes it, we check that it is whole, and decode what we can ourselves."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
from tifffile import TiffFile

from wsi_engine.arrays import Pixels
from wsi_engine.grid import Box, Frame
from wsi_engine.slide import dicom
from wsi_engine.slide.base import Reader, TileError
from wsi_engine.slide.mosaic import Mosaic
from wsi_engine.slide.openslide_reader import OpenSlideReader
from wsi_engine.slide.tiff_check import all_pages, find_damage
from wsi_engine.slide.tiff_reader import TiffReader
from wsi_engine.slide.tiff_tiles import TiffImage, is_colour_jpeg

_TIFF_VENDORS = ("aperio", "leica", "philips", "trestle", "ventana")


def open_scanner_file(path: Path) -> Reader:
    with ExitStack() as cleanup:
        reader = OpenSlideReader(path)
        cleanup.callback(reader.close)
        if reader.info.format in _TIFF_VENDORS:
            with ExitStack() as tiff_cleanup:
                tiff = tiff_cleanup.enter_context(TiffFile(path))
                reader.info = replace(reader.info, damage=find_damage(tiff))
                if reader.info.format == "aperio" and (direct := _decode_directly(reader, tiff)):
                    tiff_cleanup.pop_all()
                    return direct
        else:
            reader.info = replace(reader.info, damage=_find_missing_parts(reader) or _probe_level_ends(reader))
        cleanup.pop_all()
        return reader


def _decode_directly(reference: OpenSlideReader, tiff: TiffFile) -> TiffReader | None:
    """A reader of the same levels' JPEG tiles, if on a busy tile it gives exactly OpenSlide's pixels."""
    info = reference.info
    pages = {(page.imagewidth, page.imagelength): page for page in all_pages(tiff) if page.is_tiled}
    wanted = [pages.get((level.width_px, level.height_px)) for level in info.levels]
    images = [TiffImage([page]) for page in wanted if page is not None and is_colour_jpeg(page)]
    if len(images) != len(wanted):
        return None
    levels = tuple(level for stored, image in enumerate(images) for level in image.levels(images[0].size_px, stored))
    direct = TiffReader(replace(info, reader="direct", levels=levels), tiff, images)
    for index in np.argsort(images[0].byte_counts[0])[:-4:-1]:
        row, column = divmod(int(index), images[0].columns)
        box = levels[0].tile_box(column, row)
        expected, found = (_try_reading(reader, box) for reader in (reference, direct))
        if expected is not None:
            return direct if found is not None and np.array_equal(found, expected) else None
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
