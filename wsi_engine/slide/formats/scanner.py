"""Opening a scanner's file: OpenSlide describes it, we check that it is whole, and decode what we can ourselves."""

import re
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import openslide

from wsi_engine.common.arrays import Pixels
from wsi_engine.common.remote.path import RemotePath
from wsi_engine.errors import explain
from wsi_engine.geometry.grid import Box
from wsi_engine.slide.base import CONVERT, EXPORT, Reader, TileError, damaged, unsupported
from wsi_engine.slide.formats import tiff
from wsi_engine.slide.formats.direct import DirectReader, pyramid, tile_counts
from wsi_engine.slide.formats.openslide import OpenSlideReader, vendor_of
from wsi_engine.slide.formats.tiff_scale import page_scale
from wsi_engine.slide.formats.tiff_tiles import TiffImage
from wsi_engine.slide.integrity.levels import false_levels, find_busy_boxes, without_levels
from wsi_engine.slide.integrity.tiff import all_pages, find_damage
from wsi_engine.slide.local_copies import described_copy, whole_copy
from wsi_engine.slide.mosaic import Mosaic

_TIFF_VENDORS = ("aperio", "leica", "philips", "trestle", "ventana")
_PAGE_A_LEVEL = ("aperio", "philips")
_PLAIN_TIFFS = ("aperio", "leica")
"""Vendors whose tiles do not overlap and whose scale is in the TIFF's own tags, so that they need no driver."""
_NDPI_DEPTH = 65424
_LEICA_DEPTH = re.compile(r'<dimension\b[^<>]*\sz="(-?\d+)"')
_OTHER_COLOURS = 20
"""A mean difference, in 8-bit levels, that no rounding explains."""


def count_scenes(path: Path) -> int:
    """OpenSlide shows all the regions of a scan on one canvas; but it takes any further page for an Aperio level."""
    vendor = vendor_of(path)
    if vendor == "aperio":
        return tiff.count_scenes(path)
    if vendor in _PLAIN_TIFFS:
        try:
            with described_copy(path) as copy:
                openslide.OpenSlide(copy).close()
        except openslide.OpenSlideError:
            return tiff.count_scenes(path)
    return 1


def open_scene(path: Path, scene: int) -> Reader:
    if count_scenes(path) > 1:
        return tiff.open_scene(path, scene)
    try:
        return _open_by_ranges(path) or _open_with_openslide(path)
    except openslide.OpenSlideError as error:
        vendor, cause = vendor_of(path) or "", explain(error)
    if vendor in _PLAIN_TIFFS:
        return tiff.open_scene(path, scene)
    if vendor in _TIFF_VENDORS:
        with ExitStack() as files, tiff.parsed(path, files) as (directories, _):
            if damage := find_damage(directories):
                raise damaged(path, damage[0])
    elif "support" not in cause.lower():
        raise damaged(path, cause)
    # A BIF's first series is its one scan, and Bio-Formats fails on the others.
    remedy = CONVERT.replace("-noflat", "-series 0") if vendor == "ventana" else EXPORT
    raise unsupported(path, f"is a variant of the {vendor.title()} format (OpenSlide says: {cause})", remedy)


def _open_by_ranges(path: Path) -> Reader | None:
    """A remote slide whose levels are each one page. OpenSlide sees only its directories, and we decode it."""
    if not isinstance(path, RemotePath) or vendor_of(path) not in _PAGE_A_LEVEL:
        return None
    with described_copy(path) as copy, closing(OpenSlideReader(path, copy)) as described, described.files as files:
        if not (images := _read_directories(described, path)):
            return tiff.open_scene(path, 0) if described.info.format == "aperio" else None
        info = replace(described.info, reader="direct", levels=pyramid(images))
        return DirectReader(info, images, files).without_false_levels()


def _open_with_openslide(path: Path) -> Reader:
    with ExitStack() as cleanup:
        reference = OpenSlideReader(path, cleanup.enter_context(whole_copy(path)))
        reference.files.enter_context(cleanup.pop_all())
        cleanup.enter_context(closing(reference))
        images = []
        if reference.info.format in _TIFF_VENDORS:
            images = _read_directories(reference, reference.local)
            if reference.info.format == "aperio" and not images:  # a converter has kept only the description
                return tiff.open_scene(path, 0)
        else:
            reference.info = replace(
                reference.info,
                damage=_find_missing_parts(reference) or _probe_level_ends(reference),
                notes=_note_focal_planes(reference.local) if reference.info.format == "hamamatsu" else (),
            )
        reader = _direct_reader(reference, images) or reference
        busy = images[0].busiest_boxes() if images else find_busy_boxes(reader)
        reader.info = without_levels(reader.info, false_levels(reader, busy))
        if isinstance(reader, DirectReader):
            reader.files = reference.files.pop_all()
        else:
            cleanup.pop_all()
        return reader


