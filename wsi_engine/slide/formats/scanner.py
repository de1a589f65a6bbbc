"""Opening a scanner's file: OpenSlide describes it, we check that it is whole, and decode what we can ourselves."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from tifffile import TiffFile

from wsi_engine.common.arrays import Pixels
from wsi_engine.geometry.grid import Box
from wsi_engine.slide.base import Reader, TileError
from wsi_engine.slide.formats import dicom
from wsi_engine.slide.formats.direct import DirectReader, SharedFile, StoredImage, pyramid
from wsi_engine.slide.formats.openslide import OpenSlideReader
from wsi_engine.slide.formats.tiff_tiles import TiffImage
from wsi_engine.slide.integrity.levels import false_levels, without_levels
from wsi_engine.slide.integrity.tiff import all_pages, find_damage
from wsi_engine.slide.mosaic import Mosaic

_TIFF_VENDORS = ("aperio", "leica", "philips", "trestle", "ventana")


def open_scanner_file(path: Path) -> Reader:
    with ExitStack() as cleanup:
        reference = cleanup.enter_context(closing(OpenSlideReader(path)))
        info, files = reference.info, reference.files
        found: Sequence[StoredImage] = []
        if info.format in _TIFF_VENDORS:
            with TiffFile(path) as tiff:
                info = replace(info, damage=find_damage(tiff))
                if info.format == "aperio":
                    file = SharedFile(files.enter_context(path.open("rb")))
                    found = [TiffImage(file, [page]) for page in all_pages(tiff) if page.is_tiled]
        else:
            info = replace(info, damage=_find_missing_parts(reference) or _probe_level_ends(reference))
            if info.format == "dicom":
                from wsi_engine.slide.formats.dicom_frames import jpeg_images

                found, info = jpeg_images(path, files), replace(info, doubts=dicom.find_doubts(path))
        by_size = {image.size_px: image for image in found}
        stored = {
            level.stored: by_size[size]
            for level in info.levels
            if (size := (level.width_px, level.height_px)) in by_size
        }
        reference.info, reference.stored = info, stored
        reader = _verified(reference) or reference
        if 0 in stored:
            reader.info = without_levels(reader.info, false_levels(reader, stored[0].busiest_boxes()))
        if isinstance(reader, DirectReader):
            reader.files = files.pop_all()
        else:
            cleanup.pop_all()
        return reader


def _verified(reference: OpenSlideReader) -> DirectReader | None:
    """A direct reader, if that is faster on every level and on a busy tile it gives exactly OpenSlide's pixels."""
    images = list(reference.stored.values())
    if len(images) != len(reference.info.levels) or not all(image.is_fast for image in images):
        return None
    direct = DirectReader(replace(reference.info, reader="direct", levels=pyramid(images)), images, reference.files)
    for box in images[0].busiest_boxes():
        if (expected := _try_reading(reference, box)) is not None:
            pixels = _try_reading(direct, box)
            return direct if pixels is not None and np.array_equal(pixels, expected) else None
    return None


def _try_reading(reader: Reader, box: Box) -> Pixels | None:
    mosaic = Mosaic(reader)
    pixels = mosaic.window(reader.info.levels[0], box)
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
