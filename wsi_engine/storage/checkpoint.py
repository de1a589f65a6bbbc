"""`predictions.zarr`: what a model gave for each tile or cell. Blocks write into it, so it is also the checkpoint."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from pydantic import BaseModel

from wsi_engine.common.arrays import Indices, Mask, group_by
from wsi_engine.common.files import UNREADABLE, remove
from wsi_engine.slide.mosaic import Losses

_CHUNK_VALUES = 1 << 18
_SAVE_EVERY_S = 0.5
"""Saving after each block would slow small slides; a kill loses no more finished work than this."""


class _Attributes(BaseModel):
    key: str
    """A hash of all that the values depend on."""
    backends: frozenset[str] = frozenset()
    losses: Losses = Losses()


class Checkpoint:
    """A Zarr array of (rows, columns, channels), which is NaN where there is no value yet. For one thread."""

    def __init__(self, path: Path, key: str, shape: tuple[int, int, int], dtype: DTypeLike = np.float32) -> None:
        """Open the array at `path` if it can be resumed under this key, and else start a new one."""
        import zarr
        from zarr.codecs import ZstdCodec

        self.path = path
        if attributes := resumable(path, key):
            self._array = zarr.open_array(path, mode="r+")
        else:
            remove(path)
            attributes, side = _Attributes(key=key), math.isqrt(_CHUNK_VALUES // shape[2])
            self._array = zarr.create_array(
                path,
                shape=shape,
                chunks=(min(side, shape[0]), min(side, shape[1]), shape[2]),
                dtype=np.dtype(dtype),
                fill_value=np.nan,
                compressors=ZstdCodec(level=1, checksum=True),
                attributes=attributes.model_dump(mode="json"),
                dimension_names=("row", "column", "channel"),
            )
        self._attributes = attributes
        self._unsaved: list[tuple[Indices, NDArray[Any], Losses, str | None]] = []
        self._saved_at = time.monotonic()

    @property
    def losses(self) -> Losses:
        """What reading the pixels of the saved values found wrong."""
        return self._attributes.losses

    @property
    def backends(self) -> frozenset[str]:
        return self._attributes.backends

    def missing(self, tiles: Indices) -> Mask:
        """Which of these (row, column) pairs have no value yet. A damaged chunk is discarded."""
        missing = np.ones(len(tiles), bool)
        for chunk, positions, inside in self._by_chunk(tiles):
            if (file := self.path / self._array.metadata.encode_chunk_key((*chunk, 0))).exists():
                try:
                    missing[positions] = np.isnan(self._chunk(chunk)[inside][:, 0])
                except (ValueError, RuntimeError):
                    file.unlink()
        return missing

    def read(self, tiles: Indices) -> NDArray[Any]:
        """The saved values of these (row, column) pairs, as (tiles, channels)."""
        values = np.empty((len(tiles), self._array.shape[2]), self._array.dtype)
        for chunk, positions, inside in self._by_chunk(tiles):
            values[positions] = self._chunk(chunk)[inside]
        if np.isnan(values).any():  # Zarr reads a missing chunk as its fill value
            raise OSError(f"{self.path} has lost a part")
        return values

    def add(self, tiles: Indices, values: NDArray[Any], losses: Losses, backend: str | None) -> None:
        self._unsaved.append((tiles, values, losses, backend))
        if time.monotonic() >= self._saved_at + _SAVE_EVERY_S:
            self.save()

    def save(self) -> None:
        if not self._unsaved:
            return
        tiles, values, losses, backends = zip(*self._unsaved, strict=True)
        self._unsaved = []
        attributes = _Attributes(
            key=self._attributes.key,
            backends=self.backends.union(filter(None, backends)),
            losses=Losses.union([self.losses, *losses]),
        )
        if attributes != self._attributes:  # before the values, so that none is ever kept without its damage
            self._array.update_attributes(attributes.model_dump(mode="json"))
            self._attributes = attributes
        joined = np.concatenate(values)
        for chunk, positions, inside in self._by_chunk(np.concatenate(tiles)):
            content = self._chunk(chunk)
            content[inside] = joined[positions]
            self._array.blocks[chunk] = content
        self._saved_at = time.monotonic()

    def _chunk(self, chunk: tuple[int, int]) -> NDArray[Any]:
        return np.asarray(self._array.blocks[chunk])

    def _by_chunk(self, tiles: Indices) -> Iterator[tuple[tuple[int, int], Indices, tuple[Indices, ...]]]:
        """Each chunk that holds some of the tiles, their positions in `tiles`, and their places in the chunk."""
        chunks, places = np.divmod(tiles, self._array.chunks[:2])
        for positions in group_by(chunks):
            row, column = chunks[positions[0]].tolist()
            yield (row, column), positions, tuple(places[positions].T)


def resumable(path: Path, key: str) -> _Attributes | None:
    """None for another key, or for work that met damage: a share that dropped out for a moment looks the same."""
    import zarr

    with suppress(*UNREADABLE, TypeError):
        if path.exists():
            attributes = _Attributes.model_validate(dict(zarr.open_array(path, mode="r").attrs))
            if attributes.key == key and not attributes.losses.findings:
                return attributes
    return None
