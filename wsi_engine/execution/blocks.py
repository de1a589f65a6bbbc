"""The work on one block of neighbouring tiles: `prepare` its pixels, then `finish` them by predicting or storing.

Pixels are made in *chunks*: squares of one slide-wide lattice, each resampled from its own window of the slide. A
chunk is the same whichever block asks for it, so results cannot depend on blocks, workers or scheduler.
"""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsi_engine.backends import open_backend
from wsi_engine.common.arrays import Floats, Indices, Pixels, Rgb
from wsi_engine.common.remote.path import RemotePath
from wsi_engine.errors import ModelError, SlideError, TransientError, explain
from wsi_engine.geometry.grid import Box, Frame, square
from wsi_engine.options import BackendName
from wsi_engine.slide.mosaic import Losses, Mosaic, filled
from wsi_engine.slide.shared import shared_reader
from wsi_engine.stain import StainFit

Chunks = dict[tuple[int, int], Pixels]
"""By (column, row)."""


@dataclass(frozen=True)
class SlideFile:
    """What a worker needs to open a slide, and to know that it is the same one."""

    path: Path
    stamp: str
    size_bytes: int
    scene: int | None = None
    linger_s: float = 0
    """How long the slide stays open after a block, for the next."""


@dataclass(frozen=True)
class Lattice:
    """How one model's pixels are made from a slide."""

    frame: Frame
    chunk_px: tuple[int, int]
    glass_rgb: Rgb
    stain_fit: StainFit
    store: Path | None = None
    """A tile store that holds them already."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.frame.lattice_shape(self.chunk_px)


@dataclass(frozen=True)
class ModelRef:
    """What a worker needs to load a model, and to check and crop its output."""

    name: str
    sha256: str
    gives_probabilities: bool
    margin_cells: int = 0


@dataclass(frozen=True)
class Part:
    """One model's share of a block."""

    target: ModelRef | Path
    """The model that predicts from the pixels, or the tile store that takes them."""
    lattice: Lattice
    boxes: Indices
    """The network's inputs, as left, top, right and bottom in model pixels."""
    chunks: tuple[tuple[int, int], ...]
    """The (column, row) of those to read. The rest of the boxes is filled with glass."""


@dataclass(frozen=True)
class Block:
    """A square of the slide, and one Dask task."""

    index: int
    slide: SlideFile
    parts: tuple[Part, ...]
    backend: BackendName = "onnx"

    @property
    def models(self) -> list[ModelRef]:
        return [part.target for part in self.parts if isinstance(part.target, ModelRef)]


@dataclass(frozen=True)
class Prepared:
    chunks: list[Chunks]
    """For each part."""
    losses: Losses
    seconds: float


@dataclass(frozen=True)
class Finished:
    index: int
    values: list[NDArray[Any]]
    """For each part, as (boxes, rows, columns, channels). Only a map has more than one row and column."""
    backends: list[str | None]
    losses: Losses
    seconds: tuple[float, float]
    """That one thread spent preparing and finishing."""


def prepare(block: Block) -> Prepared:
    """Read, resample and normalise the chunks of every part, decoding each stored tile once."""
    started, slide = time.perf_counter(), block.slide
    chunks: list[Chunks] = [{} for _ in block.parts]
    losses = Losses()
    try:
        with ExitStack() as opened:
            mosaic = None
            if not all(part.lattice.store for part in block.parts):
                _check_visible(slide.path, slide.size_bytes)
                reader = opened.enter_context(shared_reader(slide.path, slide.stamp, slide.scene, slide.linger_s))
                mosaic = Mosaic(reader, block.parts[0].lattice.glass_rgb)
                for part in block.parts:
                    if not part.lattice.store:
                        mosaic.prefetch(part.lattice.frame, (square(*at, *part.lattice.chunk_px) for at in part.chunks))
            stores = {part.lattice.store: _open_store(part.lattice.store) for part in block.parts if part.lattice.store}
            for _, number, chunk in sorted(_chunks_by_place(block)):
                lattice = block.parts[number].lattice
                if lattice.store:
                    chunks[number][chunk] = stores[lattice.store](*chunk)
                elif mosaic:
                    pixels = mosaic.read(lattice.frame, square(*chunk, *lattice.chunk_px))
                    chunks[number][chunk] = lattice.stain_fit.apply(pixels)
            if mosaic:
                losses = mosaic.losses
    except OSError as error:
        raise TransientError(
            f"{slide.path}: cannot be read ({explain(error)}). Check the disk, and run again."
        ) from error
    return Prepared(chunks, losses, time.perf_counter() - started)


