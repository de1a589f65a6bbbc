"""Writing files so that a reader sees the old content or the new, never a part."""

import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from zipfile import BadZipFile

UNREADABLE = (OSError, ValueError, KeyError, EOFError, BadZipFile, zlib.error)
"""What reading one of our own JSON or NumPy files raises when it is missing, cut short or overwritten."""


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which replaces it if the block ends without error."""
    temporary = path.with_name(f".{uuid.uuid4().hex[:12]}.partial{path.suffix}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def remove(path: Path) -> None:
    """Remove a file or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def link_or_copy(source: Path, target: Path) -> None:
    """Give a large file a second name. It is copied between disks, and on those that have no hard links."""
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        shutil.copy2(source, target)


def cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("WSI_ENGINE_CACHE") or caches / "wsi-engine").expanduser().absolute()


def size_bytes(path: Path) -> int:
    """Of a file, or of all the files in a folder."""
    return sum(size_bytes(child) for child in path.iterdir()) if path.is_dir() else path.stat().st_size


def is_locked(path: Path) -> bool:
    """Whether a lock on this file is held. A lock dies with its process."""
    from filelock import FileLock, Timeout

    with suppress(Timeout), FileLock(path, blocking=False):
        return False
    return True


def read_or_create(path: Path, text: str) -> str:
    """The file's text, which is `text` if there was no file. Processes that race all get the same."""
    from filelock import FileLock

    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            write_text(path, text)
    return path.read_text(encoding="utf-8")
