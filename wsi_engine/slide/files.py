"""Finding a slide's files, and reading them from many threads, on a disk or remote."""

import os
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from wsi_engine.common.remote.file import RemoteFile
from wsi_engine.common.remote.path import RemotePath
from wsi_engine.slide.base import TileError

HAMAMATSU_SUFFIXES = (".vms", ".vmu")
_MAX_INDEX_BYTES = 1 << 20


class SharedFile:
    """An open file that many threads read from."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._remote = file if isinstance(file, RemoteFile) else None
        self.is_remote = self._remote is not None
        self.size = self._remote.size if self._remote else os.fstat(file.fileno()).st_size

    def prefetch(self, spans: Iterable[tuple[int, int]]) -> None:
        """The bytes at each (offset, count) will be read soon."""
        if self._remote:
            self._remote.prefetch(spans)

    def read(self, offset: int, count: int) -> bytes:
        """Raises TileError for bytes that the file does not have."""
        if not count:
            return b""
        if not (offset > 0 and 0 < count <= self.size - offset):
            raise TileError("a tile lies past the end of the file")
        if self._remote:
            return self._remote.read_at(offset, count)
        if sys.platform != "win32":  # one call, and threads do not queue behind a slow share
            return os.pread(self._file.fileno(), count, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.read(count)


def is_folder(path: Path) -> bool:
    """False where pathlib raises, as inside a folder that we may not enter."""
    return path.is_dir() if isinstance(path, RemotePath) else os.path.isdir(path)  # noqa: PTH112


def is_file(path: Path) -> bool:
    return path.is_file() if isinstance(path, RemotePath) else os.path.isfile(path)  # noqa: PTH113


def is_zarr(path: Path) -> bool:
    return is_folder(path) and any(is_file(path / name) for name in (".zgroup", ".zarray", "zarr.json"))


def companions(path: Path) -> list[Path]:
    """The data files of a MIRAX or Hamamatsu slide, whose own file is only an index, and those of a Zarr."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".mrxs":
            return sorted(path.with_suffix("").iterdir())
        if is_zarr(path):
            if isinstance(path, RemotePath):
                return sorted((path.files_below() or {}).values())
            return sorted(Path(folder, name) for folder, _, names in os.walk(path) for name in names)
        if suffix in HAMAMATSU_SUFFIXES and path.is_file() and path.stat().st_size < _MAX_INDEX_BYTES:
            lines = path.read_bytes().decode(errors="replace").splitlines()
            values = (line.partition("=")[2].strip() for line in lines)
            return [path.parent / value for value in values if value.lower().endswith((".jpg", ".ngr", ".opt"))]
    except OSError:
        pass  # opening the slide says what is wrong
    return []
