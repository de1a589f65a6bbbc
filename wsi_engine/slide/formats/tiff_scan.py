"""Which of a TIFF's images are scans, and which are their levels. Converters agree on no order, names or flags."""

import math
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from tifffile import TiffFile

from wsi_engine.errors import UnsupportedError
from wsi_engine.geometry.grid import Box
from wsi_engine.slide.base import MAX_SCAN_MPP, SlideInfo, damaged, downsamples
from wsi_engine.slide.files import SharedFile
from wsi_engine.slide.formats.direct import DirectReader, pyramid
from wsi_engine.slide.formats.tiff_images import Candidate, find_images
from wsi_engine.slide.formats.tiff_tiles import TiffImage, is_tiled
from wsi_engine.slide.integrity.levels import false_levels
from wsi_engine.slide.integrity.tiff import names_a_picture

_SMALL_PICTURE_PX = 1_000_000
_LARGE_PICTURE_PX = 4_000_000
_MAX_OVERVIEW_MPP = 40


def find_scans(path: Path, tiff: TiffFile, file: SharedFile) -> list[list[Candidate]]:
    """For each scan, in the file's order: its image, then the tiled ones that may be its levels, largest first."""
    images = find_images(path, tiff)
    if not images:
        raise damaged(path, "it holds no image")
    copies: dict[Candidate, list[Candidate]] = {}
    for image in sorted(images, key=lambda each: each.area_px, reverse=True):
        alike = [each for each in copies if _has_size_of_copy(image, each)]
        # The pixels decide unless the file has said so, or it is a scanner's: those flag no levels, but have one scan.
        if not ((image.is_level or tiff.is_svs) and len(alike) == 1) and not image.level_of:
            alike = [each for each in alike if _shows_the_same(path, file, [each, *copies[each]], image)]
        if (original := image.level_of or next(iter(alike), None)) in copies:
            copies[original].append(image)
        elif original:
            next(each for each in copies.values() if original in each).append(image)
        else:
            copies[image] = []
    any_tiled = any(is_tiled(image.page) for image in images)

    def has_scan_scale(image: Candidate) -> bool:
        """Some converters write the scan's resolution tags on its label too; but that is small, and alone untiled."""
        may_be_label = any_tiled and not (tiff.is_ome or is_tiled(image.page) or image.area_px > _SMALL_PICTURE_PX)
        return bool(image.scale.mpp and max(image.scale.mpp) <= MAX_SCAN_MPP and not may_be_label)

    def evidence(image: Candidate) -> float:
        """That it is a scan, and no label or macro picture. A name alone cannot outweigh all else."""
        has_pyramid = any(is_tiled(each.page) for each in copies[image])
        against = 1.5 * names_a_picture(image.name) + 1.5 * image.is_level
        return is_tiled(image.page) + has_pyramid + 2 * has_scan_scale(image) - against

    main = max(copies, key=evidence)

    def is_scan(image: Candidate) -> bool:
        is_overview = image.scale.mpp and MAX_SCAN_MPP < max(image.scale.mpp) <= _MAX_OVERVIEW_MPP
        if image.is_level or names_a_picture(image.name) or (is_overview and has_scan_scale(main)):
            return image is main
        is_large = image.area_px > _LARGE_PICTURE_PX and (is_tiled(image.page) or not has_scan_scale(main))
        return is_large or evidence(image) >= min(2, evidence(main))

    return [_with_levels(image, copies[image]) for image in images if image in copies and is_scan(image)]


def _with_levels(scan: Candidate, copies: list[Candidate]) -> list[Candidate]:
    found = [scan]
    for copy in copies:
        layouts = [(len(each.planes), len(each.planes[0]), each.page.samplesperpixel) for each in (copy, scan)]
        is_smaller = copy.area_px < found[-1].area_px
        if layouts[0] == layouts[1] and is_tiled(copy.page) and is_smaller and not _is_padded(copy, scan):
            found.append(copy)
    return found


def _has_size_of_copy(image: Candidate, original: Candidate) -> bool:
    ratio = math.sqrt(image.area_px / original.area_px)
    same_shape = all(
        abs(whole * ratio - part) <= 2 for whole, part in zip(original.size_px, image.size_px, strict=True)
    )
    own_name = names_a_picture(image.name) != names_a_picture(original.name)
    return ratio < 0.9 and not own_name and (same_shape or _is_padded(image, original))


def _is_padded(image: Candidate, original: Candidate) -> bool:
    """Some writers round each level up to whole tiles. Its size then hides its scale, so it goes unused."""
    return _padded_downsample(image, original) is not None


def _padded_downsample(image: Candidate, original: Candidate) -> int | None:
    if not is_tiled(image.page) or math.log2(downsamples(original.size_px, image.size_px)[0]).is_integer():
        return None
    tile_px = np.array([image.page.tilewidth, image.page.tilelength])
    for power in range(1, 12):
        if (np.ceil(original.size_px / tile_px / 2**power) * tile_px == image.size_px).all():
            return int(2**power)
    return None


def _shows_the_same(path: Path, file: SharedFile, known: list[Candidate], image: Candidate) -> bool:
    """Whether an image shows what the smallest of a scan and its known copies does, where either is busiest."""
    finer = next(each for each in reversed(known) if each.area_px > image.area_px and not _is_padded(each, known[0]))
    try:
        pair = [TiffImage(path, file, each.planes[0]) for each in (finer, image)]
    except UnsupportedError:
        return True
    if padded := _padded_downsample(image, known[0]):
        ratio = padded * finer.size_px[0] / known[0].size_px[0]
        pair[1].downsample = (ratio, ratio)
        if image.size_px == (image.page.tilewidth, image.page.tilelength):
            return True  # every level from here on is one tile, whatever its downsample
    levels, whole = pyramid(pair), Box(0, 0, *finer.size_px)
    reader = DirectReader(SlideInfo(path, "tiff", "tifffile", levels, whole), pair, ExitStack())
    for each, level in zip(pair, (level for level in levels if level.shrink == 1), strict=True):
        boxes = [box.scaled(level.downsample_x, level.downsample_y) for box in each.busiest_boxes()]
        if false_levels(reader, boxes):
            return False
    return True
