"""`wsi-engine figure`."""

from pathlib import Path
from typing import Annotated

import typer

from wsi_engine.common.text import printable
from wsi_engine.errors import UsageError, explain


def figure(
    result: Annotated[Path, typer.Argument(metavar="RESULT", help="One slide's folder of results.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="A .png, .svg or .pdf file.")],
    name: Annotated[
        str | None, typer.Option("--class", metavar="NAME", help="A class or value. Default: any carcinoma.")
    ] = None,
    crop: Annotated[
        tuple[int, int, int, int] | None,
        typer.Option(metavar="LEFT TOP RIGHT BOTTOM", help="In level-0 pixels, as QuPath counts."),
    ] = None,
    opacity: Annotated[float, typer.Option(metavar="X", help="Of the heatmap, from 0 to 1.")] = 0.5,
    width_mm: Annotated[float, typer.Option(metavar="X", help="Of the whole figure.")] = 120,
    dpi: Annotated[int, typer.Option(metavar="N", help="The resolution.")] = 300,
) -> None:
    """Draw one class's probability over the tissue, with a colour bar and a scale bar."""
    from wsi_engine.common.files import atomic
    from wsi_engine.result import load

    if output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"{output}: is of no kind that we draw. End its name in .png, .svg or .pdf.")
    drawn = load(result).figure(name, crop=crop, opacity=opacity, width_mm=width_mm, dpi=dpi)
    try:
        with atomic(output) as temporary:
            drawn.savefig(temporary)
    except OSError as error:
        raise UsageError(f"{output}: cannot be written ({explain(error)}). Give -o another file.") from error
    print(printable(str(output)))
