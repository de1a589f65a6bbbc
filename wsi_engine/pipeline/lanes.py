"""Keeping a few slides under way at once, so that one is planned or written while another is scored."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from wsi_engine.common.files import size_bytes
from wsi_engine.pipeline.engine import Engine
from wsi_engine.slide.sources import Source

_R = TypeVar("_R")
_TICK_S = 0.2
_SMALL_BYTES = 32 << 20


def in_lanes(
    engine: Engine,
    sources: Sequence[Source],
    work: Callable[[Source], _R],
    tick: Callable[[bool], None] = lambda _: None,
) -> Iterator[_R]:
    """Give the outcomes in the order of `sources`. `tick` is told now and then whether a slide has ended."""
    lanes = min(8, max(2, engine.options.threads // 2)) + all(map(_is_small, sources))
    waiting, ordered = iter(sources), deque[Future[_R]]()
    flying: set[Future[_R]] = set()
    with ThreadPoolExecutor(lanes, thread_name_prefix="wsi-slide") as pool:
        try:
            while True:
                for source in islice(waiting, lanes - len(flying)):
                    ordered.append(pool.submit(work, source))
                    flying.add(ordered[-1])
                while ordered and ordered[0] not in flying:
                    yield ordered.popleft().result()
                if not flying:
                    return
                ended, flying = wait(flying, _TICK_S, FIRST_COMPLETED)
                tick(bool(ended))
                for future in ended:
                    future.result()  # a wrong call ends the run at once
        except BaseException:
            engine.stop.set()
            raise


def _is_small(source: Source) -> bool:
    """Such a file spends half its time outside the network, which one more lane fills."""
    with suppress(OSError):
        return not source.is_store and sum(map(size_bytes, source.files())) < _SMALL_BYTES
    return True
