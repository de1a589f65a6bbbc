"""The files of a Zarr, on a disk or remote."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.core.buffer import Buffer, BufferPrototype, default_buffer_prototype
from zarr.storage import MemoryStore, StorePath

from wsi_engine.common.remote.calls import POOL
from wsi_engine.common.remote.file import RemoteFile
from wsi_engine.common.remote.path import RemotePath


class RemoteZarr(MemoryStore):
    """Zarr's own remote stores take some faults for a missing chunk, and that would be read as glass."""

    def __init__(self, root: RemotePath) -> None:
        super().__init__(read_only=True)
        listed = root.files_below()
        self._root, self._is_listed, self._files = root, listed is not None, listed or {}

    def file(self, key: str) -> RemotePath | None:
        if not self._is_listed and key not in self._files:
            self._files[key] = self._root / key
        file = self._files.get(key)
        return file if file and file.entry else None

    def prefetch(self, keys: Sequence[str]) -> None:
        for file in filter(None, map(self.file, keys)):
            with file.open() as opened:
                if isinstance(opened, RemoteFile):
                    opened.prefetch([(0, opened.size)])

    def sizes(self, keys: Sequence[str]) -> list[int]:
        files = map(self.file, keys) if self._is_listed else POOL.map(self.file, keys)
        return [file.entry.size if file and file.entry else 0 for file in files]

    async def get(
        self, key: str, prototype: BufferPrototype | None = None, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        content = await asyncio.to_thread(self._read, key, byte_range)
        return None if content is None else (prototype or default_buffer_prototype()).buffer.from_bytes(content)

    def _read(self, key: str, wanted: ByteRequest | None) -> bytes | None:
        if not (file := self.file(key)):
            return None
        with file.open() as opened:
            if isinstance(wanted, RangeByteRequest):
                opened.seek(wanted.start)
                return bytes(opened.read(wanted.end - wanted.start))
            if isinstance(wanted, OffsetByteRequest):
                opened.seek(wanted.offset)
            elif isinstance(wanted, SuffixByteRequest):
                opened.seek(max(0, opened.seek(0, os.SEEK_END) - wanted.suffix))
            return bytes(opened.read())


def file_sizes(path: Path, array: StorePath, keys: Sequence[str]) -> list[int]:
    """Of these files of an array in the Zarr at `path`; 0 for one that is not there."""
    if isinstance(array.store, RemoteZarr):
        return array.store.sizes([f"{array.path}/{key}" for key in keys])
    sizes, folder = [0] * len(keys), str(path / array.path)
    for index, key in enumerate(keys):
        with suppress(FileNotFoundError):
            sizes[index] = os.stat(f"{folder}/{key}").st_size  # noqa: PTH116 (pathlib takes five times as long)
    return sizes
