import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")

_TAB = """
source ~/.bashrc
read -r -a parts <<< "$(complete -p wsi-engine)"
COMP_WORDS=(wsi-engine "$@"); COMP_CWORD=$#
"${parts[-2]}" wsi-engine
echo "${COMPREPLY[@]}"
"""


@pytest.fixture(scope="module")
def bash(tmp_path_factory):
    """Runs a script in a new home where completion has been installed."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"HOME": str(tmp_path_factory.mktemp("home")), "PATH": path}

    def run(script, *arguments):
        command = ["bash", "-c", script, "bash", *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.split()

    run("wsi-engine --install-completion && true")  # not the last command, or bash would give way to it
    return run


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        (["t"], ["tile", "train"]),
        (["run", "--ov"], ["--overlap"]),
        (["run", "slide.svs", "--stain", "r"], ["reinhard", "ruifrok"]),
        (["run", "--model", "multi"], ["multiscale-cnn"]),
        (["models", "im"], ["import"]),
    ],
)
def test_tab(bash, typed, offered):
    assert bash(_TAB, *typed) == offered


def test_files_are_left_to_the_shell(bash):
    assert bash(_TAB, "run", "sli") == []
    assert "default" in bash("source ~/.bashrc; complete -p wsi-engine")
