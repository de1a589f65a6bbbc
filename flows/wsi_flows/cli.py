"""`wsi-engine flows serve` and `wsi-engine flows watch`. Prefect is imported only when one of them is called."""

import logging
import math
import os
from types import ModuleType
from typing import Annotated

import typer

from wsi_engine.cli.options import with_options
from wsi_engine.common.remote.path import as_path
from wsi_engine.common.text import printable
from wsi_engine.errors import UsageError, needs_extra
from wsi_engine.execution.tuning import tune_process
from wsi_engine.options import Options

app = typer.Typer(no_args_is_help=True, help="Run slides as Prefect flows, and watch a folder for new scans.")

KeepTiles = Annotated[bool, typer.Option("--keep-tiles", help="Keep each slide's tile store beside its results.")]
Limit = Annotated[int, typer.Option(min=1, metavar="N", help="Runs at once, where this command serves them.")]
Port = Annotated[
    int, typer.Option(min=1, max=65535, metavar="N", help="Of the server that is started if none is configured.")
]
_LIMIT = 2
_PORT = 4200


@app.command()
@with_options()
def serve(options: Options, keep_tiles: KeepTiles = False, limit: Limit = _LIMIT, port: Port = _PORT) -> None:
    """Serve the slide and cohort deployments, with these options as their defaults."""
    service = _load_service()
    service.serve(service.Serving(options, keep_tiles, limit, port))


@app.command()
@with_options()
def watch(
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="Where scans arrive; searched recursively.")],
    options: Options,
    settle: Annotated[float, typer.Option(metavar="SECONDS", help="How long a scan must lie still.")] = 30,
    patience: Annotated[
        float, typer.Option(metavar="SECONDS", help="The same, for one that looks unfinished or damaged.")
    ] = 600,
    keep_tiles: KeepTiles = False,
    limit: Limit = _LIMIT,
    port: Port = _PORT,
) -> None:
    """Hand each complete scan to the slide flow, once. With no Prefect server configured, run one and the flows too."""
    for name, seconds in (("settle", settle), ("patience", patience)):
        if not (math.isfinite(seconds) and seconds >= 0):
            raise UsageError(f"--{name} {seconds:g} is out of range. Give a number of seconds, 0 or more.")
    service = _load_service()
    serving = service.Serving(options, keep_tiles, limit, port)
    service.watch(as_path(folder).resolve(), serving, settle_s=settle, patience_s=patience)


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def _load_service() -> ModuleType:
    if os.name != "posix":
        raise UsageError("`wsi-engine flows` needs Linux or macOS. On Windows, run it in WSL or a container.")
    tune_process()
    with needs_extra("flows", "`wsi-engine flows`"):
        from wsi_flows.serve import service

    handler, logger = logging.StreamHandler(), logging.getLogger(__package__)
    handler.setFormatter(_Lines("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    return service
