"""The engine's stages as Prefect tasks. They run in the flow's process, and hand each other live objects."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE

from wsi_engine.analysis.record import Analysis
from wsi_engine.common.names import STORE_NAME
from wsi_engine.common.text import printable
from wsi_engine.errors import SlideError, TransientError, UsageError, explain
from wsi_engine.execution.blocks import Scored
from wsi_engine.pipeline import publish as publishing
from wsi_engine.pipeline import tiling
from wsi_engine.pipeline.batch import tile_batch
from wsi_engine.pipeline.engine import Engine
from wsi_engine.pipeline.failures import as_ours
from wsi_engine.pipeline.guarded import process
from wsi_engine.pipeline.plan import Plan
from wsi_engine.pipeline.run import Stages
from wsi_engine.slide.sources import Source
from wsi_engine.storage.output_folder import SlideFolder
from wsi_engine.summary import Summary
from wsi_flows.gpu import gpu_slot

_P = ParamSpec("_P")
_R = TypeVar("_R")
_RETRY_DELAYS_S = [2.0, 10.0, 30.0]
_LOG_EVERY_S = 30
_FLOW_MARK = ".kept-by-flow"
"""A store without this file was made by the user, and no flow replaces it."""


class _ChangedError(TransientError):
    """The slide is no longer the one that was planned: only a new run can cure that."""


class SlideRun:
    """One slide's way through the tasks."""

    def __init__(self, engine: Engine, source: Source, folder: SlideFolder, *, keep_tiles: bool) -> None:
        self.engine = engine
        self.source = source
        self.folder = folder
        self.keep_tiles = keep_tiles and not source.is_store
        self.worked = False
        """False if the result was there already."""
        self.is_hopeless = False
        """Whether it failed in a way that no further run can cure."""
        self._logger = get_run_logger()
        self._logged = time.monotonic()

    def complete(self, *, alone: bool) -> Summary:
        summary = process(
            publishing.ANALYSE, self.engine, self.source, self.folder, self._log_progress, alone=alone, do=self._work
        )
        self.is_hopeless |= summary.status == "incomplete"
        store = Path(summary.output, STORE_NAME)
        if self.keep_tiles and summary.status == "ok" and not store.exists():
            (tiled,) = tile_batch(self.engine, [self.source], self._log_progress)
            if tiled.store is None:
                raise TransientError(tiled.error)
            (tiled.store / _FLOW_MARK).touch()
        return summary

    def _work(self, first: Stages, _folder: SlideFolder) -> Summary:
        self._first, self.worked = first, True
        try:
            planned = plan(self)
            if not self.source.is_store:
                planned = tile(self, planned)
            with gpu_slot(self.engine.options):
                blocks = infer(self, planned)
            return publish(self, fuse(self, planned, blocks))
        except SlideError:
            self.is_hopeless = True
            raise
        except (UsageError, TransientError):
            raise
        except Exception as error:  # the stages raise only our own errors, so this one is Prefect's
            raise TransientError(
                f"{self.source.path}: stopped by Prefect ({explain(error)}). Run again: finished work is kept."
            ) from error

    @contextmanager
    def stages(self) -> Iterator[Stages]:
        """For one try of one task. Each opens the slide anew: a handle does not outlive a share's absence."""
        first = self._first
        assert first.journal is not None
        try:
            with Stages(self.engine, self.source, first.journal.folder.parent, first.progress) as stages:
                stages.seconds, stages.started = first.seconds, first.started
                first.check_unchanged()
                yield stages
        except UsageError:
            raise
        except Exception as error:  # noqa: BLE001 (each is turned into one of our two kinds)
            raise self._cause(error) from None

    def _cause(self, error: Exception) -> SlideError | TransientError:
        path = self.source.path
        ours = as_ours(self.source, error)
        if self.source.stamp() != self._first.stamp:
            if path.exists():
                ours = _ChangedError(f"{path}: changed while it was read. Run again once it is copied whole.")
            else:
                ours = TransientError(f"{path}: vanished while it was read. Run again once its disk is back.")
        return type(ours)(printable(str(ours)))  # the server takes only valid Unicode

    def _log_progress(self, source: Source, done: int, total: int) -> None:
        if time.monotonic() > self._logged + _LOG_EVERY_S:
            self._logged = time.monotonic()
            self._logger.info("%s: %d/%d tiles", printable(source.path.name), done, total)


def _can_be_cured(_task: Any, _run: Any, state: Any) -> bool:
    return isinstance(state.data, TransientError) and not isinstance(state.data, _ChangedError)


def _stage(function: Callable[_P, _R]) -> Callable[_P, _R]:
    def name(parameters: dict[str, Any]) -> str:
        return f"{function.__name__} {printable(parameters['run'].source.path.name)}"

    return task(
        task_run_name=name,  # type: ignore[arg-type]  # Prefect's protocol for this asks for a classmethod too
        retries=len(_RETRY_DELAYS_S),
        retry_delay_seconds=_RETRY_DELAYS_S,
        retry_condition_fn=_can_be_cured,
        cache_policy=NO_CACHE,
        persist_result=False,
    )(function)


@_stage
def plan(run: SlideRun) -> Plan:
    """Find the scale, the tissue, the stain and the tiles."""
    with run.stages() as stages:
        return stages.plan()


@_stage
def tile(run: SlideRun, planned: Plan) -> Plan:
    """Read, resample and normalise the tiles into a Zarr store."""
    with run.stages() as stages:
        if run.keep_tiles:
            kept = run.folder.claim() / STORE_NAME
            if not kept.exists() or (kept / _FLOW_MARK).exists():
                planned = tiling.tile(stages, planned, kept)
                (kept / _FLOW_MARK).touch()
                return planned
            get_run_logger().warning("%s: was not made by a flow, so it is left as it is.", printable(str(kept)))
        # In the journal, which the engine removes with the slide's other unfinished work.
        assert stages.journal is not None
        return tiling.tile(stages, planned, stages.journal.folder / STORE_NAME, margin=False)


@_stage
def infer(run: SlideRun, planned: Plan) -> list[Scored]:
    """Score the stored tiles."""
    with run.stages() as stages:
        return stages.infer(planned)


@_stage
def fuse(run: SlideRun, planned: Plan, blocks: list[Scored]) -> Analysis:
    """Form the heatmap, the regions and the label."""
    with run.stages() as stages:
        return stages.fuse(planned, blocks)


@_stage
def publish(run: SlideRun, analysis: Analysis) -> Summary:
    """Write the slide's outputs."""
    with run.stages() as stages:
        return publishing.publish(stages, run.folder, analysis)
