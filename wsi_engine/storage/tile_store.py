"""`tiles.ome.zarr`: a slide's prepared pixels as one sparse, lossless image.

Beside the image lie the survey, a checksum for each chunk, and the manifest, which is written last. Zarr reads a
missing chunk as its fill value; the checksums are why a lost chunk is never taken for glass.
"""

import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, cast

import cv2
import numpy as np
import zarr
from pydantic import BaseModel

from wsi_engine.analysis.survey import Survey
from wsi_engine.common.arrays import Mask, Pixels
from wsi_engine.common.files import UNREADABLE, atomic, write_text
from wsi_engine.common.names import STORE_CHECKSUMS, STORE_MANIFEST, STORE_SURVEY
from wsi_engine.errors import SlideError, explain
from wsi_engine.geometry.grid import Frame
from wsi_engine.outputs.ome_zarr import create_image
from wsi_engine.stain import StainSpec
from wsi_engine.summary import Text

_NOT_STORED = -1
_CHANNELS = {"Red": (255, 0, 0), "Green": (0, 255, 0), "Blue": (0, 0, 255)}
_TILE_AGAIN = "Make it again with `wsi-engine tile`."


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    slide: Text
    key: str
    """A hash of the slide's files and of the settings that made the store."""
    mpp: float
    chunk_px: tuple[int, int]
    stain: StainSpec
    chunks: int


def create_store(path: Path, frame: Frame, chunk_px: tuple[int, int]) -> None:
    rows, columns = frame.lattice_shape(chunk_px)
    pixel_um = (frame.mpp_x * frame.step_x, frame.mpp_y * frame.step_y)
    create_image(path, _CHANNELS, [(columns * chunk_px[0], rows * chunk_px[1])], chunk_px, pixel_um, np.uint8(255))


def write_chunks(path: Path, chunks: Mapping[tuple[int, int], Pixels]) -> list[tuple[int, int, int]]:
    """Store chunks by (column, row), and give each one's column, row and checksum."""
    array = zarr.open_array(path / "0", mode="r+", zarr_format=2).with_config({"write_empty_chunks": True})
    written = []
    for (column, row), pixels in chunks.items():
        planes = np.stack(cv2.split(pixels))
        array.blocks[0, row, column] = planes
        written.append((column, row, zlib.crc32(planes.data)))
    return written


def finish_store(path: Path, manifest: Manifest, survey: Survey, written: list[tuple[int, int, int]]) -> None:
    checksums = np.full(survey.facts.frame.lattice_shape(manifest.chunk_px), _NOT_STORED, np.int64)
    for column, row, checksum in written:
        checksums[row, column] = checksum
    with atomic(path / STORE_CHECKSUMS) as temporary:
        np.save(temporary, checksums)
    survey.save(path / STORE_SURVEY)
    write_text(path / STORE_MANIFEST, json.dumps(manifest.model_dump(), indent=2))


def open_store(path: Path) -> tuple[Manifest, Survey, Mask]:
    """A whole store's manifest and survey, and which chunks it holds. Raises SlideError for any other."""
    if not (path / STORE_MANIFEST).exists():
        raise SlideError(f"{path}: this tile store is unfinished: it has no manifest. {_TILE_AGAIN}")
    try:
        manifest = Manifest.model_validate(json.loads((path / STORE_MANIFEST).read_bytes()))
        survey, stored = Survey.load(path / STORE_SURVEY), np.load(path / STORE_CHECKSUMS) != _NOT_STORED
        if stored.shape != survey.facts.frame.lattice_shape(manifest.chunk_px):
            raise ValueError("its survey is of another slide")
    except UNREADABLE as error:
        raise SlideError(
            f"{path}: this tile store is damaged, or of a later release ({explain(error)}). {_TILE_AGAIN}"
        ) from error
    present = sum((path / "0" / "0" / str(row) / str(column)).is_file() for row, column in np.argwhere(stored).tolist())
    if present != manifest.chunks:
        raise SlideError(
            f"{path}: this tile store has lost {manifest.chunks - present} of its {manifest.chunks} chunks. "
            f"{_TILE_AGAIN}"
        )
    return manifest, survey, stored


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
