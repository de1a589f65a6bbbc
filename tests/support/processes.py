"""Running the command line as a user does."""

import subprocess
import sys
import time

COMMAND = [sys.executable, "-m", "wsi_engine"]


def wsi_engine(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def wait_until(condition, timeout_s=60):
    """Give the condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value
