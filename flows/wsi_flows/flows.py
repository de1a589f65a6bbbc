"""The flows. Besides their own parameters, both take every option of `wsi-engine run`, by the same name."""

from pathlib import Path

from prefect import flow, get_run_logger
from prefect.client.schemas.objects import State
from prefect.runtime import flow_run
from prefect.states import Cancelled, Failed

from wsi_engine.common.names import SLIDES_CSV
from wsi_engine.common.text import printable
from wsi_engine.errors import SlideError, TransientError
from wsi_engine.options import Options
from wsi_engine.outputs.words import headline
from wsi_engine.pipeline.batch import slide_folders
from wsi_engine.pipeline.engine import Engine
from wsi_engine.result import Result
from wsi_engine.slide.sources import find_one, find_sources
from wsi_engine.storage.listings import Catalogue
from wsi_engine.summary import Summary
from wsi_flows.artifacts import show_cohort, show_slide
from wsi_flows.liveness import showing_life
from wsi_flows.names import BAD_SLIDE, COHORT_FLOW, SLIDE_FLOW, SUPERSEDED
from wsi_flows.parameters import option_parameters, path_from_text
from wsi_flows.tasks import SlideRun


def _slide_name() -> str:
    return printable(path_from_text(flow_run.parameters["path"]).name) or SLIDE_FLOW


@flow(name=SLIDE_FLOW, flow_run_name=_slide_name, persist_result=False)
@option_parameters
def slide(
    path: str | Path, *, keep_tiles: bool = False, stamp: str | None = None, options: Options
) -> Result | State[None]:
    """Analyse one slide: plan, tile into Zarr, infer, fuse, publish.

    Args:
        path: A slide, an image or a tile store, as the worker sees it.
        keep_tiles: Keep the tile store beside the results.
        stamp: Set by the watcher. The run does nothing if the slide's files no longer have this stamp.
    """
    output, source = options.output_dir, find_one(path_from_text(path))
    if stamp is not None and stamp != source.stamp():
        message = f"{source.path}: has changed since it was handed over, or this worker cannot see it."
        return Cancelled(name=SUPERSEDED, message=printable(message))
    folder = slide_folders(output, [source])[source]
    with showing_life(output, str(flow_run.id)), Engine(options) as engine:
        run = SlideRun(engine, source, folder, keep_tiles=keep_tiles)
        summary = run.complete(alone=True)
        if stamp is None:  # the watcher keeps the listings of its runs, without reading every summary for each
            catalogue = Catalogue(output)
            catalogue.note_change()
            catalogue.refresh()
        _report(run, summary)
    if summary.is_whole:
        return Result(summary)
    message = printable(str(summary.error))
    if run.is_hopeless:
        return Failed(name=BAD_SLIDE, message=message, data=SlideError(message))
    return Failed(message=message, data=TransientError(message))


@flow(name=COHORT_FLOW, persist_result=False)
@option_parameters
def cohort(inputs: list[str | Path], *, keep_tiles: bool = False, options: Options) -> list[Result] | State[None]:
    """Analyse many slides with one loaded model. A bad slide fails alone, and then the run fails at its end.

    Args:
        inputs: Slides, folders and CSV lists, as the worker sees them.
        keep_tiles: Keep each tile store beside its results.
    """
    output = options.output_dir
    sources = find_sources([path_from_text(each) for each in inputs], output)
    catalogue, summaries = Catalogue(output), list[Summary]()
    with Engine(options) as engine:
        try:
            for source, folder in slide_folders(output, sources).items():
                run = SlideRun(engine, source, folder, keep_tiles=keep_tiles)
                summaries.append(run.complete(alone=False))
                catalogue.note_change()
                catalogue.refresh(now=False)
                if run.worked:
                    _report(run, summaries[-1])
        finally:
            catalogue.refresh()
    show_cohort(summaries)
    if bad := sum(not summary.is_whole for summary in summaries):
        message = printable(f"{bad} of {len(summaries)} slides failed or are incomplete: see {output / SLIDES_CSV}.")
        return Failed(message=message, data=SlideError(message))
    return [Result(summary) for summary in summaries]


def _report(run: SlideRun, summary: Summary) -> None:
    get_run_logger().info("%s", printable(f"{run.source.path.name}: {headline(summary)}"))
    show_slide(summary, run.folder.id)
