"""The one way to start a child process. It may crash without harming its parent, and never outlives it.

`multiprocessing` would import the user's main script again, and would leave its children running after `kill -9`.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from importlib import import_module
from logging.handlers import QueueHandler
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any, Self, TypeVar

from wsi_engine.errors import WsiEngineError
from wsi_engine.execution.tuning import tune_process

_T = TypeVar("_T")
_GRACE_S = 10
"""How long a child's process group has between SIGTERM and SIGKILL."""
_log = logging.getLogger("wsi_engine")


class DiedError(Exception):
    """A child ended or stalled in the middle of a call. The message says how."""


class Child:
    """A Python process that runs the functions that it is sent, one after another. They must be picklable."""

    def __init__(self, preload: str = "", env: Mapping[str, str] | None = None, log: Path | None = None) -> None:
        """The child imports the module `preload` at once. What it prints goes to `log`, or to our standard error."""
        self._env = env or {}
        code = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as child; child.serve(sys.argv[1])"
        with log.open("ab") if log else nullcontext() as file:
            # In a session of its own, so that Ctrl-C reaches only the parent, which then stops it.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, preload, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                env={**os.environ, **self._env},
                start_new_session=True,
            )
        self._replies = SimpleQueue[bytes | None]()
        threading.Thread(target=_receive, args=(self._process.stdout, self._replies), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def start(self, function: Callable[[], object]) -> None:
        """Have the child call a function, in our present folder and environment, and do not wait for it."""
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # it has died, which its replies will show
            _send(self._process.stdin, (function, Path.cwd(), {**os.environ, **self._env}, _log.getEffectiveLevel()))

    def call(self, function: Callable[[], Iterable[_T]], timeout_s: float | None = None) -> Iterator[_T]:
        """Give each item that the function yields in the child, and pass on its log records and its WsiEngineError.

        Raises DiedError if the child ends, or is silent for `timeout_s`.
        """
        self.start(function)
        while True:
            try:
                reply = self._replies.get(timeout=timeout_s)
            except Empty:
                raise DiedError(f"no answer in {timeout_s} s") from None
            if reply is None:
                raise DiedError(f"exit code {self._process.wait()}")
            match pickle.loads(reply):
                case ("item", item):
                    yield item
                case ("log", record):
                    logging.getLogger(record.name).handle(record)
                case ("error", error):
                    raise error
                case _:
                    return

    def stop(self) -> None:
        """End the child and whatever it has started."""
        assert self._process.stdin is not None
        if sys.platform == "win32":
            self._process.kill()
        else:
            _end_group(self._process.pid, self._process.poll)
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        self._process.wait()


def _send(file: IO[bytes], message: object) -> None:
    """Pickled twice, so that the receiving thread only handles bytes and imports nothing."""
    pickle.dump(pickle.dumps(message), file)
    file.flush()


def _receive(file: IO[bytes], messages: SimpleQueue[bytes | None]) -> None:
    """Queue each message, and None once the other process is gone."""
    with file, suppress(EOFError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(file))
    messages.put(None)


def _end_group(group: int, reap: Callable[[], object] = lambda: None) -> None:
    deadline, pause_s = time.monotonic() + _GRACE_S, 0.002
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGTERM)
        while time.monotonic() < deadline:
            time.sleep(pause_s := min(1.3 * pause_s, 0.05))
            reap()
            os.killpg(group, 0)
        os.killpg(group, signal.SIGKILL)


class _Replies(QueueHandler):
    """The child's end of the pipe, for any of its threads. As a log handler, it sends records to the parent."""

    def __init__(self) -> None:
        logging.Handler.__init__(self)
        self._file, self._lock = os.fdopen(os.dup(1), "wb"), threading.Lock()
        os.dup2(2, 1)  # what libraries print must not mix with the replies

    def send(self, *message: object) -> None:
        with self._lock, suppress(BrokenPipeError):
            _send(self._file, message)

    def enqueue(self, record: logging.LogRecord) -> None:
        self.send("log", record)


def serve(preload: str) -> None:
    """The child's main function."""
    replies, calls = _Replies(), SimpleQueue[Any]()

    def follow_parent() -> None:
        _receive(os.fdopen(os.dup(0), "rb"), calls)
        if sys.platform != "win32":
            _end_group(os.getpid())
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    tune_process()
    _log.addHandler(replies)
    _log.propagate = False
    try:
        if preload:
            import_module(preload)
        while call := calls.get():
            function, folder, env, log_level = pickle.loads(call)
            os.chdir(folder)
            os.environ.clear()
            os.environ.update(env)
            _log.setLevel(log_level)
            try:
                for item in function() or ():
                    replies.send("item", item)
                replies.send("end")
            except WsiEngineError as error:
                replies.send("error", error)
    except Exception:  # noqa: BLE001 (at a usual exit, the child would wait for its threads)
        traceback.print_exc()
        os._exit(1)
