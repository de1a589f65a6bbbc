"""The scripts that import a run into QuPath, and export annotations from it. They find the results beside them."""

from importlib.resources import files
from pathlib import Path

from wsi_engine.common.files import write_text
from wsi_engine.common.names import QUPATH_SCRIPT


def write_qupath_script(path: Path, exporting: bool = False) -> None:
    script = files(__package__).joinpath(QUPATH_SCRIPT).read_text(encoding="utf-8")
    write_text(path, script.replace("exporting = false", "exporting = true") if exporting else script)
