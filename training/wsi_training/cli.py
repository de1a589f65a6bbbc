"""The `train` command. PyTorch is imported only when it runs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from wsi_engine.cli.options import TileMpp, TilePx
from wsi_engine.common.text import printable
from wsi_engine.errors import UsageError, needs_extra

_SLIDE_LABELS = "slide-labels"


def _for_slides(metavar: str, text: str, **limits: Any) -> Any:
    return typer.Option(metavar=metavar, help=f"For {_SLIDE_LABELS}. {text}", **limits)


def train(
    recipe: Annotated[
        str, typer.Argument(metavar="RECIPE", help="A TOML file, one of our recipes by name, or slide-labels.")
    ],
    data: Annotated[
        Path | None,
        typer.Option(help="Class folders or a CSV of path,label; or the folder from which the recipe's paths start."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="The model folder. Default: models/NAME.")
    ] = None,
    mpp: Annotated[float | None, typer.Option(metavar="X", help="The images' um/px, where the CSV gives none.")] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="FROM", help="Start from: pretrained, random, a weights file or a model.")
    ] = None,
    epochs: Annotated[int | None, typer.Option(min=1, metavar="N", help="Overrides the recipe's.")] = None,
    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="What trains.")] = "auto",
    restart: Annotated[bool, typer.Option("--restart", help="Replace the model and checkpoints in DIR.")] = False,
    encoder: Annotated[str | None, _for_slides("ENCODER", "What embeds the slides, as for `embed --model`.")] = None,
    tile_px: TilePx = None,
    tile_mpp: TileMpp = None,
    features: Annotated[Path | None, _for_slides("DIR", "Where slides are embedded. Default: MODEL-features.")] = None,
    positive: Annotated[
        list[str] | None, _for_slides("A,B,...", "The classes that the score speaks of. Default: the rarest.")
    ] = None,
    sensitivity: Annotated[float | None, _for_slides("X", "Set the label's threshold for this sensitivity.")] = None,
    folds: Annotated[int | None, _for_slides("N", "Folds by patient. Default: 10.", min=2, max=20)] = None,
) -> None:
    """Train a model from labelled images or from slide labels, and report on what was held out."""
    from wsi_engine.options import Options
    from wsi_training.recipe import load_recipe

    Options(mpp=mpp)  # checks its range
    flags: dict[str, Any] = {"encoder": encoder, "tile_px": tile_px, "tile_mpp": tile_mpp, "features": features}
    flags |= {"positive": positive or None, "sensitivity": sensitivity, "folds": folds}
    given = {name: value for name, value in flags.items() if value is not None}
    if recipe == _SLIDE_LABELS:
        if not data or weights or restart:
            raise UsageError(f"{recipe} needs --data labels.csv, and takes neither --weights nor --restart.")
        _slide_labels(data, output or Path("models", recipe), device, given | {"mpp": mpp, "epochs": epochs})
        return
    if given:
        flag = next(iter(given)).removesuffix("_px").replace("_", "-")
        raise UsageError(
            f"--{flag} is for `wsi-engine train {_SLIDE_LABELS}`. Leave it out; a recipe has its own keys."
        )
    loaded, folder = load_recipe(recipe)
    loaded = loaded.overridden(weights, epochs)
    with needs_extra("train", "Training"):
        from wsi_training import train as training

    output = output or Path("models", Path(loaded.card.name).name)
    model = training.train(loaded, output, recipe_folder=folder, data=data, mpp=mpp, device=device, restart=restart)
    for name, value in model.card.accuracy.items():
        typer.echo(f"{value:6.3f}  {name}")
    typer.echo(f"The model is in {model.folder}. Give that folder to `wsi-engine run` as --model.")


def _slide_labels(table: Path, output: Path, device: str, choices: dict[str, Any]) -> None:
    with needs_extra("train", "Training"):
        from wsi_training.evaluation.cli import describe
        from wsi_training.evaluation.report import PAGE_FILE
        from wsi_training.slide_labels.train import Choices, train_slide_labels
        from wsi_training.train import choose_device

    model, evaluation = train_slide_labels(
        table.expanduser(), output.expanduser(), Choices(**choices), choose_device(device)
    )
    use = "Give that folder to `wsi-engine run` as --model."
    if not model.card.has_graph:
        use = "It holds no encoder, so `wsi-engine run` takes it for .h5 files only. For slides, train with --encoder."
    for line in evaluation.caveats:
        typer.echo(printable(line), err=True)
    for line in (
        *describe(evaluation),
        f"The report: {model.folder / PAGE_FILE}",
        f"The model is in {model.folder}. {use}",
    ):
        typer.echo(printable(line))