def finish(block: Block, prepared: Prepared) -> Finished:
    """Give each model's predictions or, for a tile store, the checksums of the chunks that were written."""
    started = time.perf_counter()
    values: list[NDArray[Any]] = []
    backends: list[str | None] = []
    for part, chunks in zip(block.parts, prepared.chunks, strict=True):
        if isinstance(part.target, ModelRef):
            backend = open_backend(part.target.name, part.target.sha256, block.backend).backend
            values.append(_cells(backend.predict(_cut_tiles(part, chunks)), part.target, block.slide.path))
            backends.append(backend.name)
        else:
            from wsi_engine.storage.tile_store import write_chunks

            values.append(np.reshape(write_chunks(part.target, chunks), (-1, 1, 1, 1)))
            backends.append(None)
    return Finished(block.index, values, backends, prepared.losses, (prepared.seconds, time.perf_counter() - started))


def read_tiles(slide: SlideFile, part: Part) -> list[Pixels]:
    """The pixels of each of a part's boxes, as its network would get them."""
    return _cut_tiles(part, prepare(Block(0, slide, (part,))).chunks[0])


def _cut_tiles(part: Part, chunks: Chunks) -> list[Pixels]:
    lattice, boxes = part.lattice, [Box(*box) for box in part.boxes.tolist()]
    places = {square(*chunk, *lattice.chunk_px): pixels for chunk, pixels in chunks.items()}
    if all(box in places for box in boxes):
        return [places[box] for box in boxes]
    needed = {square(*chunk, *lattice.chunk_px) for box in boxes for chunk in box.squares(*lattice.chunk_px)}
    glass = lattice.stain_fit.apply(filled(*lattice.chunk_px, lattice.glass_rgb))
    lefts, tops, rights, bottoms = zip(*needed, strict=True)
    whole = Box(min(lefts), min(tops), max(rights), max(bottoms))
    canvas = np.empty((whole.height, whole.width, 3), np.uint8)
    for place in needed:
        canvas[place.within(whole)] = places.get(place, glass)
    return [canvas[box.within(whole)] for box in boxes]


def _cells(output: Floats, model: ModelRef, path: Path) -> Floats:
    """A network's output as (boxes, rows, columns, channels), checked, and without a map's margin."""
    if not np.isfinite(output).all():
        raise ModelError(f"{model.name}: gave values that are not finite numbers on {path}. Check its graph.")
    if model.gives_probabilities and not (output.min() >= -1e-3 and np.abs(output.sum(axis=-1) - 1).max() < 0.02):
        raise ModelError(
            f"{model.name}: gave values that are not probabilities on {path}. Its graph must end in a softmax."
        )
    if output.ndim == 2:
        return output[:, None, None]
    inner = slice(model.margin_cells, -model.margin_cells or None)
    return output[:, inner, inner]


def _chunks_by_place(block: Block) -> Iterator[tuple[tuple[float, float], int, tuple[int, int]]]:
    """Sorted by place, the parts take turns down the block, and so share the few decoded tiles that are cached."""
    for number, part in enumerate(block.parts):
        frame, (width, height) = part.lattice.frame, part.lattice.chunk_px
        for column, row in part.chunks:
            yield (row * height * frame.step_y, column * width * frame.step_x), number, (column, row)


def _open_store(path: Path) -> Callable[[int, int], Pixels]:
    from wsi_engine.storage.tile_store import chunk_reader

    _check_visible(path)
    return chunk_reader(path)


def _check_visible(path: Path, size_bytes: int | None = None) -> None:
    if isinstance(path, RemotePath):
        return  # each answer of its server is checked against its ETag
    if not os.access(path, os.R_OK) or size_bytes not in (None, path.stat().st_size):
        raise SlideError(
            f"{path}: is missing or has changed, as the worker on {socket.gethostname()} sees it. "
            "Every worker must see the same file under the same path: put it on shared storage."
        )
