"""Engines on disk. An engine holds code for the GPU, so only the user's own cache is read, never a model's folder."""

import hashlib
import logging
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel

from wsi_engine.backends.base import Precision
from wsi_engine.common import files
from wsi_engine.common.files import UNREADABLE, atomic, write_text
from wsi_engine.common.text import digest
from wsi_engine.common.version import __version__
from wsi_engine.errors import BackendError, explain
from wsi_engine.model import Model

_log = logging.getLogger(__name__)


class _Record(BaseModel):
    difference: float
    sha256: str | None
    """Of the engine. A refused one is not kept, but its record saves building it again on every run."""


def cache_folder() -> Path:
    return files.cache_folder() / "engines"


class CachedEngine:
    """The place of one engine. Its record is written last, so an engine counts only once it is whole and checked."""

    def __init__(self, model: Model, tensorrt_version: str, gpu: str, precision: Precision) -> None:
        facts = (model.sha256, tensorrt_version, gpu, precision, platform.system(), platform.machine(), __version__)
        words = re.sub("[^a-z0-9]+", "-", f"{model.card.name[:40]} {gpu[:60]} {precision}".lower()).strip("-")
        self.path = cache_folder() / f"{words}-{digest(facts)[:24]}.engine"

    def read(self) -> tuple[bytes | None, float] | None:
        """The engine, unless it was refused, and how far it was from the reference. None if absent or damaged."""
        try:
            record = _Record.model_validate_json(self.path.with_suffix(".json").read_bytes())
            plan = self.path.read_bytes() if record.sha256 else None
        except UNREADABLE:
            return None
        return (plan, record.difference) if _sha256(plan) == record.sha256 else None

    def write(self, plan: bytes | None, difference: float) -> None:
        with self._writing():
            if plan is None:
                self.path.unlink(missing_ok=True)
            else:
                with atomic(self.path) as temporary:
                    temporary.write_bytes(plan)
            record = _Record(difference=difference, sha256=_sha256(plan))
            write_text(self.path.with_suffix(".json"), record.model_dump_json())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """So that of many workers one builds, and the others wait for it. A lock dies with its process."""
        lock = FileLock(self.path.with_suffix(".lock"))
        with self._writing():
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                held = lock.acquire(blocking=False)
            except Timeout:
                _log.info("Waiting for another process, which is compiling the same model.")
                held = lock.acquire()
        with held:
            yield

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BackendError(
                f"{self.path.parent}: engines cannot be kept here ({explain(error)}). "
                "Set WSI_ENGINE_CACHE to a folder of your own."
            ) from error


def _sha256(plan: bytes | None) -> str | None:
    return None if plan is None else hashlib.sha256(plan).hexdigest()
