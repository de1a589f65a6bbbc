"""Telling whether a slide's files still hold what they did, when their sizes and times say so."""

import uuid
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from wsi_engine.common.remote.path import RemotePath
from wsi_engine.common.text import digest

_BUDGET_BYTES = 32 << 20
_PIECES = 128


def file_status(files: Sequence[Path]) -> str:
    """Changes with every write, even one that restores the time; but also with permissions, links and backups."""
    facts = []
    for file in files:
        with suppress(OSError):
            stat = file.stat()
            facts.append((file.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return digest(facts)


def fingerprint(files: Sequence[Path]) -> str:
    """A checksum of the content: of all of it up to 32 MiB, and beyond that of as much, spread evenly.

    That of remote files is of their ETags.
    """
    if isinstance(first := files[0], RemotePath):
        # A web server does not tell whether a Zarr's chunks have changed, so its result is never taken as finished.
        return uuid.uuid4().hex if first.address.is_web and first.is_dir() else file_status(files)
    sizes = {file: file.stat().st_size for file in files if file.is_file()}
    total, checksum = sum(sizes.values()), 0
    for file, size in sizes.items():
        step = size // _PIECES + 1
        with suppress(PermissionError), file.open("rb") as opened:  # opening the slide says what is wrong
            for start in range(0, size, step):
                opened.seek(start)
                checksum = zlib.crc32(opened.read(min(step, step * _BUDGET_BYTES // total + 1)), checksum)
    return f"{total}-{checksum:08x}"
