"""`tiles.ome.zarr`: a slide's prepared pixels as one sparse, lossless image.

Beside the image lie the survey, a checksum for each chunk, and the manifest, which is written last. Zarr reads a
missing chunk as its fill value; the checksums are why a lost chunk is never taken for glass.
"""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, cast

import cv2
import numpy as np
import zarr
from numpy.typing import NDArray
from pydantic import BaseModel

from wsi_engine.analysis.survey import Survey
from wsi_engine.common.arrays import Indices, Mask, Pixels
from wsi_engine.common.files import UNREADABLE, atomic, write_text
from wsi_engine.common.names import STORE_CHECKSUMS, STORE_MANIFEST, SURVEY
from wsi_engine.errors import SlideError, explain
from wsi_engine.geometry.grid import Frame
from wsi_engine.outputs.ome_zarr import create_image
from wsi_engine.stain import StainFit, StainSpec
from wsi_engine.summary import Text

_NOT_STORED = -1
_CHANNELS = {"Red": (255, 0, 0), "Green": (0, 255, 0), "Blue": (0, 0, 255)}
_TILE_AGAIN = "Make it again with `wsi-engine tile`."


class Manifest(BaseModel):
    format_version: Literal[2] = 2
    slide: Text
    key: str
    """A hash of the slide's files and of the settings that made the store."""
    mpp: float
    frame: Frame
    chunk_px: tuple[int, int]
    stain: StainSpec
    stain_fit: StainFit
    chunks: int


def create_store(path: Path, frame: Frame, chunk_px: tuple[int, int]) -> None:
    rows, columns = frame.lattice_shape(chunk_px)
    pixel_um = (frame.mpp_x * frame.step_x, frame.mpp_y * frame.step_y)
    create_image(path, _CHANNELS, [(columns * chunk_px[0], rows * chunk_px[1])], chunk_px, pixel_um, np.uint8(255))


def write_chunks(path: Path, chunks: Mapping[tuple[int, int], Pixels]) -> list[int]:
    """Store chunks by (column, row), and give their checksums, row by row."""
    if not path.is_dir():
        raise SlideError(
            f"{path}: a worker cannot see this folder. Put the output folder on storage that all workers share."
        )
    array = zarr.open_array(path / "0", mode="r+", zarr_format=2).with_config({"write_empty_chunks": True})
    written = []
    for column, row in sorted(chunks, key=lambda chunk: chunk[::-1]):
        planes = np.stack(cv2.split(chunks[column, row]))
        array.blocks[0, row, column] = planes
        written.append(zlib.crc32(planes.data))
    return written


def finish_store(path: Path, manifest: Manifest, survey: Survey, chunks: Indices, written: NDArray[Any]) -> None:
    """`written` holds the checksum of each of the `chunks`, which are (row, column) pairs."""
    checksums = np.full(manifest.frame.lattice_shape(manifest.chunk_px), _NOT_STORED, np.int64)
    checksums[tuple(chunks.T)] = written
    with atomic(path / STORE_CHECKSUMS) as temporary:
        np.save(temporary, checksums)
    survey.save(path / SURVEY)
    write_text(path / STORE_MANIFEST, json.dumps(manifest.model_dump(), indent=2))


def load_survey(path: Path) -> Survey:
    with _reading(path):
        survey = Survey.load(path / SURVEY)
        if survey.facts.frame.bounds != _read_manifest(path).frame.bounds:
            raise ValueError("its survey is of another slide")
        return survey


def open_store(path: Path) -> tuple[Manifest, Mask]:
    """A whole store's manifest, and which chunks it holds. Raises SlideError for any other."""
    with _reading(path):
        manifest, stored = _read_manifest(path), np.load(path / STORE_CHECKSUMS) != _NOT_STORED
        if stored.shape != manifest.frame.lattice_shape(manifest.chunk_px):
            raise ValueError("its checksums are of another slide")
    present = sum((path / "0" / "0" / str(row) / str(column)).is_file() for row, column in np.argwhere(stored).tolist())
    if present != manifest.chunks:
        raise SlideError(
            f"{path}: this tile store has lost {manifest.chunks - present} of its {manifest.chunks} chunks. "
            f"{_TILE_AGAIN}"
        )
    return manifest, stored


def _read_manifest(path: Path) -> Manifest:
    content = json.loads((path / STORE_MANIFEST).read_bytes())
    if isinstance(content, dict) and content.get("format_version") == 1:  # which kept these two in its survey
        with np.load(path / SURVEY) as survey:
            facts = json.loads(survey["facts"].tobytes())
        content |= {"format_version": 2, "frame": facts["frame"], "stain_fit": facts["stain_fit"]}
    return Manifest.model_validate(content)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    if not (path / STORE_MANIFEST).exists():
        raise SlideError(f"{path}: this tile store is unfinished: it has no manifest. {_TILE_AGAIN}")
    try:
        yield
    except UNREADABLE as error:
        raise SlideError(
            f"{path}: this tile store is damaged, or of a later release ({explain(error)}). {_TILE_AGAIN}"
        ) from error


def chunk_reader(path: Path) -> Callable[[int, int], Pixels]:
    """A function that gives the chunk at (column, row), exactly as it was written."""
    damaged = SlideError(f"{path}: this tile store has a lost or damaged chunk. {_TILE_AGAIN}")
    try:
        array = zarr.open_array(path / "0", mode="r", zarr_format=2)
        checksums = np.load(path / STORE_CHECKSUMS, mmap_mode="r")
    except UNREADABLE as error:
        raise damaged from error

    def read(column: int, row: int) -> Pixels:
        try:
            planes = np.ascontiguousarray(array.blocks[0, row, column])
        except (ValueError, RuntimeError) as error:
            raise damaged from error
        if zlib.crc32(planes.data) != checksums[row, column]:
            raise damaged
        return cast(Pixels, cv2.merge(list(planes)))

    return read
