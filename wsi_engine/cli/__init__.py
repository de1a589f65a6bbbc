"""The command line. Each command imports what it needs when it is called, so that `--help` answers at once."""

from wsi_engine.cli.app import main

__all__ = ["main"]
