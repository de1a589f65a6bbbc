"""The script that imports a run into QuPath. It is the same for every run, and finds the results beside itself."""

from importlib.resources import files
from pathlib import Path

from wsi_engine.common.files import write_text
from wsi_engine.common.names import QUPATH_SCRIPT


def write_qupath_script(path: Path) -> None:
    write_text(path, files(__package__).joinpath(QUPATH_SCRIPT).read_text(encoding="utf-8"))
