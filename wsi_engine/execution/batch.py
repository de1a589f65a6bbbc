"""Keeping a few slides under way at once, so that one is planned or written while another is scored."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from queue import SimpleQueue
from typing import Generic, TypeAlias, TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")
Progress = Callable[[int, int], None]
"""Told how much is done and how much there is, from any thread."""


@dataclass(frozen=True)
class Started:
    index: int


@dataclass(frozen=True)
class Advanced:
    index: int
    done: int
    total: int


@dataclass(frozen=True)
class Ended(Generic[_R]):
    index: int
    outcome: _R


Event: TypeAlias = Started | Advanced | Ended[_R]


def run_overlapped(
    work: Callable[[_T, Progress], _R], items: Mapping[int, _T], at_once: int, stop: threading.Event
) -> Iterator[Event[_R]]:
    """An item's `Started` is given before its work begins. An error or an interruption sets `stop`."""
    waiting, running = iter(items), 0
    events = SimpleQueue[Advanced | Future[Ended[_R]]]()

    def work_on(index: int) -> Ended[_R]:
        return Ended(index, work(items[index], lambda done, total: events.put(Advanced(index, done, total))))

    with ThreadPoolExecutor(at_once, thread_name_prefix="wsi-slide") as pool:
        try:
            while True:
                for index in islice(waiting, at_once - running):
                    yield Started(index)
                    pool.submit(work_on, index).add_done_callback(events.put)
                    running += 1
                if not running:
                    return
                event = events.get()
                if isinstance(event, Advanced):
                    yield event
                else:
                    running -= 1
                    yield event.result()
        except BaseException:
            stop.set()
            raise


def in_order(events: Iterable[Event[_R]]) -> Iterator[_R]:
    """The outcomes of the items 0, 1, 2 and so on, each as soon as those before it have ended."""
    ended: dict[int, _R] = {}
    index = 0
    for event in events:
        if isinstance(event, Ended):
            ended[event.index] = event.outcome
        while index in ended:
            yield ended.pop(index)
            index += 1
