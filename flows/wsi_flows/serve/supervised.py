"""A child process that is started again when it ends."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Self

from wsi_engine.execution.child import Child

_log = logging.getLogger(__name__)
_REST_S = 5


class Supervised:
    """A context manager around a child that runs `function`, which is not meant to return."""

    def __init__(self, title: str, function: Callable[[], None], env: Mapping[str, str], log: Path | None) -> None:
        self._title = title
        self._function = function
        self._env = {"PYTHONSAFEPATH": "1", **env}  # so that its own children import nothing from the current folder
        self._log = log
        self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.stop()

    @property
    def has_ended(self) -> bool:
        return self._child.has_ended

    def keep_up(self) -> None:
        if self.has_ended and time.monotonic() > self._started + _REST_S:
            _log.warning(
                "The %s has ended; starting it again.%s", self._title, f" See {self._log}." if self._log else ""
            )
            self._child.stop()
            self._start()

    def _start(self) -> None:
        self._child = Child(env=self._env, log=self._log)
        self._child.start(partial(_run_and_exit, self._function))
        self._started = time.monotonic()


def _run_and_exit(function: Callable[[], None]) -> None:
    function()
    os._exit(0)
