"""Which of a TIFF's images is the scan, and which are its levels. Converters agree on no order, names or flags."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, TIFF, TiffFile, TiffFrame, TiffPage

from wsi_engine.errors import SlideError
from wsi_engine.slide.base import COPY_AGAIN, NOT_BRIGHTFIELD, downsamples
from wsi_engine.slide.formats.tiff_scale import ome_mpp, stated_scale
from wsi_engine.slide.formats.tiff_tiles import is_luma_jpeg_2000
from wsi_engine.slide.integrity.tiff import all_pages, names_a_picture

_MAX_TILE_PX = 4096 * 4096
_MAX_SCAN_MPP = 4
_SMALL_PICTURE_PX = 1_000_000
_LARGE_PICTURE_PX = 4_000_000


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    pages: tuple[TiffPage | TiffFrame, ...]
    channels: int = 1
    is_level: bool = False
    """Whether the file says that it is a smaller copy of another image."""

    @property
    def page(self) -> TiffPage:
        return cast(TiffPage, self.pages[0].keyframe)

    @property
    def size_px(self) -> tuple[int, int]:
        return self.page.imagewidth, self.page.imagelength

    @property
    def area_px(self) -> int:
        return math.prod(self.size_px)

    @property
    def is_tiled(self) -> bool:
        return self.page.is_tiled and self.page.tilewidth * self.page.tilelength <= _MAX_TILE_PX


def find_pyramid(path: Path, tiff: TiffFile) -> list[Candidate]:
    """The scan, then the smaller tiled images that may be its levels, largest first."""
    images = sorted(_candidates(path, tiff), key=lambda each: each.area_px, reverse=True)
    if not images:
        raise SlideError(f"{path}: holds no image. {COPY_AGAIN}")
    copies: dict[Candidate, list[Candidate]] = {}
    for image in images:
        original = next((each for each in copies if _is_copy(image, each)), None)
        if original:
            copies[original].append(image)
        else:
            copies[image] = []

    def evidence(image: Candidate) -> float:
        """That it is a scan, and no label or macro picture. A name alone cannot outweigh all else."""
        has_pyramid = any(each.is_tiled for each in copies[image])
        against = 1.5 * names_a_picture(image.name) + 1.5 * image.is_level
        return image.is_tiled + has_pyramid + 2 * _has_scan_scale(tiff, image) - against

    base = max(copies, key=evidence)
    _check_colour(path, base)
    for other in copies:
        if other is base or other.is_level or names_a_picture(other.name):
            continue
        rivals = evidence(other) >= evidence(base) and other.area_px > base.area_px / 2
        large = other.area_px > _LARGE_PICTURE_PX and (other.is_tiled or not _has_scan_scale(tiff, base))
        if rivals or large or evidence(other) >= 2:
            raise several_scans(path)
    found = [base]
    for copy in copies[base]:
        if tiff.is_ome and not copy.is_level and ome_mpp(tiff, copy.page) not in (None, ome_mpp(tiff, base.page)):
            raise several_scans(path)  # the same area at another power
        alike = (len(copy.pages), copy.page.samplesperpixel) == (len(base.pages), base.page.samplesperpixel)
        if alike and copy.is_tiled and copy.area_px < found[-1].area_px and not _is_padded(copy, base):
            found.append(copy)
    return found


def several_scans(path: Path) -> SlideError:
    return SlideError(
        f"{path}: holds several scans, focal planes or channels, and reading only one could miss a lesion. "
        "Export each as an RGB file of its own."
    )


def _candidates(path: Path, tiff: TiffFile) -> list[Candidate]:
    if not (tiff.is_ome or tiff.is_imagej):
        pages = (page for page in all_pages(tiff) if page.imagewidth and page.imagelength)
        return [Candidate(page.description, (page,), is_level=page.is_reduced or page.is_subifd) for page in pages]
    found = []
    for series in tiff.series:
        for index, level in enumerate(series.levels):
            planes = tuple(page for page in level if page is not None)
            if len(planes) != len(level):
                raise SlideError(
                    f"{path}: some of its planes are missing or in other files. Export it as one RGB file."
                )
            channels = dict(zip(series.axes, series.shape, strict=True)).get("C", 1)
            found.append(Candidate(series.name, planes, channels, is_level=index > 0))
    return found


def _has_scan_scale(tiff: TiffFile, image: Candidate) -> bool:
    """Some converters write the scan's scale on the label too; but a label is small and untiled."""
    mpp = stated_scale(tiff, image.page)[0]
    return bool(mpp and max(mpp) <= _MAX_SCAN_MPP and (image.is_tiled or image.area_px > _SMALL_PICTURE_PX))


def _is_copy(image: Candidate, original: Candidate) -> bool:
    """Whether its size is that of a smaller copy. Its pixels are checked later."""
    ratio = math.sqrt(image.area_px / original.area_px)
    same_shape = all(
        abs(whole * ratio - part) <= 2 for whole, part in zip(original.size_px, image.size_px, strict=True)
    )
    own_name = names_a_picture(image.name) != names_a_picture(original.name)
    return ratio < 0.9 and not own_name and (same_shape or _is_padded(image, original))


def _is_padded(image: Candidate, original: Candidate) -> bool:
    """Some writers round each level up to whole tiles. Its size then hides its scale, so it goes unused."""
    if not image.is_tiled or math.log2(downsamples(original.size_px, image.size_px)[0]).is_integer():
        return False
    tile_px = np.array([image.page.tilewidth, image.page.tilelength])
    return any(
        (np.ceil(original.size_px / tile_px / 2**power) * tile_px == image.size_px).all() for power in range(1, 12)
    )


def _check_colour(path: Path, image: Candidate) -> None:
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
    if is_luma_jpeg_2000(page) or (page.compression != COMPRESSION.JPEG and page.compression not in TIFF.DECOMPRESSORS):
        raise SlideError(
            f"{path}: uses TIFF compression {page.compression}, which we cannot decode. Export it with JPEG."
        )
