"""Keeping the tables and `index.html` current. They are made from the summaries, whichever run wrote them."""

import json
import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from filelock import FileLock

from wsi_engine.common import names
from wsi_engine.common.files import UNREADABLE, atomic, remove, write_text
from wsi_engine.errors import explain
from wsi_engine.outputs.cohort_csv import patients, region_lines, write_patients_csv, write_regions_csv
from wsi_engine.outputs.pages.index import write_index
from wsi_engine.outputs.qupath import write_qupath_script
from wsi_engine.outputs.slides_csv import write_slides_csv
from wsi_engine.slide.sources import Source
from wsi_engine.storage.edits import checksum, is_edited, keep_edited, read_checksums
from wsi_engine.storage.feature_links import link_features
from wsi_engine.storage.lists import read_listed, remember_lists
from wsi_engine.storage.output_folder import SKIPPED, has_left
from wsi_engine.summary import Summary

_log = logging.getLogger(__name__)
_PAUSE_FACTOR = 20
"""After writing the listings, wait this many times as long as it took: they then never cost over 5% of a run."""


class Listings:
    def __init__(self, roots: Iterable[Path], sources: Sequence[Source] = ()) -> None:
        """For these output folders: one for each model. The rows of lists that name the `sources` are kept there."""
        self._roots = list(roots)
        self._known: dict[Path, dict[Path, tuple[tuple[int, int], Summary]]] = {root: {} for root in self._roots}
        self._unsaved = dict.fromkeys(self._roots, sources)
        self._regions: dict[Path, str] = {}
        self._is_stale = False
        self._due = 0.0

    def note_change(self) -> None:
        self._is_stale = True

    def refresh(self, *, now: bool = True) -> None:
        """Rewrite the listings if they are out of date: `now`, or only once their pause is over."""
        if not (self._is_stale and (now or time.monotonic() >= self._due)):
            return
        self._is_stale = False
        started = time.monotonic()
        for root in self._roots:
            try:
                # Under a lock, or a run that read the folder earlier could write later.
                with FileLock(root / names.RESULTS_MARK / "catalogue.lock"):
                    remember_lists(root, self._unsaved[root])
                    self._unsaved[root] = ()
                    _write_all(root, self.summaries(root), self._regions)
            except OSError as error:
                _warn(root, error)
        self._due = time.monotonic() + _PAUSE_FACTOR * (time.monotonic() - started)

    def summaries(self, root: Path) -> dict[Path, Summary]:
        """Those that are listed, by folder, each with its first region only."""
        return _without_moved(self._read(root))

    def _read(self, root: Path) -> dict[Path, Summary]:
        """By folder, in the order of the slides' paths. Only those that have changed are read again."""
        known = {}
        for folder in (*root.iterdir(), *(root / SKIPPED).glob("*")):
            with suppress(*UNREADABLE):
                stat = (folder / names.SUMMARY_FILE).stat()
                version, earlier = (stat.st_mtime_ns, stat.st_ino), self._known[root].get(folder)
                if earlier is None or earlier[0] != version:
                    summary = Summary.read(folder)
                    self._regions[folder] = region_lines(summary)
                    # With one region only, to keep memory flat.
                    earlier = version, summary.model_copy(update={"regions": summary.regions[:1]})
                known[folder] = earlier
        self._known[root] = known
        summaries = {folder: summary for folder, (_, summary) in known.items()}
        return dict(sorted(summaries.items(), key=lambda item: (item[1].slide, item[1].scene or 0)))


def _without_moved(summaries: dict[Path, Summary]) -> dict[Path, Summary]:
    """A slide that was renamed or moved, and then run again, is listed under its new path alone."""
    twins = defaultdict[str, list[Path]](list)
    for folder, summary in summaries.items():
        if summary.file:
            twins[summary.file.fingerprint].append(folder)
    moved = set[Path]()
    for folders in twins.values():
        if len(folders) > 1:
            left = {folder for folder in folders if has_left(summaries[folder])}
            if len(left) < len(folders):
                moved |= left
    return {folder: summary for folder, summary in summaries.items() if folder not in moved}


def _write_all(root: Path, summaries: dict[Path, Summary], regions: dict[Path, str]) -> None:
    record = root / names.RESULTS_MARK / names.CHECKSUMS
    known = read_checksums(record)
    listed = read_listed(root)
    groups = patients(summaries, listed)
    for name, write in (
        (names.SLIDES_CSV, partial(write_slides_csv, summaries, listed=listed)),
        (names.PATIENTS_CSV, partial(write_patients_csv, groups)),
        (names.REGIONS_CSV, partial(write_regions_csv, summaries, regions, listed)),
        (names.INDEX_PAGE, partial(write_index, summaries)),
        (names.QUPATH_SCRIPT, write_qupath_script),
        (names.QUPATH_EXPORT, partial(write_qupath_script, exporting=True)),
    ):
        if name == names.PATIENTS_CSV and not groups and name not in known:
            continue
        try:
            keep_edited([root / name], known, root)
            with atomic(root / name) as new:
                write(new)
                # Noted before the rename and beside the last one, so that a kill makes neither look edited.
                known[name] = [*known.get(name, ())[-1:], checksum(new)]
                write_text(record, json.dumps(known))
        except OSError as error:  # a spreadsheet may hold it open, and that must not end the run
            _warn(root / name, error)
            with suppress(OSError):
                if not is_edited(root / name, known):
                    remove(root / name)  # it may show a label that no longer holds
    link_features(root, summaries)


def _warn(path: Path, error: OSError) -> None:
    _log.warning("%s: cannot be written (%s). Run again to bring it up to date.", path, explain(error))
