"""`wsi-engine run`, `embed` and `tile`."""

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from wsi_engine.cli.options import Inputs, TileMpp, TilePx, with_options
from wsi_engine.common.names import INDEX_PAGE
from wsi_engine.common.text import printable
from wsi_engine.execution.tuning import tune_process
from wsi_engine.options import Options

if TYPE_CHECKING:
    from wsi_engine.pipeline.batch import BatchProgress
    from wsi_engine.pipeline.tile import Tiled
    from wsi_engine.slide.sources import Source
    from wsi_engine.summary import Status, Summary

_Outcome = TypeVar("_Outcome", "Summary", "Tiled")
AsJson = Annotated[bool, typer.Option("--json", help="Print one line of JSON for each slide.")]


@with_options()
def run(inputs: Inputs, options: Options, as_json: AsJson = False) -> None:
    """Analyse slides: a heatmap, outlined lesions and a label for each. Finished slides are not done again."""
    _start()
    from wsi_engine.cli.describe import describe
    from wsi_engine.pipeline.batch import run_batch
    from wsi_engine.summary import NOTICE

    statuses = _show(run_batch, inputs, options, lambda summary: [summary.to_json()] if as_json else describe(summary))
    if statuses.total() > 1:
        for output in options.outputs:
            print(f"All of them: {output / INDEX_PAGE}", file=sys.stderr)
    if statuses["ok"] or statuses["incomplete"]:
        print(NOTICE, file=sys.stderr)
    _exit(statuses)


@with_options(without=("output", "model", "fusion"))
def embed(
    inputs: Inputs,
    model: Annotated[
        str,
        typer.Option(metavar="ENCODER", help="A short name such as phikon-v2, a hub name, a folder or an ONNX file."),
    ],
    options: Options,
    output: Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="Folder for the files.")] = "features",
    tile_px: TilePx = None,
    tile_mpp: TileMpp = None,
    scaling: Annotated[
        str | None, typer.Option(metavar="KIND", help="What an ONNX file takes: imagenet, 0..1, -1..1 or 0..255.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Embed each tile of tissue, and write NAME.h5 for each slide. Finished slides are not done again."""
    _start()
    from wsi_engine.model.encoders.cache import load_encoder
    from wsi_engine.pipeline.batch import run_batch
    from wsi_engine.slide.sources import find_sources

    find_sources(inputs)  # a wrong list is refused before gigabytes are fetched
    encoder = load_encoder(model, tile_px, tile_mpp, scaling)
    print(printable(f"Encoder: {encoder.reference} (licence: {encoder.card.licence})"), file=sys.stderr)

    def lines(summary: "Summary") -> list[str]:
        if as_json:
            return [summary.to_json()]
        if summary.status == "no_tissue":
            return [f"{summary.slide}: no tissue found, so it has no file"]
        return [f"{summary.output}.h5: {summary.tiles} x {encoder.card.features}"] if summary.status == "ok" else []

    _exit(_show(run_batch, inputs, replace(options, output=output, model=encoder.reference), lines))


@with_options(without=("fusion", "backend"))
def tile(inputs: Inputs, options: Options, as_json: AsJson = False) -> None:
    """Read, tile and stain-normalise slides into OME-Zarr tile stores, which `run` takes in their place."""
    _start()
    from wsi_engine.pipeline.batch import tile_batch

    def lines(tiled: "Tiled") -> list[str]:
        if as_json:
            return [json.dumps(asdict(tiled), default=str)]
        return [str(tiled.store)] if tiled.store else []

    _exit(_show(tile_batch, inputs, options, lines))


def _start() -> None:
    """The slides are read in a child process, which does its imports while this one does its own."""
    from wsi_engine.execution.isolation import start_child_early

    tune_process()
    start_child_early("wsi_engine.pipeline")


def _show(
    batch: "Callable[[Options, Sequence[Source], BatchProgress], Iterator[_Outcome]]",
    inputs: list[str],
    options: Options,
    lines: Callable[[_Outcome], list[str]],
) -> "Counter[Status]":
    """Run a batch under progress bars, print each slide's lines as it ends, and count the statuses."""
    from wsi_engine.cli.terminal import Display
    from wsi_engine.common.remote.path import as_path
    from wsi_engine.slide.sources import find_sources

    sources = find_sources(inputs, options.output_dir)
    display, statuses = Display(len(sources) * len(options.models)), Counter["Status"]()
    with display.shown():
        for each in batch(options, sources, lambda source, *count: display.advance(source.path, *count)):
            statuses[each.status] += 1
            errors = [f"{each.status.capitalize()}: {each.error}"] if each.error else []
            display.finish(as_path(each.slide), lines(each), errors)
    if len(sources) > 1:
        print(", ".join(f"{n} {status.replace('_', ' ')}" for status, n in statuses.most_common()), file=sys.stderr)
    return statuses


def _exit(statuses: "Counter[Status]") -> None:
    raise typer.Exit(1 if statuses["failed"] or statuses["incomplete"] else 0)
