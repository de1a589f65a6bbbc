"""The Python interface. Options have the command line's names."""

import os
from collections.abc import Iterable
from pathlib import Path

from wsi_engine.common.signatures import keywords_of
from wsi_engine.errors import SlideError, UsageError
from wsi_engine.frames import Cohort, load_cohort
from wsi_engine.options import Options, PathLike
from wsi_engine.pipeline.batch import run_batch, tile_batch
from wsi_engine.pipeline.scenes import most_severe
from wsi_engine.result import Result, load
from wsi_engine.slide.sources import find_one, find_sources

__all__ = ["Cohort", "Result", "load", "load_cohort", "run", "run_many", "tile"]


@keywords_of(Options)
def run(slide: PathLike, options: Options) -> Result:
    """Analyse one slide, image or tile store, and write its results.

    Raises SlideError if it fails, for whatever cause. One that was read only in part gives a result without a label.
    Of a file with several scenes all are written, and the most severe is given.
    """
    _check_one_model(options, "run_many() takes several")
    summary = most_severe(run_batch(options, [find_one(slide)]))
    if summary.status == "failed":
        raise SlideError(summary.error)
    return Result(summary)


@keywords_of(Options)
def run_many(inputs: PathLike | Iterable[PathLike], options: Options) -> list[Result]:
    """Analyse slides, folders and lists, and give a result for each slide, scene and model, in that order.

    A slide that fails gives a result that says why.
    """
    sources = find_sources([inputs] if isinstance(inputs, str | os.PathLike) else list(inputs), options.output_dir)
    return [Result(summary) for summary in run_batch(options, sources)]


@keywords_of(Options)
def tile(slide: PathLike, options: Options) -> Path | list[Path]:
    """Prepare one slide's pixels into a tile store that `run` takes in its place, and give the store's path.

    The store of a damaged slide remembers that, and its result is "incomplete". A file with several scenes gives
    a list, with a store for each.
    """
    _check_one_model(options, "`wsi-engine tile` takes several")
    stores = []
    for tiled in list(tile_batch(options, [find_one(slide)])):
        if tiled.store is None:
            raise SlideError(tiled.error)
        stores.append(tiled.store)
    return stores if len(stores) > 1 else stores[0]


def _check_one_model(options: Options, remedy: str) -> None:
    if len(options.models) > 1:
        raise UsageError(f"{len(options.models)} models were given, but this function gives one answer. {remedy}.")
