"""The `evaluate` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wsi_engine.cli.options import with_options
from wsi_engine.common.text import printable
from wsi_engine.errors import needs_extra
from wsi_engine.execution.tuning import tune_process
from wsi_engine.options import Options

if TYPE_CHECKING:
    from wsi_training.evaluation.results import Evaluation

_MAX_LISTED = 10


@with_options(without=("output", "model", "roi"))
def evaluate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A bundled model or a model folder.")],
    labels: Annotated[
        Path, typer.Argument(metavar="LABELS", help="Class folders, or a CSV of path, label, and perhaps group, mpp.")
    ],
    options: Options,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Folder for the report.")] = Path(
        "evaluation"
    ),
    as_json: Annotated[bool, typer.Option("--json", help="Print the evaluation as one line of JSON.")] = False,
) -> None:
    """Measure a model on labelled images: accuracy, sensitivity, ROC and more, with intervals."""
    tune_process()
    from wsi_engine.model import load_model
    from wsi_training.data.labels import read_labels

    with needs_extra("train", "Evaluation"):
        from wsi_training.evaluation.report import prepare_folder, write_report
        from wsi_training.evaluation.run import evaluate_model

    card, folder = load_model(model).card, output.expanduser().absolute()
    examples = read_labels(labels.expanduser(), card.classes, card.carcinoma_classes)
    prepare_folder(folder)
    evaluation = evaluate_model(model, examples, options)
    page = write_report(folder, evaluation)
    for line in _problems(evaluation):
        typer.echo(printable(line), err=True)
    for line in [evaluation.to_json()] if as_json else [*_describe(evaluation), f"The report: {page}"]:
        typer.echo(printable(line))
    raise typer.Exit(any(image.status in ("failed", "incomplete") for image in evaluation.images))


def _problems(evaluation: "Evaluation") -> list[str]:
    unanswered = evaluation.unanswered
    lines = [image.error or f"{image.path}: no tissue was found." for image in unanswered[:_MAX_LISTED]]
    if len(unanswered) > _MAX_LISTED:
        lines.append(f"The other {len(unanswered) - _MAX_LISTED} are in the report.")
    return lines + evaluation.caveats


def _describe(evaluation: "Evaluation") -> list[str]:
    if len(evaluation.unanswered) == len(evaluation.images):
        return ["No image got an answer, so nothing was measured."]
    lines = [f"{evaluation.model} on {len(evaluation.images)} images, {evaluation.settings.fusion} vote"]
    for name, estimate in evaluation.estimates().items():
        interval = "  (95%: {:.2f} to {:.2f})".format(*estimate.interval) if estimate.interval else ""
        lines.append(f"  {name:28}{estimate.value:.3f}{interval}")
    return lines
