"""The flows. Besides their own parameters, both take every option of `wsi-engine run`, by the same name."""

from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
from prefect import Flow
from prefect.client.schemas.objects import State
from prefect.context import hydrated_context, serialize_context
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.runtime import flow_run
from prefect.states import Cancelled, Failed

from wsi_engine.common.names import SLIDES_CSV
from wsi_engine.common.remote.address import without_secrets
from wsi_engine.common.text import printable
from wsi_engine.errors import SlideError, TransientError
from wsi_engine.options import Options
from wsi_engine.pipeline import Engine, Slide, each_scene, prepare_outputs, run_batch
from wsi_engine.result import Result
from wsi_engine.slide.sources import find_one, find_sources
from wsi_engine.storage.listings import Listings
from wsi_engine.summary import Summary
from wsi_flows.artifacts import show_cohort
from wsi_flows.liveness import marked_alive
from wsi_flows.names import BAD_SLIDE, COHORT_FLOW, SLIDE_FLOW, SUPERSEDED
from wsi_flows.parameters import option_parameters, path_from_text
from wsi_flows.tasks import SlideTasks


class _DiscreetFlow(Flow[..., Any]):
    """Prefect stores the parameters of each call, and a link's signature must not be among them."""

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        def shown(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(shown, value))
            return without_secrets(value) if isinstance(value, str) else value

        return {name: shown(value) for name, value in super().serialize_parameters(parameters).items()}


def _slide_name() -> str:
    return printable(path_from_text(flow_run.parameters["path"]).name) or SLIDE_FLOW


@partial(_DiscreetFlow, name=SLIDE_FLOW, flow_run_name=_slide_name, persist_result=False)
@option_parameters
def slide(
    path: str | Path, *, keep_tiles: bool = False, stamp: str | None = None, options: Options
) -> Result | list[Result] | State[None]:
    """Analyse one slide: survey, plan, tile into Zarr, infer, fuse, publish. Each scene and model gives a result.

    Args:
        path: A slide, an image or a tile store, as the worker sees it.
        keep_tiles: Keep the tile store beside the results.
        stamp: Set by the watcher. The run does nothing if the slide's files no longer have this stamp.
    """
    output, source = options.output_dir, find_one(path_from_text(path))
    if stamp is not None and stamp != source.stamp():
        message = f"{source.path}: has changed since it was handed over, or this worker cannot see it."
        return Cancelled(name=SUPERSEDED, message=printable(message))
    prepare_outputs(options)
    with marked_alive(output, str(flow_run.id)), Engine(options) as engine:
        done = each_scene(partial(_complete, keep_tiles), Slide(engine, source))
        if stamp is None:  # the watcher keeps the listings of its runs, without reading every summary for each
            listings = Listings(options.outputs)
            listings.note_change()
            listings.refresh()
        for tasks, own in done:
            tasks.report(own)
    summaries = [summary for _, own in done for summary in own]
    errors = [str(summary.error) for summary in summaries if not summary.is_whole]
    if not errors:
        results = [Result(summary) for summary in summaries]
        return results if len(results) > 1 else results[0]
    message = printable(errors[0])
    if all(tasks.failed_for_good for tasks, own in done if not all(summary.is_whole for summary in own)):
        return Failed(name=BAD_SLIDE, message=message, data=SlideError(message))
    return Failed(message=message, data=TransientError(message))


def _complete(keep_tiles: bool, slide: Slide) -> list[tuple[SlideTasks, list[Summary]]]:
    tasks = SlideTasks(slide, keep_tiles=keep_tiles)
    return [(tasks, tasks.complete())]


@partial(_DiscreetFlow, name=COHORT_FLOW, persist_result=False)
@option_parameters
def cohort(inputs: list[str | Path], *, keep_tiles: bool = False, options: Options) -> list[Result] | State[None]:
    """Analyse many slides with one loaded model. A bad slide fails alone, and then the run fails at its end.

    Args:
        inputs: Slides, folders and CSV lists, as the worker sees them.
        keep_tiles: Keep each tile store beside its results.
    """
    output = options.output_dir
    sources = find_sources([path_from_text(each) for each in inputs], output)
    work = partial(_in_cohort, cloudpickle.dumps(serialize_context()), keep_tiles)
    summaries = list(run_batch(options, sources, work=work, at_once=1))
    show_cohort(summaries)
    if bad := sum(not summary.is_whole for summary in summaries):
        tables = ", ".join(str(each / SLIDES_CSV) for each in options.outputs)
        message = printable(f"{bad} of {len(summaries)} slides failed or are incomplete: see {tables}.")
        return Failed(message=message, data=SlideError(message))
    return [Result(summary) for summary in summaries]


def _in_cohort(context: bytes, keep_tiles: bool, slide: Slide) -> list[Summary]:
    """One slide's tasks, in the batch's child process, where a decoder that crashes cannot end the flow."""
    with hydrated_context(cloudpickle.loads(context)):
        tasks = SlideTasks(slide, keep_tiles=keep_tiles)
        summaries = tasks.complete()
        if tasks.worked:
            tasks.report(summaries)
            # Both send in the background, and the child may be stopped as soon as this returns.
            APILogWorker.drain_all()
            EventsWorker.drain_all()
    return summaries
