"""TIFFs that no scanner's driver in OpenSlide claims: generic, OME, untiled, or with a codec that it lacks."""

import math
import re
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
import openslide
from tifffile import COMPRESSION, PHOTOMETRIC, TIFF, TiffFile, TiffFrame, TiffPage

from wsi_engine.arrays import Pixels
from wsi_engine.errors import SlideError
from wsi_engine.grid import Box, square
from wsi_engine.slide.base import COPY_AGAIN, NOT_BRIGHTFIELD, Level, Reader, SlideInfo, check_size
from wsi_engine.slide.direct import DirectReader, SharedFile, pyramid
from wsi_engine.slide.image_reader import ImageReader, untiled_levels
from wsi_engine.slide.tiff_check import all_pages, find_damage
from wsi_engine.slide.tiff_scale import stated_scale
from wsi_engine.slide.tiff_tiles import TiffImage

_ASSOCIATED = re.compile(r"^\W*(label|macro|overview|thumbnail)\b|<ImageType>(label|overview|thumbnail)", re.I | re.M)
_MAX_TILE_PX = 4096 * 4096
_MAX_UNNAMED_PICTURE_PX = 4_000_000


@dataclass(frozen=True)
class _Candidate:
    name: str
    pages: tuple[TiffPage | TiffFrame, ...]
    series: int | None = None
    """The OME image that this is a level of."""
    channels: int = 1

    @property
    def page(self) -> TiffPage:
        return cast(TiffPage, self.pages[0].keyframe)

    @property
    def area_px(self) -> int:
        return self.page.imagewidth * self.page.imagelength

    @property
    def is_tiled(self) -> bool:
        return self.page.is_tiled and self.page.tilewidth * self.page.tilelength <= _MAX_TILE_PX


def open_tiff(path: Path) -> Reader:
    with TiffFile(path, _multifile=False) as tiff, ExitStack() as files:
        file = SharedFile(files.enter_context(path.open("rb")))
        damage = find_damage(tiff)
        base, *smaller = _find_pyramid(path, tiff)
        size_px = (base.page.imagewidth, base.page.imagelength)
        _check_colour(path, base)
        check_size(path, *size_px, tiled=base.is_tiled)
        images = [TiffImage(file, each.pages) for each in (base, *smaller)]
        levels = pyramid(images)
        kind = "ome-tiff" if tiff.is_ome else "tiff"
        mpp, power = stated_scale(tiff, base.page)
        plain = not smaller and not base.page.is_svs
        bounds = _bounds(path, images) if base.is_tiled and not tiff.is_ome else Box(0, 0, *size_px)
        info = SlideInfo(path, kind, "tifffile", levels, bounds, mpp, power, plain, damage)
        if not base.is_tiled:
            return ImageReader(replace(info, levels=untiled_levels(*size_px)), _read_whole(images[0], levels[0]))
        return DirectReader(info, images, files.pop_all())


def _bounds(path: Path, images: list[TiffImage]) -> Box:
    """OpenSlide, and so QuPath, starts a sparse TIFF at its first tiles. We end it where no level has more."""
    whole = Box(0, 0, *images[0].size_px)
    if images[0].byte_counts.all() or not images[0].byte_counts.any():
        return whole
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


def _candidates(path: Path, tiff: TiffFile) -> list[_Candidate]:
    if not tiff.is_ome:
        return [_Candidate(page.description, (page,)) for page in all_pages(tiff) if page.imagewidth]
    found = []
    for index, series in enumerate(tiff.series):
        for level in series.levels:
            pages = tuple(page for page in level.pages if page is not None)
            if len(pages) != len(level.pages):
                raise SlideError(
                    f"{path}: some of its planes are missing or in other files. Export it as one RGB file."
                )
            found.append(_Candidate(series.name, pages, index, series.sizes.get("channel", 1)))
    return found


def _find_pyramid(path: Path, tiff: TiffFile) -> list[_Candidate]:
    """The scan and its smaller tiled copies, largest first, wherever the label and macro pictures lie."""
    images = sorted(_candidates(path, tiff), key=lambda each: each.area_px, reverse=True)
    scans = [each for each in images if not _ASSOCIATED.search(each.name)] or images[:1]
    if not scans:
        raise SlideError(f"{path}: holds no image. {COPY_AGAIN}")
    base, *others = scans
    found = [base]
    for other in others:
        page = other.page
        ratio = math.sqrt(other.area_px / base.area_px)
        same_shape = (
            max(
                abs(base.page.imagewidth * ratio - page.imagewidth),
                abs(base.page.imagelength * ratio - page.imagelength),
            )
            <= 2
        )
        if same_shape and ratio < 0.9 and other.series == base.series:
            alike = (len(other.pages), page.samplesperpixel) == (len(base.pages), base.page.samplesperpixel)
            if alike and other.is_tiled and other.area_px < found[-1].area_px:
                found.append(other)
        elif not page.is_reduced and _is_another_scan(tiff, other, base):
            _check_colour(path, base)
            raise SlideError(
                f"{path}: holds several scans, focal planes or channels, and reading only one could miss a lesion. "
                "Export each as an RGB file of its own."
            )
    return found


def _is_another_scan(tiff: TiffFile, other: _Candidate, base: _Candidate) -> bool:
    """Tell a second scan from a label or macro picture that has no name."""
    if tiff.is_ome and (mpp := stated_scale(tiff, other.page)[0]) and (base_mpp := stated_scale(tiff, base.page)[0]):
        return math.isclose(mpp[0], base_mpp[0], rel_tol=0.1)
    return other.area_px > min(_MAX_UNNAMED_PICTURE_PX, base.area_px / 2)


def _check_colour(path: Path, image: _Candidate) -> None:
    page = image.page
    one_page_a_colour = len(image.pages) == image.channels == 3 and page.samplesperpixel == 1
    if len(image.pages) > image.channels:
        raise SlideError(f"{path}: holds several focal planes or time points. Export one of them as an RGB image.")
    in_colour = page.photometric == PHOTOMETRIC.PALETTE or (
        page.samplesperpixel in (3, 4)
        and page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.MINISBLACK)
    )
    if not (one_page_a_colour or (in_colour and len(image.pages) == 1)):
        channels = len(image.pages) * page.samplesperpixel
        raise SlideError(f"{path}: is not brightfield colour: it has {channels} channel(s), not RGB. {NOT_BRIGHTFIELD}")
    if page.dtype not in (np.uint8, np.uint16):
        raise SlideError(f"{path}: has {page.dtype} samples. Export it as 8- or 16-bit RGB.")
    if page.compression != COMPRESSION.JPEG and page.compression not in TIFF.DECOMPRESSORS:
        raise SlideError(
            f"{path}: uses TIFF compression {page.compression}, which we cannot decode. Export it with JPEG."
        )


def _read_whole(image: TiffImage, level: Level) -> Pixels:
    whole = Box(0, 0, *image.size_px)
    pixels = np.zeros((whole.height, whole.width, 3), np.uint8)
    for column, row in whole.squares(*image.tile_px):
        if (strip := image.read_tile(level, column, row)) is not None:
            pixels[level.tile_box(column, row).within(whole)] = strip
    return pixels
