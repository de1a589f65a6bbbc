"""The work on one block of neighbouring tiles: `prepare` its pixels, then `score` them.

Pixels are made in *chunks*: squares of one slide-wide lattice, each resampled from its own window of the slide. A
chunk is the same whichever block asks for it, so results cannot depend on blocks, workers or scheduler.
"""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wsi_engine.backends import open_backend
from wsi_engine.common.arrays import Floats, Pixels, Rgb
from wsi_engine.errors import ModelError, SlideError, TransientError, explain
from wsi_engine.geometry.grid import Box, Frame, square
from wsi_engine.options import BackendName
from wsi_engine.slide.mosaic import Losses, Mosaic, filled
from wsi_engine.slide.shared import shared_reader
from wsi_engine.stain import StainFit


@dataclass(frozen=True)
class Job:
    """What a worker needs to know of a slide. It travels with every task, so it is small."""

    path: Path
    stamp: str
    size_bytes: int
    frame: Frame
    chunk_px: tuple[int, int]
    glass_rgb: Rgb
    stain_fit: StainFit
    model: str
    model_sha256: str
    backend: BackendName
    store: Path | None = None
    """Where prepared chunks are read from, in place of the slide."""
    linger_s: float = 0
    """How long the slide stays open after a block, for the next."""


@dataclass(frozen=True)
class Block:
    index: int
    tiles: tuple[Box, ...]
    """In model pixels."""

    def chunks(self, chunk_px: tuple[int, int]) -> list[tuple[int, int]]:
        """The (column, row) of each chunk that its tiles touch, row by row."""
        return sorted(
            {chunk for tile in self.tiles for chunk in tile.squares(*chunk_px)}, key=lambda chunk: chunk[::-1]
        )


@dataclass(frozen=True)
class Prepared:
    block: Block
    chunks: dict[tuple[int, int], Pixels]
    losses: Losses
    seconds: float


@dataclass(frozen=True)
class Scored:
    index: int
    probabilities: Floats
    losses: Losses
    backend: str
    seconds: tuple[float, float] = (0, 0)
    """That one thread spent preparing and scoring."""


def prepare(job: Job, block: Block) -> Prepared:
    """Read, resample and normalise the block's chunks, decoding each stored tile once."""
    started = time.perf_counter()
    rows, columns = job.frame.lattice_shape(job.chunk_px)
    with _chunk_source(job) as (read, losses):
        chunks = {
            (column, row): read(column, row)
            if column < columns and row < rows
            else job.stain_fit.apply(filled(*job.chunk_px, job.glass_rgb))
            for column, row in block.chunks(job.chunk_px)
        }
        return Prepared(block, chunks, losses(), time.perf_counter() - started)


def score(job: Job, prepared: Prepared) -> Scored:
    backend = open_backend(job.model, job.model_sha256, job.backend).backend
    started = time.perf_counter()
    probabilities = backend.predict(cut_tiles(job, prepared))
    if not (probabilities.min() >= -1e-3 and np.abs(probabilities.sum(axis=1) - 1).max() < 0.02):
        raise ModelError(
            f"{job.model}: gave values that are not probabilities on {job.path}. Its graph must end in a softmax."
        )
    seconds = (prepared.seconds, time.perf_counter() - started)
    return Scored(prepared.block.index, probabilities, prepared.losses, backend.name, seconds)


def cut_tiles(job: Job, prepared: Prepared) -> list[Pixels]:
    places = {square(*chunk, *job.chunk_px): pixels for chunk, pixels in prepared.chunks.items()}
    if all(tile in places for tile in prepared.block.tiles):
        return [places[tile] for tile in prepared.block.tiles]
    lefts, tops, rights, bottoms = zip(*places, strict=True)
    whole = Box(min(lefts), min(tops), max(rights), max(bottoms))
    canvas = np.empty((whole.height, whole.width, 3), np.uint8)
    for box, pixels in places.items():
        canvas[box.within(whole)] = pixels
    return [canvas[tile.within(whole)] for tile in prepared.block.tiles]


@contextmanager
def _chunk_source(job: Job) -> Iterator[tuple[Callable[[int, int], Pixels], Callable[[], Losses]]]:
    path = job.store or job.path
    if not os.access(path, os.R_OK) or (not job.store and path.stat().st_size != job.size_bytes):
        raise SlideError(
            f"{path}: is missing or has changed, as the worker on {socket.gethostname()} sees it. "
            "Every worker must see the same file under the same path: put it on shared storage."
        )
    try:
        if job.store:
            from wsi_engine.storage.tile_store import chunk_reader

            yield chunk_reader(job.store), Losses
        else:
            with shared_reader(job.path, job.stamp, job.linger_s) as reader:
                mosaic = Mosaic(reader, job.glass_rgb)

                def read(column: int, row: int) -> Pixels:
                    return job.stain_fit.apply(mosaic.read(job.frame, square(column, row, *job.chunk_px)))

                yield read, lambda: mosaic.losses
    except OSError as error:
        raise TransientError(f"{path}: cannot be read ({explain(error)}). Check the disk, and run again.") from error
