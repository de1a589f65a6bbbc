"""Whole copies of remote files on this machine's disk. The least recently used go first, but never one in use."""

import math
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from wsi_engine.common.files import cache_folder, is_locked, remove
from wsi_engine.common.remote.address import Address
from wsi_engine.common.remote.calls import download
from wsi_engine.common.remote.client import Entry
from wsi_engine.common.text import digest
from wsi_engine.errors import TransientError, UsageError, explain

_LIMIT = "WSI_ENGINE_CACHE_GB"
_DEFAULT_GB = 20


@contextmanager
def copied(files: Mapping[str, tuple[Address, Entry]]) -> Iterator[Path]:
    """A folder that holds these versions of these files, under these relative names, until the block ends."""
    (first, _), size = next(iter(files.values())), sum(entry.size for _, entry in files.values())
    if size > (limit := _limit_bytes()):
        raise TransientError(
            f"{first}: must be downloaded whole, and its {size / 1e9:.3g} GB exceed the cache's {limit / 1e9:.3g}. "
            f"Raise {_LIMIT}."
        )
    root = cache_folder() / "slides"
    # The name holds the size, so that room is kept for a copy from before its first byte.
    place = root / f"{digest(files)[:32]}-{size}"
    with ExitStack() as using:
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            while not _admit(place, limit, using):
                time.sleep(0.2)
            with FileLock(place / "download.lock"):
                if not (place / "files").exists():
                    remove(place / "partial")
                    for name, (address, entry) in files.items():
                        (target := place / "partial" / name).parent.mkdir(parents=True, exist_ok=True)
                        download(address, entry, target)
                    (place / "partial").rename(place / "files")
        except OSError as error:
            raise TransientError(
                f"{first}: cannot be copied to {root} ({explain(error)}). Make room, or set WSI_ENGINE_CACHE."
            ) from error
        yield place / "files"


def _admit(place: Path, limit: float, using: ExitStack) -> bool:
    """Make room for a copy and mark it as in use, unless those in use leave none."""
    with FileLock(place.parent / "cache.lock"):
        others = sorted((each for each in place.parent.glob("*-*") if each != place), key=os.path.getmtime)
        excess = sum(map(_size, [place, *others])) - limit
        for other in others:
            if excess > 0 and not any(map(is_locked, other.glob("*.user"))):
                if (other / "files").exists():  # at once, so that half a copy never passes for a whole one
                    (other / "files").rename(other / "partial")
                remove(other)
                excess -= _size(other)
        if excess > 0 and not place.exists():
            return False
        place.mkdir(exist_ok=True)
        mark = place / f"{uuid.uuid4().hex}.user"
        using.callback(mark.unlink, missing_ok=True)
        using.enter_context(FileLock(mark, thread_local=False))
        return True


def _size(place: Path) -> int:
    return int(place.name.rpartition("-")[2])


def _limit_bytes() -> float:
    text = os.environ.get(_LIMIT) or _DEFAULT_GB
    try:
        if 0 <= float(text) < math.inf:
            return float(text) * 1e9
    except ValueError:
        pass
    raise UsageError(f"{_LIMIT}={text} is not a size. Give a number of gigabytes, such as {_DEFAULT_GB}.")
