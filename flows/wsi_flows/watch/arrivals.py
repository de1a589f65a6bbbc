"""Which scans a folder holds, and for how long each has lain still.

The folder is listed again and again, because a network share sends no notice of what another machine writes. Stillness
is timed on our own clock: a copy may keep an old time of modification, and a file server's clock may be wrong.
"""

import logging
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from wsi_engine.common.remote.client import RefusedError
from wsi_engine.errors import UsageError
from wsi_engine.slide.fingerprint import file_status
from wsi_engine.slide.sources import Source, find_sources

_log = logging.getLogger(__name__)
_TEMPORARY = frozenset({".crdownload", ".filepart", ".part", ".partial", ".tmp"})


@dataclass(frozen=True)
class Arrival:
    """A scan as it is now. Any change to its files makes a new one."""

    source: Source
    stamp: str
    status: str
    """Unlike the stamp, it also changes with permissions, and with writes that leave size and time as they were."""
    seen: float
    is_backlog: bool
    """Whether it was there before the watcher."""

    @property
    def still_s(self) -> float:
        return time.monotonic() - self.seen


class Arrivals:
    def __init__(self, folder: Path, output: Path) -> None:
        self._folder = folder
        self._output = output
        self._known: dict[Path, Arrival] | None = None
        self._closed: set[Path] = set()

    def look(self) -> dict[Path, Arrival]:
        """Raises OSError or TransientError while the folder cannot be listed."""
        next(self._folder.resolve().iterdir(), None)
        sources: list[Source] = []
        with suppress(UsageError):  # it is empty
            sources = find_sources([self._folder], self._output)
        sources = [source for source in sources if not self._is_ignored(source)]
        closed = {source.path for source in sources if source.named}  # as the search gives folders that it cannot enter
        for folder in closed - self._closed:
            _log.warning("%s: cannot be listed, so scans in it are not seen. Ask for the right to read it.", folder)
        known = {}
        for source in (each for each in sources if not each.named):
            try:
                known[source.path] = self._arrival(source)
            except RefusedError as error:  # one object must not hold up the others
                closed.add(source.path)
                if source.path not in self._closed:
                    _log.warning("%s", error)
        self._known, self._closed = known, closed
        return self._known

    def _is_ignored(self, source: Source) -> bool:
        """Copying tools write under hidden or temporary names; and a tile store may be one that a run has kept."""
        return source.is_store or all(
            f"{os.sep}." in str(file)[len(str(self._folder)) :] or file.suffix.lower() in _TEMPORARY
            for file in (source.path, *source.parts)
        )

    def _arrival(self, source: Source) -> Arrival:
        earlier, status = (self._known or {}).get(source.path), file_status(source.files())
        if earlier and earlier.status == status:
            return earlier
        return Arrival(source, source.stamp(as_listed=True), status, time.monotonic(), is_backlog=self._known is None)
