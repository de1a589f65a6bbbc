"""The slide behind a stored result, read again at any detail."""

import json
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from wsi_engine.common.arrays import Pixels
from wsi_engine.common.files import UNREADABLE
from wsi_engine.common.names import STORE_MANIFEST
from wsi_engine.errors import SlideError, UsageError, explain
from wsi_engine.geometry.grid import Box, Frame, square
from wsi_engine.outputs.painting import mark_unreadable
from wsi_engine.slide.base import Reader, cheapest_level
from wsi_engine.slide.fingerprint import file_status, fingerprint
from wsi_engine.slide.mosaic import Mosaic
from wsi_engine.slide.shared import shared_reader
from wsi_engine.slide.sources import find_one
from wsi_engine.summary import Summary

TILE_PX = 256
_MAX_QUICK_SHRINK = 8.1
_RUN_AGAIN = "Put the slide back, or run it again from where it lies now."


class Detail:
    """Safe to share between threads. A *step* is the number of level-0 pixels in one pixel of a tile."""

    def __init__(self, summary: Summary, linger_s: float = 0) -> None:
        """Raises SlideError unless the slide is the one that was analysed. It stays open `linger_s` after a use."""
        if summary.geometry is None:
            raise SlideError(f"{summary.slide}: has no picture, since it is {summary.status}. Run it again.")
        self.frame = Frame(Box(*summary.geometry.bounds_px), *summary.geometry.mpp_xy, 1, 1)
        self._scene, self._linger_s = summary.scene and summary.scene - 1, linger_s
        try:
            source, was = find_one(summary.slide), summary.file
            files = source.files()
            if not source.path.exists():
                raise SlideError(f"{summary.slide}: is no longer there. {_RUN_AGAIN}")
            is_same = was is None or was.status == file_status(files) or was.fingerprint == fingerprint(files)
            if source.is_store:
                source = find_one(json.loads((source.path / STORE_MANIFEST).read_bytes())["slide"])
        except (UsageError, *UNREADABLE) as error:
            raise SlideError(f"{summary.slide}: cannot be found ({explain(error)}). {_RUN_AGAIN}") from error
        self.path: Path = source.path
        self._stamp = source.stamp()
        with self.opened() as reader:
            self._levels = reader.info.levels
            if not is_same or reader.info.bounds != self.frame.bounds:
                raise SlideError(f"{self.path}: has changed since it was analysed. Run it again.")

    def opened(self) -> AbstractContextManager[Reader]:
        return shared_reader(self.path, self._stamp, self._scene, self._linger_s)

    def quick_steps(self) -> list[int]:
        """The powers of two for which the file has a level near enough."""
        steps = [2**power for power in range(12)]
        return [
            step for step in steps if step / cheapest_level(self._levels, step, step).downsample_x <= _MAX_QUICK_SHRINK
        ]

    def tile(self, step: int, column: int, row: int) -> Pixels | None:
        """A square of `TILE_PX`, cut at the slide's edge; None beyond it."""
        frame = replace(self.frame, step_x=step, step_y=step)
        box = square(column, row, TILE_PX, TILE_PX).intersect(Box(0, 0, frame.width_px, frame.height_px))
        return None if box.is_empty else self.read(frame, box)

    def read(self, frame: Frame, box: Box) -> Pixels:
        """A box in the frame's pixels. What cannot be read is hatched."""
        with self.opened() as reader:
            mosaic = Mosaic(reader)
            pixels = mosaic.read(frame, box)
        mark_unreadable(
            pixels, box.scaled(frame.step_x, frame.step_y).moved(*frame.bounds[:2]), mosaic.losses.unreadable
        )
        return pixels
