"""Handing each complete scan of a folder to the slide flow once, and seeing it through to a result."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol
from uuid import UUID

from wsi_engine.common.files import UNREADABLE
from wsi_engine.common.names import RESULTS_MARK
from wsi_engine.errors import NotASlideError, SlideError, TransientError, WsiEngineError, explain
from wsi_engine.outputs.words import headline
from wsi_engine.pipeline import Engine, Slide, publish_failure, stored_scenes
from wsi_engine.storage.listings import Listings
from wsi_engine.summary import Summary
from wsi_flows.watch.arrivals import Arrival, Arrivals
from wsi_flows.watch.ledger import Handover, Ledger
from wsi_flows.watch.probe import Finding, probe

_log = logging.getLogger(__name__)
_RETRY_DELAYS_S = (2, 10, 60, 300, 1800, 7200, 21600)
_LISTED_AFTER = 3
"""After this many broken runs, a slide is listed as failed while the tries go on."""
_MAX_QUEUED = 50
_MAX_QUEUED_BACKLOG = 2
"""Old scans are fed in as runs start, so that a new one never queues behind thousands."""
_PROBES_A_ROUND = 20


@dataclass(frozen=True)
class Outcome:
    kind: Literal["queued", "busy", "concluded", "cancelled", "broken"]
    """`concluded`: the slide has its result, good or bad. `broken`: another run may do better."""
    reason: str = ""


class Runs(Protocol):
    """Both raise TransientError while the server is away."""

    def start(self, path: Path, stamp: str, idempotency_key: str) -> UUID: ...

    def outcomes(self, run_ids: Sequence[UUID]) -> dict[UUID, Outcome]: ...


@dataclass
class _Scan:
    arrival: Arrival
    slide: Slide
    entry: Handover
    finding: Finding | None = None

    @property
    def id(self) -> str:
        return self.slide.jobs[0].folder.id

    @property
    def is_finished(self) -> bool:
        return all(job.finished() for scene in stored_scenes(self.slide) for job in scene.jobs)


class Watcher:
    """`engine` only names and checks results here; it never loads the network."""

    def __init__(self, folder: Path, engine: Engine, runs: Runs, *, settle_s: float, patience_s: float) -> None:
        self._engine = engine
        self._output = engine.options.output_dir
        self._runs = runs
        self._settle_s = settle_s
        self._patience_s = patience_s
        self._arrivals = Arrivals(folder, self._output)
        self._ledger = Ledger(self._output)
        self._listings = Listings(engine.options.outputs)
        self._listings.note_change()  # runs may have ended while no watcher was there to list them
        self._scans: dict[Path, _Scan] = {}
        self._trouble: str | None = None
        self.listing_s = 0.0
        """How long the last listing of the folder took."""

    def step(self) -> None:
        """One round. If the share or the server is away, that is said once, and a later round catches up."""
        trouble = None
        try:
            started = time.monotonic()
            (self._output / RESULTS_MARK).stat()  # nothing may be written under a share's empty mount point
            arrivals = self._arrivals.look()
            self.listing_s = time.monotonic() - started
            self._mention_departures(arrivals)
            self._scans = {
                path: self._scan(arrival) for path, arrival in arrivals.items() if arrival.still_s >= self._settle_s
            }
            self._hand_over(queued=self._follow())
            self._listings.refresh(now=False)
        except OSError as error:
            trouble = f"{error.filename or self._output}: {explain(error)}."
        except TransientError as error:
            trouble = str(error)
        if trouble and trouble != self._trouble:
            _log.warning("%s Waiting: no scan is lost meanwhile.", trouble)
        self._trouble = trouble

    def close(self) -> None:
        """Call it once the runs have stopped: one may have finished since the last round."""
        if (self._output / RESULTS_MARK).exists():  # or its share is away
            self._listings.note_change()
            self._listings.refresh()

    def _mention_departures(self, arrivals: dict[Path, Arrival]) -> None:
        """Only in the log: a share that is away can look like an empty folder, and its scans have not failed."""
        present = {file for arrival in arrivals.values() for file in (arrival.source.path, *arrival.source.parts)}
        for path, scan in self._scans.items():
            if path in present or scan.entry.done or not (scan.entry.run_id or scan.arrival.source.looks_like_slide):
                continue
            if not scan.is_finished:
                _log.warning("%s: left the folder before it had a result. Put it back to have it analysed.", path)

    def _scan(self, arrival: Arrival) -> _Scan:
        if (known := self._scans.get(arrival.source.path)) and known.arrival is arrival:
            return known
        slide = Slide(self._engine, arrival.source, stamp=arrival.stamp)
        key, entry = "+".join(job.request_key for job in slide.jobs), self._ledger.read(slide.jobs[0].folder.id)
        # A new file status alone, as from chmod, is worth another try, but not a second run beside the first.
        if entry is None or entry.key != key or (entry.status != arrival.status and not entry.run_id):
            entry = Handover(key=key, status=arrival.status, version=entry.version + 1 if entry else 0)
        scan = _Scan(arrival, slide, entry)
        if not entry.done and not entry.run_id and scan.is_finished:
            self._update_entry(scan, done=True)
        return scan

    def _update_entry(self, scan: _Scan, **changes: object) -> None:
        entry = scan.entry.model_copy(update=changes)
        self._ledger.write(scan.id, entry)
        scan.entry = entry

    def _follow(self) -> int:
        """Act on the runs that have ended, and count those that have not begun."""
        scans = {scan.entry.run_id: scan for scan in self._scans.values() if scan.entry.run_id}
        outcomes = self._runs.outcomes(list(scans))
        for run_id, outcome in outcomes.items():
            if outcome.kind not in ("queued", "busy"):
                self._conclude(scan := scans[run_id], outcome)
                if scan.entry.status != scan.arrival.status:
                    del self._scans[scan.arrival.source.path]  # the run may have missed that change: judge it anew
        return sum(outcome.kind == "queued" for outcome in outcomes.values())

    def _conclude(self, scan: _Scan, outcome: Outcome) -> None:
        path, failures = scan.arrival.source.path, scan.entry.failures + 1
        again = "Touch the file to have it handed over again."
        self._listings.note_change()
        scenes = stored_scenes(scan.slide)
        jobs = [job for scene in scenes for job in scene.jobs]
        summaries = [summary for job in jobs if (summary := job.finished())]
        if len(summaries) == len(jobs) and any(job.work.exists() for job in jobs):
            for scene in scenes:  # its run was stopped between publishing and cleaning up
                with scene.locked():
                    for job in scene.jobs:
                        job.clean_up()
        if outcome.kind == "concluded":
            outcome = Outcome("broken", f"It left no result in {self._output}: do the workers share that folder?")
            with suppress(*UNREADABLE):
                summaries = [Summary.read(job.folder.find() or job.work) for job in jobs]
        if len(summaries) == len(jobs):
            for summary in summaries:
                _log.info("%s", summary.error or f"{path}: {headline(summary)}")
        elif outcome.kind == "cancelled":
            self._list(scan, SlideError(f"{path}: its run was cancelled. {again}"))
        elif failures > len(_RETRY_DELAYS_S):
            self._list(scan, SlideError(f"{path}: {failures} runs ended without a result ({outcome.reason}). {again}"))
        else:
            delay_s = _RETRY_DELAYS_S[failures - 1]
            error = TransientError(f"{path}: its run broke off ({outcome.reason}). The next try is in {delay_s} s.")
            if failures >= _LISTED_AFTER:
                self._list(scan, error)
            else:
                _log.warning("%s", error)
            self._update_entry(scan, run_id=None, failures=failures, not_before=time.time() + delay_s)
            return
        self._update_entry(scan, run_id=None, done=True)

    def _list(self, scan: _Scan, error: WsiEngineError) -> None:
        """Give a file that has no result its row in `slides.csv`."""
        _log.warning("%s", error)
        for scene in stored_scenes(scan.slide):
            with scene.locked():
                for job in scene.jobs:
                    if not job.finished():
                        publish_failure(job, error)
        self._listings.note_change()

    def _hand_over(self, queued: int) -> None:
        due = [
            scan
            for scan in self._scans.values()
            if not (scan.entry.done or scan.entry.run_id) and scan.entry.not_before <= time.time()
        ]
        due.sort(key=lambda scan: (scan.arrival.is_backlog, scan.arrival.seen))
        self._probe(due)
        for scan in due:
            arrival, finding = scan.arrival, scan.finding
            # A writer may only have paused; and what is no slide may be a part of one that has yet to arrive.
            if finding is None or (finding.kind != "whole" and arrival.still_s < self._patience_s):
                continue
            if finding.kind == "no slide":
                self._list(scan, NotASlideError(finding.reason))
                self._update_entry(scan, done=True)
            elif queued < (_MAX_QUEUED_BACKLOG if arrival.is_backlog else _MAX_QUEUED):
                self._start(scan)
                queued += 1

    def _probe(self, due: list[_Scan]) -> None:
        """Only a few ahead of the queue, or a large backlog would be opened all at once."""
        ready = sum(scan.finding == Finding("whole") for scan in due)
        unknown = [
            scan
            for scan in due
            if scan.finding is None and (ready < _MAX_QUEUED_BACKLOG or not scan.arrival.is_backlog)
        ]
        finest_mpp = min(model.card.mpp for model in self._engine.models.values())
        findings = probe([scan.arrival.source.path for scan in unknown[:_PROBES_A_ROUND]], finest_mpp)
        for path, finding in findings.items():
            self._scans[path].finding = finding
            if finding.kind == "unfinished":
                _log.info("Waiting up to %g s for the rest of %s", self._patience_s, finding.reason)

    def _start(self, scan: _Scan) -> None:
        arrival = scan.arrival
        if scan.entry.failures and scan.is_finished:
            self._update_entry(scan, done=True)
            return
        run_id = self._runs.start(arrival.source.path, arrival.stamp, self._ledger.idempotency_key(scan.entry))
        _log.info("%s: handed over.", arrival.source.path)
        self._update_entry(scan, run_id=run_id)
