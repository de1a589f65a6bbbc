"""Scanners' own formats, through OpenSlide."""

import math
import os
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import openslide

from wsi_engine.common.arrays import Pixels
from wsi_engine.errors import SlideError, TransientError, explain
from wsi_engine.geometry.grid import Box
from wsi_engine.slide.base import (
    COPY_AGAIN,
    Level,
    SlideInfo,
    TileError,
    check_size,
    downsamples,
    not_brightfield,
)
from wsi_engine.slide.colour import to_rgb
from wsi_engine.slide.formats.direct import StoredImage
from wsi_engine.slide.local_copies import described_copy
from wsi_engine.slide.scale import number, pair

_CACHE_BYTES = 48 << 20
_TILE_PX = 512
_MAX_FAILURES = 2000
"""Each costs a new handle, so a file that is damaged throughout would take hours to give nothing."""


def vendor_of(path: Path) -> str | None:
    with described_copy(path) as copy:
        return openslide.OpenSlide.detect_format(copy)


class OpenSlideReader:
    """After one error an OpenSlide handle fails for good, so each read has one to itself, and drops it on error."""

    def __init__(self, path: Path, local: Path | None = None) -> None:
        """`local` is a copy of a remote slide."""
        self.files = ExitStack()
        """Closed with the reader."""
        self._path, self.local = path, local or path
        self._cache = openslide.OpenSlideCache(_CACHE_BYTES)
        self._failures = 0
        self.stored: dict[int, StoredImage] = {}
        """Levels whose bytes we can see, to refuse damaged tiles that OpenSlide would decode."""
        _refuse_pipes(local or path)
        slide = self._open()
        self._idle = deque([slide])
        self._downsamples = slide.level_downsamples
        self.properties = dict(slide.properties)
        self.info = self._describe(slide)

    def _open(self) -> openslide.OpenSlide:
        slide = openslide.OpenSlide(self.local)
        slide.set_cache(self._cache)
        return slide

    def _number(self, name: str) -> float | None:
        return number(self.properties.get(f"openslide.{name}"))

    def _describe(self, slide: openslide.OpenSlide) -> SlideInfo:
        path, size_px = self._path, slide.dimensions
        if "FLUORESCENCE" in self.properties.get("mirax.GENERAL.SLIDE_TYPE", ""):
            raise not_brightfield(path, "it is a fluorescence scan")
        left, top = (int(self._number(f"bounds-{axis}") or 0) for axis in "xy")
        width = int(self._number("bounds-width") or size_px[0])
        height = int(self._number("bounds-height") or size_px[1])
        bounds = Box(left, top, left + width, top + height)
        check_size(path, bounds.width, bounds.height, tiled=True)
        levels = []
        for index, level_px in enumerate(slide.level_dimensions):
            tile_px = [int(self._number(f"level[{index}].tile-{side}") or 0) for side in ("width", "height")]
            width, height = tile_px if min(tile_px) >= 128 and max(tile_px) <= 2048 else (_TILE_PX, _TILE_PX)
            if min(level_px) > 0:
                levels.append(Level(*level_px, *downsamples(size_px, level_px), width, height, stored=index))
        mpp = pair(self._number("mpp-x"), self._number("mpp-y"))
        vendor = self.properties["openslide.vendor"]
        return SlideInfo(path, vendor, "openslide", tuple(levels), bounds, mpp, self._number("objective-power"))

    def read_tile(self, level: Level, column: int, row: int) -> Pixels | None:
        box, downsample = level.tile_box(column, row), self._downsamples[level.stored]
        # Rounded up, so that the tile before, which may be damaged, is not touched.
        corner = (math.ceil(box.left * downsample), math.ceil(box.top * downsample))
        if (image := self.stored.get(level.stored)) and not any(image.segments(row * image.columns + column)):
            return None
        slide = self._take()
        try:
            region = slide.read_region(corner, level.stored, (box.width, box.height))
        except openslide.OpenSlideError as error:
            slide.close()
            self._idle.append(self._take())  # if even that fails, the disk is at fault and not the tile
            self._failures += 1
            if self._failures > _MAX_FAILURES:
                raise SlideError(f"{self._path}: is damaged throughout ({explain(error)}). {COPY_AGAIN}") from error
            raise TileError(explain(error)) from error
        self._idle.append(slide)
        return to_rgb(np.asarray(region)) if region.getbbox() else None

    def _take(self) -> openslide.OpenSlide:
        with suppress(IndexError):
            return self._idle.pop()
        try:
            return self._open()
        except openslide.OpenSlideError as error:
            raise TransientError(f"{self._path}: can no longer be opened. Check the disk, and run again.") from error

    def close(self) -> None:
        self.files.close()
        while self._idle:
            self._idle.pop().close()


def _refuse_pipes(path: Path) -> None:
    """OpenSlide would wait for ever on a pipe among the data files that an index names."""
    folder = {".mrxs": path.with_suffix(""), ".vms": path.parent, ".vmu": path.parent}.get(path.suffix.lower())
    for part in folder.iterdir() if folder else ():
        if part.is_fifo() and (folder != path.parent or os.fsencode(part.name) in path.read_bytes()):
            raise SlideError(f"{path}: its part {part.name} is a pipe, not a file. {COPY_AGAIN}")
