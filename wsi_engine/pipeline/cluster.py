"""Running the same blocks on a `dask.distributed` cluster."""

import logging
import threading
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from dataclasses import replace
from itertools import islice
from queue import Empty, SimpleQueue
from typing import TypeVar

from distributed import Client, Future, KilledWorker

from wsi_engine.errors import TransientError, UsageError, explain
from wsi_engine.pipeline.blocks import Block, Job, Prepared, prepare, score
from wsi_engine.pipeline.threads import Stopped

_R = TypeVar("_R")
_log = logging.getLogger(__name__)
_CONNECT_S = 15
_LINGER_S = 5.0
"""A worker is not told that a slide is done, so it closes one that no block has asked for in this long."""
_BLOCKS_A_THREAD = 2
"""One being worked on, and one waiting, so that no worker idles while a result travels."""


class Cluster:
    def __init__(self, scheduler: str | Client, stop: threading.Event) -> None:
        self._stop = stop
        self._owned = not isinstance(scheduler, Client)
        try:
            self._client = (
                scheduler
                if isinstance(scheduler, Client)
                else Client(scheduler, timeout=_CONNECT_S, set_as_default=False)
            )
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(
                f"--scheduler {scheduler}: no Dask scheduler answers there ({explain(error)}). "
                "Start one with `dask scheduler`, and give its address, such as tcp://HOST:8786."
            ) from error

    def run(
        self,
        job: Job,
        blocks: Iterable[Block],
        finish: Callable[[Job, Prepared], _R],
        on_done: Callable[[_R], None],
    ) -> None:
        job = replace(job, linger_s=_LINGER_S)
        waiting, ended = iter(blocks), SimpleQueue["Future[_R]"]()
        flying: set[Future[_R]] = set()
        try:
            threads, gpus = self._capacity()
            while True:
                for block in islice(waiting, max(0, _BLOCKS_A_THREAD * max(1, threads) - len(flying))):
                    future = self._submit(
                        job, block, finish, on_gpu=bool(gpus) and finish is score and job.backend != "onnx"
                    )
                    flying.add(future)
                    future.add_done_callback(ended.put)
                if not flying:
                    return
                if self._stop.is_set():
                    raise Stopped
                try:
                    future = ended.get(timeout=1)
                except Empty:
                    threads, gpus = self._capacity()
                    continue
                flying.remove(future)
                on_done(self._result(job, future))
                future.release()
        finally:
            for future in flying:
                future.release()

    def _submit(self, job: Job, block: Block, finish: Callable[[Job, Prepared], _R], *, on_gpu: bool) -> "Future[_R]":
        name = f"block-{uuid.uuid4().hex}"
        if not on_gpu:
            return self._client.submit(_whole_block, job, block, finish, key=name)
        prepared = self._client.submit(prepare, job, block, key=f"prepare-{uuid.uuid4().hex}")
        return self._client.submit(finish, job, prepared, key=name, resources={"GPU": 1})

    def _result(self, job: Job, future: "Future[_R]") -> _R:
        try:
            return future.result()
        except KilledWorker as error:
            raise TransientError(
                f"{job.path}: every worker that read it died. Check the file, and the workers' logs and memory."
            ) from error
        except (CancelledError, OSError) as error:
            raise self._lost(error) from error

    def _capacity(self) -> tuple[int, int]:
        """The cluster's threads and GPUs now: workers come and go."""
        try:
            workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
        except OSError as error:
            raise self._lost(error) from error
        if not workers:
            _log.warning("The Dask scheduler has no workers yet; waiting for one.")
        return sum(each["nthreads"] for each in workers), sum("GPU" in each["resources"] for each in workers)

    def _lost(self, error: BaseException) -> TransientError:
        return TransientError(
            f"The Dask scheduler was lost ({type(error).__name__}). Run again: finished blocks are kept."
        )

    def close(self) -> None:
        if self._owned:
            self._client.close()


def _whole_block(job: Job, block: Block, finish: Callable[[Job, Prepared], _R]) -> _R:
    return finish(job, prepare(job, block))
