"""The `adapt` command."""

from pathlib import Path
from typing import Annotated

import typer

from wsi_engine.common.text import printable
from wsi_engine.errors import UsageError, needs_extra
from wsi_engine.options import Options


def adapt(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="DIR|LABELS", help="An output folder with decisions; or a CSV of path,label, or class folders."
        ),
    ],
    model: Annotated[
        str | None, typer.Option(metavar="M", help="The model to start from. Default: the one that made the results.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="MODEL", help="The new model's folder. Default: models/NAME-adapted-N."),
    ] = None,
    mapped: Annotated[
        list[str] | None,
        typer.Option(
            "--map",
            metavar="NAME=CLASS",
            help="Read a name, such as Tumor, as this class, or ignore it with NAME=ignore.",
        ),
    ] = None,
    mpp: Annotated[float | None, typer.Option(metavar="X", help="The images' um/px, where the CSV gives none.")] = None,
) -> None:
    """Fit a model's last layer to your corrections, and say whether that made it better."""
    Options(mpp=mpp)  # checks its range
    pairs = [each.rpartition("=") for each in mapped or ()]
    if not all(name for name, _, _ in pairs):
        raise UsageError("--map needs a name and a class. Write it as in --map Tumor=invasive.")
    with needs_extra("models", "Adapting"):
        from wsi_training.adapting import run

    folder, lines = run.adapt(source.expanduser(), model, output, {name: label for name, _, label in pairs}, mpp)
    for line in (*lines, f"The model is in {folder}. Give that folder to `wsi-engine run` as --model."):
        typer.echo(printable(line))
