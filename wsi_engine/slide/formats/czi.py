"""Zeiss CZI: scenes of overlapping pictures, called subblocks, at any position and at several sizes."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from wsi_engine.common.arrays import Pixels
from wsi_engine.errors import explain
from wsi_engine.geometry.grid import Box
from wsi_engine.geometry.resample import resize
from wsi_engine.slide.base import Level, Reader, SlideInfo, TileError, check_size
from wsi_engine.slide.colour import used_bits
from wsi_engine.slide.files import SharedFile
from wsi_engine.slide.formats.czi_file import CziFile, Subblock
from wsi_engine.slide.formats.direct import DECODE_ERRORS, DirectReader, TiledImage, pyramid, tile_counts
from wsi_engine.slide.formats.focal_planes import sharpest_plane
from wsi_engine.slide.scale import number, pair

_TILE_PX = (1024, 1024)
_CACHE_PX = 64_000_000


class CziImage(TiledImage):
    """The subblocks of one size and focal plane, pieced together into tiles."""

    def __init__(
        self, subblocks: Sequence[Subblock], scanned: Sequence[Box], area: Box, decode: Callable[[Subblock], Pixels]
    ) -> None:
        """`scanned` are the boxes of the full-size subblocks, and `area` is the scene's, in the file's coordinates."""
        downsample = subblocks[0].downsample
        size_px = (math.ceil(area.width / downsample), math.ceil(area.height / downsample))
        whole = Box(0, 0, *size_px)

        def place(box: Box) -> Box:
            return box.moved(-area.left, -area.top).scaled(1 / downsample, 1 / downsample)

        self._decode, self.downsample = decode, (downsample, downsample)
        self._subblocks: dict[tuple[int, int], list[tuple[Box, Subblock]]] = {}
        self._scanned: dict[tuple[int, int], list[Box]] = {}
        byte_counts = np.zeros(tile_counts(size_px, _TILE_PX)[::-1], np.int64)
        for subblock in sorted(subblocks, key=lambda each: each.order):
            box = place(subblock.box)
            for column, row in box.intersect(whole).squares(*_TILE_PX):
                self._subblocks.setdefault((column, row), []).append((box, subblock))
                byte_counts[row, column] = max(byte_counts[row, column], subblock.byte_count)
        for box in map(place, scanned if downsample > 1 else ()):
            for square in box.intersect(whole).squares(*_TILE_PX):
                self._scanned.setdefault(square, []).append(box)
        super().__init__(size_px, _TILE_PX, byte_counts)

    def read_tile(self, level: Level, column: int, row: int) -> Pixels | None:
        if (column, row) not in self._subblocks:
            return None
        tile = level.tile_box(column, row)
        pixels = np.full((tile.height, tile.width, 3), 255, np.uint8)
        for box, subblock in self._subblocks[column, row]:
            try:
                picture = self._decode(subblock)
            except DECODE_ERRORS as error:
                raise TileError(explain(error)) from error
            part = box.intersect(tile)
            pixels[part.within(tile)] = resize(picture, box.width, box.height)[part.within(box)]
        if not self._scanned:
            return pixels
        # A smaller level's subblocks are filled, often with black, where nothing was scanned.
        shown = np.full_like(pixels, 255)
        for box in self._scanned.get((column, row), ()):
            part = box.intersect(tile)
            shown[part.within(tile)] = pixels[part.within(tile)]
        return shown


def count_scenes(path: Path) -> int:
    with path.open("rb") as file:
        return len(CziFile(path, SharedFile(file)).scenes())


def open_scene(path: Path, scene: int) -> Reader:
    with ExitStack() as files:
        czi = CziFile(path, SharedFile(files.enter_context(path.open("rb"))))
        scenes, metadata = czi.scenes(), czi.metadata()
        subblocks = scenes[scene]
        czi.check(subblocks)
        full_size = [each for each in subblocks if each.downsample == 1]
        lefts, tops, rights, bottoms = zip(*(each.box for each in full_size), strict=True)
        area = Box(min(lefts), min(tops), max(rights), max(bottoms))
        check_size(path, area.width, area.height, tiled=True)
        gamma = _gamma(metadata)
        largest_px = max(math.prod(each.size_px) for each in subblocks)
        decode = partial(_decode, czi, _tone_curve(czi, full_size, gamma))
        cached = lru_cache(maxsize=max(4, _CACHE_PX // largest_px))(decode)
        files.callback(cached.cache_clear)

        def image(depth: int, downsample: int) -> CziImage:
            own = [each for each in subblocks if (each.depth, each.downsample) == (depth, downsample)]
            return CziImage(own, [each.box for each in full_size], area, cached)

        depths = sorted({each.depth for each in full_size})
        plane, notes = sharpest_plane(path, [image(depth, 1) for depth in depths])
        downsamples = sorted({each.downsample for each in subblocks if each.depth == depths[plane]})
        images = [image(depths[plane], downsample) for downsample in downsamples]
        if gamma != 1:
            notes += (f"Its pixels are stored without gamma; the {gamma:g} that it states was applied.",)
        x, y = (number(metadata.findtext(f".//Scaling/Items/Distance[@Id='{axis}']/Value")) or 0 for axis in "XY")
        powers = {each.text for each in metadata.iterfind(".//Information/Instrument//NominalMagnification")}
        info = SlideInfo(
            path,
            "zeiss",
            "direct",
            pyramid(images),
            Box(0, 0, area.width, area.height),
            pair(x * 1e6, y * 1e6),
            number(powers.pop()) if len(powers) == 1 else None,
            plain=len(subblocks) == len(depths),
            damage=czi.find_damage(),
            notes=notes,
            scenes=len(scenes),
        )
        return DirectReader(info, images, files).without_false_levels()


def _gamma(metadata: ElementTree.Element) -> float:
    """Zeiss cameras store linear light, and state the gamma that gives a usual picture."""
    used = {each.get("Id") for each in metadata.iterfind(".//Information/Image//DetectorSettings/Detector")}
    detectors = metadata.findall(".//Information/Instrument/Detectors/Detector")
    stated = [each.findtext("GammaDefault") for each in detectors if each.get("Id") in used or len(detectors) == 1]
    stated.append(metadata.findtext(".//DisplaySetting/Channels/Channel/Gamma"))
    gamma = next(filter(None, map(number, stated)), 1)
    return round(gamma, 3) if 0.2 <= gamma < 1 else 1


def _tone_curve(czi: CziFile, subblocks: Sequence[Subblock], gamma: float) -> Pixels | None:
    """The 8-bit value of each stored one; None where they are the same."""
    values, bits = 256, 8
    if subblocks[0].dtype.itemsize == 2:
        pictures: list[NDArray[Any]] = []
        for subblock in subblocks[:: len(subblocks) // 4 + 1]:
            with suppress(TileError, *DECODE_ERRORS):
                pictures.append(czi.decode(subblock))
        values, bits = 65536, used_bits(pictures)
    elif gamma == 1:
        return None
    return np.asarray(np.rint(255 * np.minimum(np.arange(values) / (2**bits - 1), 1) ** gamma), np.uint8)


def _decode(czi: CziFile, curve: Pixels | None, subblock: Subblock) -> Pixels:
    samples = czi.decode(subblock)
    return samples if curve is None else curve.take(samples)
