"""Calling a function in a process of its own, which may crash without taking ours along."""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, cast

from wsi_engine.errors import Stopped, UsageError

_R = TypeVar("_R")
_PULSE_S = 0.25
Count = Callable[[int, int], None]
"""Told how much is done, and how much there is."""


class DiedError(Exception):
    """Its argument is the exit code."""


def call_apart(function: Callable[[Count], _R], count: Count, stop: threading.Event) -> _R:
    """The function and its result must bear pickling. Of its errors, only a UsageError is passed on as it is."""
    code = f"from wsi_engine.execution import tuning; tuning.tune_process(); from {__name__} import serve; serve()"
    command = [sys.executable, "-P", "-c", code]
    # In a session of its own, so that Ctrl-C reaches only us. It ends when its input closes: when we stop, or die.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as child:
        assert child.stdin is not None and child.stdout is not None
        pickle.dump(function, child.stdin)
        child.stdin.flush()
        with suppress(EOFError, pickle.UnpicklingError):  # it died, perhaps in the middle of a report
            while not stop.is_set():
                match pickle.load(child.stdout):
                    case ("count", done, total):
                        count(done, total)
                    case ("result", result):
                        return cast(_R, result)
                    case ("usage", message):
                        raise UsageError(message)
            raise Stopped
    raise DiedError(child.returncode)


def serve() -> None:
    """The other process: takes the function on standard input, and reports on standard output."""
    channel, reporting = os.dup(1), threading.Lock()
    os.dup2(2, 1)  # what libraries print must not mix with the reports
    function = pickle.load(sys.stdin.buffer)

    def report(*message: object) -> None:
        with reporting, suppress(BrokenPipeError), os.fdopen(channel, "wb", closefd=False) as file:
            pickle.dump(message, file)

    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    def keep_parent_awake() -> None:
        while True:
            time.sleep(_PULSE_S)
            report("alive")

    for duty in (end_with_parent, keep_parent_awake):
        threading.Thread(target=duty, daemon=True).start()
    try:
        report("result", function(lambda done, total: report("count", done, total)))
    except UsageError as error:
        report("usage", str(error))
