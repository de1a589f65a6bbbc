"""The engine's stages as Prefect tasks. They run in one process, and hand each other live objects."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE

from wsi_engine.common.names import STORE_NAME
from wsi_engine.common.text import printable
from wsi_engine.errors import SlideError, TransientError, UsageError, explain
from wsi_engine.outputs.words import headline
from wsi_engine.pipeline import Job, Plan, Slide, as_slide_error, run_slide, run_stage, tile_slide, write_stores
from wsi_engine.summary import Quality, Summary
from wsi_flows.artifacts import show_slide
from wsi_flows.gpu import gpu_slot

_RETRY_DELAYS_S = [2.0, 10.0, 30.0]
_LOG_EVERY_S = 30
_FLOW_MARK = ".kept-by-flow"
"""A store without this file was made by the user, and no flow replaces it."""


class _ChangedError(TransientError):
    """The slide is no longer the one that was surveyed: only a new run can cure that."""


class SlideTasks:
    """One slide's way through the tasks."""

    def __init__(self, slide: Slide, *, keep_tiles: bool) -> None:
        self.slide = slide
        self.keep_tiles = keep_tiles and not slide.source.is_store
        self.worked = False
        """False if the result was there already."""
        self.failed_for_good = False
        """Whether it failed in a way that no further run can cure."""
        self._logger = get_run_logger()
        self._logged = time.monotonic()
        slide.progress = self._log_progress

    def complete(self) -> list[Summary]:
        summaries = run_slide(self.slide, self._as_task, self._tile)
        if damage := _damage(summaries):
            # Readers report a share that dropped out as they do a damaged tile. Only real damage is the same twice.
            time.sleep(_RETRY_DELAYS_S[0])
            summaries = run_slide(self.slide, self._as_task, self._tile)
            self.failed_for_good |= _damage(summaries) == damage
        if self.keep_tiles:
            self._add_missing_stores(summaries)
        return summaries

    def report(self, summaries: Sequence[Summary]) -> None:
        for job, summary in zip(self.slide.jobs, summaries, strict=True):
            self._logger.info("%s", printable(f"{job.source.path.name}: {headline(summary)}"))
            show_slide(summary, job.folder.id)

    def _as_task(self, slide: Slide, name: str, work: Callable[[], Any]) -> Any:
        self.worked = True
        stage = task(
            name=name,
            task_run_name=lambda: f"{name} {printable(slide.source.path.name)}",
            retries=len(_RETRY_DELAYS_S),
            retry_delay_seconds=_RETRY_DELAYS_S,
            retry_condition_fn=_is_retryable,
            cache_policy=NO_CACHE,
            persist_result=False,
        )(_try_stage)
        try:
            with gpu_slot(slide.engine.options) if name == "infer" else nullcontext():
                return stage(slide, name, work)
        except SlideError:
            self.failed_for_good = True
            raise
        except (UsageError, TransientError):
            raise
        except Exception as error:  # a stage raises only our own errors, so this one is Prefect's
            raise TransientError(
                f"{slide.source.path}: stopped by Prefect ({explain(error)}). Run again: finished work is kept."
            ) from error

    def _tile(self, slide: Slide, jobs: Sequence[Job], plans: Sequence[Plan]) -> list[Plan]:
        kept = {job: job.folder.claim() / STORE_NAME for job in jobs if self.keep_tiles}
        for job, store in list(kept.items()):
            if store.exists() and not (store / _FLOW_MARK).exists():
                self._logger.warning("%s: was not made by a flow, so it is left as it is.", printable(str(store)))
                del kept[job]
        plans = write_stores(slide, jobs, plans, temporary=set(jobs) - kept.keys())
        for store in kept.values():
            (store / _FLOW_MARK).touch()
        return plans

    def _add_missing_stores(self, summaries: Sequence[Summary]) -> None:
        """For results that an earlier run made without keeping its tiles."""
        jobs = [
            job
            for job, summary in zip(self.slide.jobs, summaries, strict=True)
            if summary.status == "ok" and not Path(summary.output, STORE_NAME).exists()
        ]
        for tiled in tile_slide(self.slide, jobs) if jobs else ():
            if tiled.store is None:
                raise TransientError(tiled.error)
            (tiled.store / _FLOW_MARK).touch()

    def _log_progress(self, done: int, total: int) -> None:
        if time.monotonic() > self._logged + _LOG_EVERY_S:
            self._logged = time.monotonic()
            self._logger.info("%s: %d/%d tiles", printable(self.slide.source.path.name), done, total)


def _damage(summaries: Sequence[Summary]) -> list[Quality | None]:
    return [summary.quality for summary in summaries if summary.status == "incomplete"]


def _try_stage(slide: Slide, name: str, work: Callable[[], Any]) -> Any:
    """One try of one task. The slide is closed afterwards, since a handle does not outlive a share's absence."""
    try:
        with slide:
            slide.check_unchanged()
            return run_stage(slide, name, work)
    except UsageError:
        raise
    except Exception as error:  # noqa: BLE001 (each is turned into one of our two kinds)
        path, ours = slide.source.path, as_slide_error(slide.source, error)
        if slide.source.stamp() != slide.stamp:
            if path.exists():
                ours = _ChangedError(f"{path}: changed while it was read. Run again once it is copied whole.")
            else:
                ours = TransientError(f"{path}: vanished while it was read. Run again once its disk is back.")
        raise type(ours)(printable(str(ours))) from None  # the server takes only valid Unicode


def _is_retryable(_task: Any, _run: Any, state: Any) -> bool:
    return isinstance(state.data, TransientError) and not isinstance(state.data, _ChangedError)
