"""Working through a batch in a child process, so that an item that crashes it costs no other item."""

import atexit
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TypeVar

from wsi_engine.errors import TransientError
from wsi_engine.execution.batch import Advanced, Ended, Event, Started
from wsi_engine.execution.child import Child, DiedError

_T = TypeVar("_T")
_R = TypeVar("_R")
_spare: list[Child] = []
"""A child is kept for the next batch, which then need not import the libraries or load the model again."""


def start_child_early(preload: str) -> None:
    """Let the next batch's child import a module while this process does its own imports."""
    _spare.append(Child(preload))


def run_isolated(
    batch: Callable[[Mapping[int, _T]], Iterator[Event[_R]]],
    items: Mapping[int, _T],
    on_crash: Callable[[_T, DiedError], _R],
) -> Iterator[Advanced | Ended[_R]]:
    """Give the events of `batch(items)`, run in a child.

    If the child dies, each item that was under way is tried alone in a new one, and then the batch goes on. An item
    that ends a child alone gets its outcome from `on_crash`.
    """
    waiting = dict(items)
    while waiting:
        under_way = set[int]()
        try:
            for event in _in_child(partial(batch, waiting)):
                if isinstance(event, Started):
                    under_way.add(event.index)
                    continue
                if isinstance(event, Ended):
                    under_way.remove(event.index)
                    del waiting[event.index]
                yield event
        except DiedError as died:
            if waiting and not under_way:
                raise TransientError(f"The engine's process ended between slides ({died}). Run again.") from None
        for index in sorted(under_way):
            item, ended = waiting.pop(index), False
            try:
                for event in _in_child(partial(batch, {index: item})):
                    if not isinstance(event, Started):
                        ended = isinstance(event, Ended)
                        yield event
            except DiedError as died:
                if not ended:
                    yield Ended(index, on_crash(item, died))


def _in_child(function: Callable[[], Iterator[_T]]) -> Iterator[_T]:
    try:
        child = _spare.pop()
    except IndexError:
        child = Child()
    if child.has_ended:
        child.stop()
        child = Child()
    try:
        yield from child.call(function)
    except BaseException:
        child.stop()
        raise
    if _spare:
        child.stop()
    else:
        _spare.append(child)


@atexit.register
def _stop_spare() -> None:
    while _spare:
        _spare.pop().stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_spare.clear)
