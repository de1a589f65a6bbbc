"""Whether a run's process still exists. The server cannot tell: a killed run stays Running there for ever."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from wsi_engine.common.files import is_locked
from wsi_engine.common.names import RESULTS_MARK


def _lock_file(output: Path, run_id: str) -> Path:
    return output / RESULTS_MARK / "runs" / run_id


@contextmanager
def marked_alive(output: Path, run_id: str) -> Iterator[None]:
    """Hold a lock in the output folder, which every machine of a run shares. It dies with the process."""
    try:
        with FileLock(_lock_file(output, run_id)):
            yield
    finally:
        forget(output, run_id)


def is_alive(output: Path, run_id: str) -> bool:
    path = _lock_file(output, run_id)
    return path.exists() and is_locked(path)


def forget(output: Path, run_id: str) -> None:
    _lock_file(output, run_id).unlink(missing_ok=True)
