"""Keeping `slides.csv` and `index.html` current. Both are made from the summaries alone, whichever run wrote them."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from wsi_engine.errors import explain
from wsi_engine.files import UNREADABLE
from wsi_engine.names import QUPATH_SCRIPT, RESULTS_MARK, SUMMARY_FILE
from wsi_engine.outputs.pages.index import write_index
from wsi_engine.outputs.qupath import write_qupath_script
from wsi_engine.outputs.slides_csv import write_slides_csv
from wsi_engine.pipeline.folders import SKIPPED
from wsi_engine.summary import Summary

_log = logging.getLogger(__name__)
_REST = 20
"""After writing a listing, wait this many times as long as it took: its cost then never grows past 5% of a run."""


@dataclass
class _Listing:
    name: str
    write: Callable[[Mapping[Path, Summary], Path], None]
    stale: bool = False
    due: float = 0


class Catalogue:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._known: dict[Path, tuple[tuple[int, int], Summary]] = {}
        self._listings = [
            _Listing("slides.csv", write_slides_csv),
            _Listing("index.html", write_index),
            _Listing(QUPATH_SCRIPT, write_qupath_script),
        ]

    def note_change(self) -> None:
        for listing in self._listings:
            listing.stale = True

    def refresh(self, *, now: bool = True) -> None:
        """Rewrite the listings that are out of date: `now`, or only those that have rested."""
        for listing in self._listings:
            started = time.monotonic()
            if listing.stale and (now or started >= listing.due):
                try:
                    # Under a lock, or a run that read the folder earlier could write later.
                    with FileLock(self._root / RESULTS_MARK / "catalogue.lock"):
                        started = time.monotonic()
                        listing.write(self._read(), self._root / listing.name)
                except OSError as error:
                    _log.warning(
                        "%s: cannot be written (%s). Run again to bring it up to date.",
                        self._root / listing.name,
                        explain(error),
                    )
                listing.stale = False
                listing.due = time.monotonic() + _REST * (time.monotonic() - started)

    def _read(self) -> dict[Path, Summary]:
        known = {}
        for folder in (*self._root.iterdir(), *(self._root / SKIPPED).glob("*")):
            with suppress(*UNREADABLE):
                stat = (folder / SUMMARY_FILE).stat()
                version, earlier = (stat.st_mtime_ns, stat.st_ino), self._known.get(folder)
                if earlier is None or earlier[0] != version:
                    summary = Summary.read(folder)
                    earlier = (
                        version,
                        summary.model_copy(update={"regions": summary.regions[:1]}),
                    )  # to keep memory flat
                known[folder] = earlier
        self._known = known
        return dict(
            sorted(((folder, summary) for folder, (_, summary) in known.items()), key=lambda item: item[1].slide)
        )
