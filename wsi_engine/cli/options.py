"""The arguments and flags that several commands share."""

from collections.abc import Callable
from dataclasses import Field
from typing import Annotated, Any

import typer

from wsi_engine.common.signatures import spread_options
from wsi_engine.options import Options

_TYPES: dict[str, Any] = {"output": str, "model": list[str], "roi": str | None, "scheduler": str | None}
"""Where Python takes more than a command line can give."""
Inputs = Annotated[
    list[str],
    typer.Argument(
        metavar="INPUT",
        help="Slides, images, tile stores, folders, or CSV lists with a `path` column. Each may be a URL.",
    ),
]
TilePx = Annotated[
    int | None, typer.Option("--tile", metavar="PX", help="The side of an encoder's tiles. Default: its own.")
]
TileMpp = Annotated[float | None, typer.Option(metavar="X", help="The um/px of an encoder's tiles. Default: 0.5.")]


def _model_names() -> list[str]:
    """For the shell. Where none fits what is typed, it offers files."""
    from wsi_engine.model.folder import bundled_names

    return bundled_names()


def _flag(option: Field[Any]) -> Any:
    flag = typer.Option(
        *(["--output", "-o"] if option.name == "output" else ["--" + option.name.replace("_", "-")]),
        case_sensitive=False,
        autocompletion=_model_names if option.name == "model" else None,
        **option.metadata,
    )
    return Annotated[_TYPES.get(option.name, option.type), flag]


def with_options(*, without: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each field of `Options`, and hand them to its `options` parameter as one object."""
    return lambda command: spread_options(command, _flag, without, defaults={"model": [Options.model]})
