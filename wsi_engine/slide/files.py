"""The one place where our own readers open a slide's files."""

import os
import sys
import threading
from pathlib import Path
from typing import BinaryIO

from wsi_engine.slide.base import TileError


def open_file(path: Path) -> BinaryIO:
    return path.open("rb")


class SharedFile:
    """An open file that many threads read from."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._lock = threading.Lock()
        self.size = os.fstat(file.fileno()).st_size

    def read(self, offset: int, count: int) -> bytes:
        """Raises TileError for bytes that the file does not have."""
        if not count:
            return b""
        if not (offset > 0 and 0 < count <= self.size - offset):
            raise TileError("a tile lies past the end of the file")
        if sys.platform != "win32":  # one call, and threads do not queue behind a slow share
            return os.pread(self._file.fileno(), count, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.read(count)
