"""The `evaluate` command."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wsi_engine.cli.options import with_options
from wsi_engine.common.names import RESULTS_MARK
from wsi_engine.common.text import printable
from wsi_engine.errors import UsageError, needs_extra
from wsi_engine.execution.tuning import tune_process
from wsi_engine.options import Options

if TYPE_CHECKING:
    from wsi_training.evaluation.results import Estimate, Evaluation

_MAX_LISTED = 10


@with_options(without=("output", "model", "roi"))
def evaluate(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A model; or the output folder of a run, which needs no inference.")
    ],
    labels: Annotated[
        Path, typer.Argument(metavar="LABELS", help="Class folders, or a CSV of path, label, and perhaps group, mpp.")
    ],
    options: Options,
    against: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Compare with this model or output folder, with paired intervals."),
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Folder for the report.")] = Path(
        "evaluation"
    ),
    as_json: Annotated[bool, typer.Option("--json", help="Print the evaluation as one line of JSON.")] = False,
) -> None:
    """Measure a model on labelled images: accuracy, sensitivity, ROC and more, with intervals."""
    tune_process()
    from wsi_training.data.labels import read_labels

    with needs_extra("train", "Evaluation"):
        from wsi_training.evaluation.report import prepare_folder, write_report
        from wsi_training.evaluation.run import labelling_model, run_model
        from wsi_training.evaluation.stored import StoredResults

    folder, runs = output.expanduser().absolute(), []
    for name in filter(None, (model, against)):
        if (Path(name).expanduser() / RESULTS_MARK).is_dir():
            if replace(options, workers=None) != Options():
                raise UsageError(
                    f"{name}: holds finished results, which a run's options cannot change. Leave them out."
                )
            stored = StoredResults(Path(name).expanduser())
            described, answer = stored.model, stored.answers
        else:
            described, answer = labelling_model(name), partial(run_model, name, options=options)
        runs.append(partial(answer, read_labels(labels.expanduser(), described.labels, described.carcinoma_classes)))
    prepare_folder(folder)
    own, *other = (run() for run in runs)
    evaluation = own.evaluation(*other)
    page = write_report(folder, evaluation)
    for line in _problems(evaluation):
        typer.echo(printable(line), err=True)
    for line in [evaluation.to_json()] if as_json else [*describe(evaluation), f"The report: {page}"]:
        typer.echo(printable(line))
    images = [outcome.image for answers in (own, *other) for outcome in answers.outcomes]
    raise typer.Exit(any(image.status in ("failed", "incomplete") for image in images))


def _problems(evaluation: "Evaluation") -> list[str]:
    unanswered = evaluation.unanswered
    lines = [image.error or f"{image.path}: no tissue was found." for image in unanswered[:_MAX_LISTED]]
    if len(unanswered) > _MAX_LISTED:
        lines.append(f"The other {len(unanswered) - _MAX_LISTED} are in the report.")
    return lines + evaluation.caveats


def describe(evaluation: "Evaluation") -> list[str]:
    if len(evaluation.unanswered) == len(evaluation.images):
        return ["No image got an answer, so nothing was measured."]
    vote = "" if evaluation.find("image", "positive") else f", {evaluation.settings.fusion} vote"
    lines = [*filter(None, [evaluation.not_a_test]), f"{evaluation.model} on {len(evaluation.images)} images{vote}"]
    lines += [_line(name, estimate, ".") for name, estimate in evaluation.estimates().items()]
    if other := evaluation.comparison:
        lines.append(f"Difference from {other.model}, on the {other.count} images that both answered")
        lines += [_line(name, pair.difference, "+.") for name, pair in other.figures.items()]
    return lines


def _line(name: str, estimate: "Estimate", sign: str) -> str:
    interval = "  (95%: {1:{0}2f} to {2:{0}2f})".format(sign, *estimate.interval) if estimate.interval else ""
    return f"  {name:27} {estimate.value:{sign}3f}{interval}"
