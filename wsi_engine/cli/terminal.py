"""What people see in a terminal: progress and logs on standard error, results on standard output."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    Task,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from wsi_engine.common.text import printable

_LOG_EVERY_S = 30


class _Rate(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(f"{task.speed:.0f} tiles/s" if task.speed and task.fields["tiles"] else "")


class Display:
    """A bar for each slide under way, and one for the batch. Without a terminal, a line now and then."""

    def __init__(self, slides: int) -> None:
        self._console = Console(stderr=True)
        name = TextColumn("{task.description}", markup=False)
        columns = (name, BarColumn(), MofNCompleteColumn(), _Rate(), TimeRemainingColumn())
        self._bars = Progress(
            *columns,
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        self._batch = self._bars.add_task(
            "slides" if slides > 1 else "working", total=slides if slides > 1 else None, tiles=False
        )
        self._slides = slides
        self._tasks: dict[Path, TaskID] = {}
        self._lock = threading.Lock()
        self._logged = time.monotonic()

    def advance(self, slide: Path, done: int, total: int) -> None:
        name = printable(slide.name)
        with self._lock:
            if slide not in self._tasks:
                self._tasks[slide] = self._bars.add_task(name[:40], total=total, completed=done, tiles=True)
                self._bars.update(self._batch, visible=self._slides > 1)
            self._bars.update(self._tasks[slide], completed=done)
            if self._bars.disable and time.monotonic() > self._logged + _LOG_EVERY_S:
                self._logged = time.monotonic()
                task = next(task for task in self._bars.tasks if task.id == self._tasks[slide])
                pace = f", {task.speed:.0f} tiles/s, {task.time_remaining:.0f} s left" if task.speed else ""
                print(f"{name}: {done}/{total} tiles{pace}", file=sys.stderr)
            if done == total:
                self._bars.remove_task(self._tasks.pop(slide))

    def finish(self, slide: Path, out: list[str], errors: list[str]) -> None:
        """Print a slide's lines above the bars."""
        with self._lock:
            if slide in self._tasks:
                self._bars.remove_task(self._tasks.pop(slide))
            self._bars.advance(self._batch)
            self._bars.stop()
            for line in errors:
                print(printable(line), file=sys.stderr)
            for line in out:
                print(printable(line), flush=True)
            self._bars.start()

    @contextmanager
    def shown(self) -> Iterator[None]:
        logger, handler = logging.getLogger("wsi_engine"), _Lines(self._console)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        try:
            with self._bars:
                yield
        except KeyboardInterrupt:
            print("Stopped. Finished work is kept: run the same command to go on.", file=sys.stderr)
            raise
        finally:
            logger.removeHandler(handler)


class _Lines(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.out(printable(record.getMessage()), highlight=False)
