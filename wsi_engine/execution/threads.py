"""Running blocks on this machine's threads, with Dask."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol, TypeVar

from wsi_engine.errors import Stopped
from wsi_engine.execution.blocks import Block, Finished, Prepared, finish, prepare

_T = TypeVar("_T")
_R = TypeVar("_R")


class Scheduler(Protocol):
    def run(self, blocks: Iterable[Block], on_done: Callable[[Finished], None]) -> None:
        """Prepare and finish every block, calling `on_done` on the caller's thread as each ends."""

    def close(self) -> None: ...


class Threads:
    """One pool serves all slides and stages of a run, so that they never ask for more cores than there are."""

    def __init__(self, count: int, stop: threading.Event) -> None:
        self._count = count
        self._stop = stop
        self._pool = ThreadPoolExecutor(count, thread_name_prefix="wsi-worker")

    def submit(self, function: Callable[..., _R], /, *arguments: Any) -> Future[_R]:
        return self._pool.submit(self._unless_stopped, function, *arguments)

    def map(self, function: Callable[[_T], _R], items: Iterable[_T], /) -> list[_R]:
        return list(self._pool.map(partial(self._unless_stopped, function), items))

    def run(self, blocks: Iterable[Block], on_done: Callable[[Finished], None]) -> None:
        from dask.local import get_async

        def task(block: Block) -> deque[Finished]:
            """In a container that `on_done` empties, since Dask keeps every result until the end."""
            return deque([finish(block, self._prepare(block))])

        # Dask starts ready tasks in the order of their keys, last first; blocks come fullest first.
        graph = {("block", -block.index): (partial(task, block),) for block in blocks}
        callbacks = [(None, None, None, lambda _key, result, *_: on_done(result.pop()), None)]
        get_async(self.submit, self._count, graph, list(graph), callbacks=callbacks, chunksize=1)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _prepare(self, block: Block) -> Prepared:
        return prepare(block)

    def _unless_stopped(self, function: Callable[..., _R], *arguments: Any) -> _R:
        if self._stop.is_set():
            raise Stopped
        return function(*arguments)


class Feeding(Threads):
    """For a GPU: these threads only wait, first for the cores and then for the GPU, so that no core has to."""

    def __init__(self, cores: Threads) -> None:
        super().__init__(blocks_to_feed(cores._count), cores._stop)
        self._cores = cores

    def _prepare(self, block: Block) -> Prepared:
        return self._cores.submit(prepare, block).result()


def blocks_to_feed(cores: int) -> int:
    """How many blocks are under way at once: one on each core, and enough at the GPU to fill its next batches."""
    return cores + cores // 2 + 4