def _read_directories(reader: OpenSlideReader, path: Path) -> list[TiffImage]:
    """Add what the TIFF's own directories tell to the reader. Returns its levels, if each is one page."""
    info, images = reader.info, []
    with tiff.parsed(path, reader.files) as (directories, file):
        info = replace(info, damage=find_damage(directories))
        pages = sorted((page for page in all_pages(directories) if page.is_tiled), key=lambda page: -page.imagewidth)
        if info.format == "aperio":
            info = page_scale(directories, pages[0]).added_to(info)
        if info.format == "leica" and len(depths := set(_LEICA_DEPTH.findall(directories.pages.first.description))) > 1:
            info = replace(info, notes=(f"Of {len(depths)} focal planes, plane 0 was analysed, sharpest or not.",))
        if info.format in _PAGE_A_LEVEL and len(pages) == len(info.levels):
            images = [TiffImage(info.path, file, [page]) for page in pages]
    levels = list(info.levels)
    for number, (image, level) in enumerate(zip(images, levels, strict=False)):
        image.downsample = (level.downsample_x, level.downsample_y)  # Philips pads its levels
        same_size = image.size_px == (level.width_px, level.height_px)
        if same_size and image.tile_px == (level.tile_width_px, level.tile_height_px):
            reader.stored[level.stored] = image
            levels[number] = replace(level, byte_counts=image.byte_counts)
    reader.info = replace(info, levels=tuple(levels))
    return images


def _direct_reader(reference: OpenSlideReader, images: list[TiffImage]) -> DirectReader | None:
    """Our own decoding, if it is faster and gives exactly OpenSlide's pixels, or if it gives quite other colours.

    OpenSlide goes by the TIFF's colour tag, which some writers set wrongly.
    """
    if not images:
        return None
    direct = DirectReader(replace(reference.info, reader="direct", levels=pyramid(images)), images, reference.files)
    for box in images[0].busiest_boxes():
        pixels, expected = _try_reading(direct, box), _try_reading(reference, box)
        if pixels is not None and expected is not None:
            difference = np.abs(pixels.astype(np.int16) - expected).mean()
            is_faster = all(image.is_fast for image in images)
            return direct if difference > _OTHER_COLOURS or (is_faster and not difference) else None
        if pixels is not None:
            return direct  # it is whole, but of a kind that OpenSlide does not decode
    return None


def _try_reading(reader: Reader, box: Box) -> Pixels | None:
    mosaic = Mosaic(reader)
    pixels = mosaic.window(reader.info.levels[0], box)
    return None if mosaic.losses.findings else pixels


def _note_focal_planes(path: Path) -> tuple[str, ...]:
    """Of an NDPI file's planes, OpenSlide reads the one at no offset from the scanner's own focus."""
    depths = set()
    with suppress(ValueError), ExitStack() as files, tiff.parsed(path, files) as (directories, _):
        depths = {page.tags.valueof(_NDPI_DEPTH) for page in all_pages(directories)} - {None}
    if len(depths) > 1:
        return (f"Of {len(depths)} focal planes, the one that the scanner focused on was analysed.",)
    return ()


def _find_missing_parts(reader: OpenSlideReader) -> tuple[str, ...]:
    """OpenSlide opens a slide of many files without some of them."""
    path = reader.info.path
    names = (
        name for key, name in reader.properties.items() if key.startswith("mirax.DATAFILE.FILE_") and key[-1].isdigit()
    )
    missing = [name for name in names if not (path.with_suffix("") / name).is_file()]
    return (f"data files are missing: {', '.join(missing)}",) if missing else ()


def _probe_level_ends(reader: OpenSlideReader) -> tuple[str, ...]:
    """A copy that stopped early lacks its last tiles, which are mostly glass that a run would never read."""
    for level in reader.info.levels:
        columns, rows = tile_counts((level.width_px, level.height_px), (level.tile_width_px, level.tile_height_px))
        try:
            reader.read_tile(level, columns - 1, rows - 1)
        except TileError as error:
            return (f"the end of level {level.stored} cannot be decoded ({error})",)
    return ()
