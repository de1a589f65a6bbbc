"""The `train` command. PyTorch is imported only when it runs."""

from pathlib import Path
from typing import Annotated

import typer

from wsi_engine.errors import needs_extra


def train(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A TOML file, or one of our recipes by name.")],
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
) -> None:
    """Train a model from labelled images, and report on those held out. Run it again to resume."""
    from wsi_engine.options import Options
    from wsi_training.recipe import load_recipe

    Options(mpp=mpp)  # checks its range
    loaded, folder = load_recipe(recipe)
    loaded = loaded.overridden(weights, epochs)
    with needs_extra("train", "Training"):
        from wsi_training import train as training

    output = output or Path("models", Path(loaded.card.name).name)
    model = training.train(loaded, output, recipe_folder=folder, data=data, mpp=mpp, device=device, restart=restart)
    for name, value in model.card.accuracy.items():
        typer.echo(f"{value:6.3f}  {name}")
    typer.echo(f"The model is in {model.folder}. Give that folder to `wsi-engine run` as --model.")
