"""Running the command line as a user does."""

import os
import subprocess
import sys
import time
from unittest import mock

from wsi_engine.cli.app import app

COMMAND = [sys.executable, "-m", "wsi_engine"]


def wsi_engine(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def in_this_process(*arguments):
    """The exit code of a command that imports nothing anew. Its errors are raised."""
    with mock.patch("wsi_engine.cli.run._start"):
        return app([str(each) for each in arguments], standalone_mode=False) or 0


def wait_until(condition, timeout_s=60):
    """Give the condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


def with_site(folder, code, **variables):
    """An environment in which every Python process runs this code as it starts, the engine's children included."""
    (folder / "site").mkdir(exist_ok=True)
    (folder / "site/sitecustomize.py").write_text(code)
    path = os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path} | variables
