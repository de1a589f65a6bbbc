"""`wsi-engine models`: list, describe, import and quantize."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from wsi_engine.cli.options import Inputs
from wsi_engine.common.text import printable
from wsi_engine.errors import UsageError, needs_extra
from wsi_engine.execution.tuning import tune_process
from wsi_engine.options import Options


class _Group(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """`models breast` is short for `models show breast`."""
        return super().resolve_command(ctx, args if args[0] in self.commands else ["show", *args])


models = typer.Typer(cls=_Group)
AsJson = Annotated[bool, typer.Option("--json", help="Print one line of JSON for each model.")]
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A bundled model, a model folder, or a hub name.")]
NewFolder = Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="The new model folder.")]


@models.callback(invoke_without_command=True)
def _list(context: typer.Context, as_json: AsJson = False) -> None:
    """List the bundled models, describe one, or bring your own."""
    if context.invoked_subcommand:
        context.obj = as_json
        return
    from wsi_engine.cli.model_text import model_json, print_listing
    from wsi_engine.model import bundled_names, load_model

    for model in map(load_model, bundled_names()):
        if as_json:
            print(model_json(model))
        else:
            print_listing(model)


@models.command()
def show(context: typer.Context, name: ModelName, as_json: AsJson = False) -> None:
    """Describe a model: what it gives, its scale, training data, licence and measured accuracy."""
    from wsi_engine.cli.model_text import model_json, print_model
    from wsi_engine.model import load_model

    model = load_model(name)
    if as_json or context.obj:
        print(model_json(model))
    else:
        print_model(model)


def _fact(text: str, metavar: str) -> Any:
    return typer.Option(help=text, metavar=metavar)


@models.command("import")
def import_(
    source: Annotated[
        str,
        typer.Argument(metavar="SOURCE", help="An ONNX file, a checkpoint, or a WSInfer or timm folder or hub name."),
    ],
    folder: Annotated[Path, typer.Option("-o", metavar="FOLDER", help="The new model folder.")],
    output: Annotated[
        str | None,
        typer.Option(
            metavar="KIND",
            help="What the model gives: classes (the default), map (a segmenter), values (a regressor or a multi-label "
            "model) or features (an encoder).",
        ),
    ] = None,
    config: Annotated[Path | None, typer.Option(metavar="JSON", help="Its WSInfer or timm config.json.")] = None,
    trust_torchscript: Annotated[
        bool, typer.Option("--trust-torchscript", help="Load TorchScript, a program that runs with your rights.")
    ] = False,
    classes: Annotated[str | None, _fact("In the order of the model's outputs.", "A,B,...")] = None,
    lesions: Annotated[str | None, _fact("From least to most severe, or none.", "A,B,...")] = None,
    carcinoma: Annotated[str | None, _fact("The lesions that are carcinoma, or none.", "A,B,...")] = None,
    values: Annotated[str | None, _fact("Their names, in the order of the outputs.", "A,B,...")] = None,
    cell: Annotated[int | None, _fact("The side of a cell. Default: 8 to 16 um.", "PX")] = None,
    margin: Annotated[int | None, _fact("The border to drop. Default: an eighth, up to 64.", "PX")] = None,
    stride: Annotated[int | None, _fact("Input pixels to an output pixel. Default: measured.", "PX")] = None,
    mpp: Annotated[float | None, _fact("The scale of a tile, in um/px.", "X")] = None,
    tile: Annotated[str | None, _fact("The size of a tile at that scale.", "N|WxH")] = None,
    resize: Annotated[str | None, _fact("The size that the network takes, if another.", "N|WxH")] = None,
    scaling: Annotated[str | None, _fact("imagenet, 0..1, -1..1 or 0..255.", "KIND")] = None,
    mean: Annotated[str | None, _fact("In place of --scaling, for pixels of 0 to 1.", "R,G,B")] = None,
    std: Annotated[str | None, _fact("Goes with --mean.", "R,G,B")] = None,
    bgr: Annotated[bool, typer.Option("--bgr", help="The network takes blue first.")] = False,
    architecture: Annotated[str | None, _fact("A checkpoint's architecture in timm.", "NAME")] = None,
    scores: Annotated[str | None, _fact("logits or probabilities, where it is unclear.", "KIND")] = None,
    graph_output: Annotated[str | None, _fact("Which of an ONNX graph's outputs to use.", "NAME")] = None,
    name: Annotated[str | None, _fact("Default: the folder's name.", "TEXT")] = None,
    licence: Annotated[str | None, _fact("The model's licence.", "TEXT")] = None,
    training_data: Annotated[str | None, _fact("What it was trained on.", "TEXT")] = None,
) -> None:
    """Make a model folder from a model trained elsewhere, and check it against the original.

    What its files do not say is asked on a terminal, and must be given as flags elsewhere.
    """
    arguments = dict(locals())
    from wsi_engine.cli.model_text import print_model

    with needs_extra("models", "Importing a model"):
        from wsi_engine.model.convert.facts import Facts
        from wsi_engine.model.convert.importer import import_model

    def ask(question: str) -> str:
        return str(typer.prompt(printable(question), prompt_suffix="\n> ", err=True))

    imported = import_model(
        source,
        folder.expanduser(),
        {fact: value for fact, value in arguments.items() if fact in Facts.model_fields},
        config=config and config.expanduser(),
        trust_torchscript=trust_torchscript,
        ask=ask if sys.stdin and sys.stdin.isatty() else None,
    )
    check = f"within {imported.difference:.1e} of {imported.checked_against}, on synthetic tiles"
    print_model(imported.model, ("checked", check))


@models.command()
def quantize(
    name: ModelName,
    inputs: Inputs,
    output: NewFolder,
    mpp: Annotated[float | None, typer.Option(metavar="X", help="The slides' scale, in place of their own.")] = None,
    tiles: Annotated[int, typer.Option(metavar="N", min=1, max=100_000, help="Tiles to compare on.")] = 1000,
) -> None:
    """Copy a model with an 8-bit graph for the CPU, if that gives the same class for 99% of these slides' tiles."""
    tune_process()
    with needs_extra("models", "Quantizing a model"):
        from wsi_engine.model.convert.quantize import (
            CALIBRATION_TILES,
            MIN_CHECKED_TILES,
            quantize,
            require_quantizable,
        )
    from wsi_engine.cli.model_text import print_quantized
    from wsi_engine.model import load_model
    from wsi_engine.model.folder import new_folder
    from wsi_engine.pipeline.engine import Engine
    from wsi_engine.pipeline.sampling import draw_places, read_places
    from wsi_engine.slide.sources import find_sources

    require_quantizable(load_model(name))
    output = output.expanduser()
    with new_folder(output) as trial, Engine(Options(model=name, mpp=mpp, overlap=0)) as engine:
        places = draw_places(engine, find_sources(inputs), CALIBRATION_TILES + tiles)
        calibration, held_out = places[:CALIBRATION_TILES], places[CALIBRATION_TILES:]
        if len(held_out) < MIN_CHECKED_TILES:
            needed = CALIBRATION_TILES + MIN_CHECKED_TILES
            remedy = "Raise --tiles" if tiles < MIN_CHECKED_TILES else "Add slides"
            raise UsageError(f"{len(places)} tiles of tissue were drawn, and {needed} are needed. {remedy}.")
        print(f"Calibrating on {len(calibration)} tiles, and comparing on {len(held_out)} others.", file=sys.stderr)
        fp32, int8 = quantize(load_model(name), list(read_places(calibration)), read_places(held_out), trial)
    print_quantized(load_model(output), fp32, int8)
