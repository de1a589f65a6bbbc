"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

Report = Callable[[int, int, str], None]
"""Takes the steps done, the steps in all, and a note."""
_LINE_EVERY_S = 30


def say(text: str) -> None:
    Console(stderr=True).print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def stage(title: str) -> Iterator[Report]:
    console = Console(stderr=True)
    columns = (
        TextColumn(title),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}"),
    )
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        task, printed = progress.add_task("", total=None), time.monotonic()

        def report(done: int, total: int, note: str) -> None:
            nonlocal printed
            progress.update(task, completed=done, total=total, description=note)
            if not console.is_terminal and (done == total or time.monotonic() - printed > _LINE_EVERY_S):
                left_s = progress.tasks[0].time_remaining
                say(f"{title} {done}/{total} {note}" + (f" ({timedelta(seconds=left_s)} left)" if left_s else ""))
                printed = time.monotonic()

        yield report
