"""Child processes that are started again when they end, and never outlive us, even if we are killed."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

_log = logging.getLogger(__name__)
_GRACE_S = 10
_REST_S = 5


class Child:
    """A context manager around `python -m MODULE`, which is to begin with `take_orders`."""

    def __init__(self, title: str, module: str, orders: object, env: Mapping[str, str], log: Path | None) -> None:
        self._title = title
        self._module = module
        self._orders = orders
        self._env = env
        self._log = log
        self._start()

    def _start(self) -> None:
        with ExitStack() as files:
            log = files.enter_context(self._log.open("ab")) if self._log else None
            # In a session of its own, so that Ctrl-C reaches only us, and we choose the order of stopping.
            self._process = subprocess.Popen(
                [sys.executable, "-m", self._module, json.dumps(self._orders)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**os.environ, "PYTHONSAFEPATH": "1", **self._env},
                start_new_session=True,
            )
        self._started = time.monotonic()

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def keep_up(self) -> None:
        if self.has_ended and time.monotonic() > self._started + _REST_S:
            _log.warning("The %s has ended; starting it again.%s", self._title, f" See {self._log}." * bool(self._log))
            self._stop()
            self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def _stop(self) -> None:
        """Its own children, the flow runs, get the time to report that they were stopped."""
        assert self._process.stdin is not None
        group, deadline = self._process.pid, time.monotonic() + _GRACE_S
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGTERM)
            while time.monotonic() < deadline:
                time.sleep(0.05)
                self._process.poll()
                os.killpg(group, 0)
            os.killpg(group, signal.SIGKILL)
        self._process.stdin.close()
        self._process.wait()


def take_orders() -> Any:
    """In the child: give its orders, and from now on end its process group when the parent is gone."""

    def follow_parent() -> None:
        os.read(0, 1)  # nothing is ever written, so this returns when the parent's end of the pipe closes
        os.killpg(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_S)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=follow_parent, daemon=True).start()
    return json.loads(sys.argv[1])
