"""Telling the files that a run wrote from those that a person has edited or added, which are never thrown away."""

import json
import logging
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from wsi_engine.common.files import UNREADABLE
from wsi_engine.common.names import CHANGED

_log = logging.getLogger(__name__)


def checksum(path: Path) -> int:
    """Of a file, or of the names and content of all the files in a folder."""
    if path.is_dir():
        return zlib.crc32(ascii([(child.name, checksum(child)) for child in sorted(path.iterdir())]).encode())
    total = 0
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            total = zlib.crc32(piece, total)
    return total


def read_checksums(record: Path) -> dict[str, list[int]]:
    """The checksums that each file may have if it is as we wrote it. Without a record, no file is known to be."""
    with suppress(*UNREADABLE, TypeError, AttributeError):
        return {name: list(known) for name, known in json.loads(record.read_bytes()).items()}
    return {}


def is_edited(path: Path, known: dict[str, list[int]]) -> bool:
    return path.exists() and checksum(path) not in known.get(path.name, ())


def keep_edited(paths: Iterable[Path], known: dict[str, list[int]], folder: Path) -> None:
    """Move those that are not as we wrote them to `changed/` in this folder, and say so."""
    for path in paths:
        if is_edited(path, known):
            kept = unused_path(folder / CHANGED, path)
            path.rename(kept)
            _log.warning("%s is not as it was written, so it is kept as %s", folder / path.name, kept)


def unused_path(folder: Path, path: Path) -> Path:
    """A place in `folder` for this file, named after the time at which it was last changed."""
    folder.mkdir(exist_ok=True)
    when = time.strftime("%Y-%m-%d-%H%M%S", time.localtime(path.stat().st_mtime))
    place, number = folder / f"{when}-{path.name}", 1
    while place.exists():
        number += 1
        place = folder / f"{when}-{number}-{path.name}"
    return place
