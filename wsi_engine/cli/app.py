"""The commands by name, and how errors become exit codes."""

import io
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from wsi_engine.common.text import printable
from wsi_engine.common.version import __version__
from wsi_engine.errors import UsageError, WsiEngineError

_COMMANDS = {
    "run": "wsi_engine.cli.run:run",
    "embed": "wsi_engine.cli.run:embed",
    "tile": "wsi_engine.cli.run:tile",
    "view": "wsi_engine.cli.view:view",
    "figure": "wsi_engine.cli.figure:figure",
    "info": "wsi_engine.cli.info:info",
    "models": "wsi_engine.cli.models:models",
    "compile": "wsi_engine.cli.compile:compile_command",
    "adapt": "wsi_training.adapting.cli:adapt",
    "train": "wsi_training.cli:train",
    "evaluate": "wsi_training.evaluation.cli:evaluate",
    "flows": "wsi_flows.cli:app",
}
"""Each is a function or a Typer application."""


class _Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in _COMMANDS:
            return None
        module, name = _COMMANDS[cmd_name].split(":")
        target = getattr(import_module(module), name)
        holder = typer.Typer(add_completion=False, rich_markup_mode=None)
        if isinstance(target, typer.Typer):
            holder.add_typer(target, name=cmd_name)
        else:
            holder.command(cmd_name)(target)
        command = typer.main.get_group(holder).commands[cmd_name]
        command.short_help = command.get_short_help_str(limit=200)  # its whole first sentence, not cut at the margin
        return command


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"wsi-engine {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Heatmaps, lesions and a label from whole-slide images. For research only, not for diagnosis."""


def main() -> None:
    """Exit with 0 if all is done, 1 if something failed or is incomplete, and 2 on a wrong call."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error does, for a name that it cannot show
    try:
        app(prog_name="wsi-engine")
    except WsiEngineError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
