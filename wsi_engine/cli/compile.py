"""`wsi-engine compile`."""

import sys
from typing import Annotated, Literal

import typer

from wsi_engine.common.text import printable


def compile_command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A bundled model or a model folder.")],
    precision: Annotated[
        Literal["fp16", "fp32"] | None,
        typer.Option(case_sensitive=False, help="Default: fp16, or fp32 if that disagrees with the reference."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Build again, whatever the cache holds.")] = False,
) -> None:
    """Build a model's TensorRT engine for this GPU, check it and print its path. A run does so on first use."""
    from wsi_engine.backends.gpu import compile_model
    from wsi_engine.cli.terminal import Display
    from wsi_engine.model import load_model

    loaded = load_model(model)
    with Display(1).shown():
        compiled = compile_model(loaded, precision, rebuild=force)
    device = compiled.backend.device
    print(
        f"{printable(device.description)}, for batches of up to {device.max_batch}. "
        f"Results differ from the reference by at most {compiled.difference:.2g}.",
        file=sys.stderr,
    )
    print(printable(str(compiled.path)))
