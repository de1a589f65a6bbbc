"""Open slides, shared by the stages and blocks of one process, so that each slide is opened once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from wsi_engine.slide.base import Reader
from wsi_engine.slide.opening import open_slide


@dataclass
class _Entry:
    users: int = 0
    reader: Reader | None = None
    timer: threading.Timer | None = None
    opening: threading.Lock = field(default_factory=threading.Lock)


_LOCK = threading.Lock()
_OPEN: dict[str, _Entry] = {}


@contextmanager
def shared_reader(path: Path, stamp: str, scene: int | None = None, linger_s: float = 0) -> Iterator[Reader]:
    """The reader of the slide whose files have this stamp. It closes `linger_s` after its last user has done."""
    key = f"{path}:{stamp}:{scene}"
    with _LOCK:
        entry = _OPEN.setdefault(key, _Entry())
        entry.users += 1
        if entry.timer:
            entry.timer.cancel()
    try:
        with entry.opening:
            entry.reader = entry.reader or open_slide(path, scene)
        yield entry.reader
    finally:
        with _LOCK:
            entry.users -= 1
            if linger_s and not entry.users:
                entry.timer = threading.Timer(linger_s, _close_if_idle, [key])
                entry.timer.daemon = True
                entry.timer.start()
        if not linger_s:
            _close_if_idle(key)


def _close_if_idle(key: str) -> None:
    with _LOCK:
        if key in _OPEN and not _OPEN[key].users and (reader := _OPEN.pop(key).reader):
            reader.close()
