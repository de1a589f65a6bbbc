"""Running the same blocks on a `dask.distributed` cluster."""

import asyncio
import logging
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from queue import Empty, SimpleQueue

from distributed import Client, Future, KilledWorker, Security
from distributed.comm.core import connect

from wsi_engine.backends import open_backend
from wsi_engine.errors import BackendError, Stopped, TransientError, UsageError, explain
from wsi_engine.execution.blocks import Block, Finished, Prepared, finish, prepare
from wsi_engine.execution.gpu_workers import GPU_SHARE, LOCAL_GPUS, Workers, start_gpu_workers
from wsi_engine.execution.tuning import tune_worker

_log = logging.getLogger(__name__)
_CONNECT_S = 15
_LINGER_S = 5.0
"""A worker is not told that a slide is done, so it closes one that no block has asked for in this long."""
_BLOCKS_A_THREAD = 2
"""One being worked on, and one waiting, so that no worker idles while a result travels."""
_POLL_S = 1.0
_TRIES = 3


@dataclass(frozen=True)
class _Access:
    """What it takes to reach a scheduler. Unlike a Client, it can be handed to another process."""

    address: str
    security: Security = field(default_factory=Security, repr=False)

    def __str__(self) -> str:
        return self.address


class Cluster:
    def __init__(self, scheduler: str | Client | _Access, stop: threading.Event, cores: int) -> None:
        self._stop = stop
        self._owned = not isinstance(scheduler, Client)
        self._local = start_gpu_workers(cores) if scheduler == LOCAL_GPUS else None
        self._logged = threading.Lock()
        try:
            if isinstance(scheduler, Client):
                self._client = scheduler
            elif self._local is not None:
                self._client = Client(self._local, timeout=_CONNECT_S, set_as_default=False)
            else:
                self._client = _connect(scheduler if isinstance(scheduler, _Access) else _Access(scheduler))
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(
                f"--scheduler {scheduler}: no Dask scheduler answers there ({explain(error)}). "
                "Start one with `dask scheduler`, and give its address, such as tcp://HOST:8786."
            ) from error

    def run(self, blocks: Iterable[Block], on_done: Callable[[Finished], None]) -> None:
        waiting, ended = iter(blocks), SimpleQueue["Future[Finished]"]()
        ready = deque(islice(waiting, 1))
        if not ready:
            return
        first = ready[0]
        wants_gpu = bool(first.models) and first.backend != "onnx"
        needs_gpu = wants_gpu and first.backend != "auto"
        in_flight: dict[Future[Finished], tuple[Block, Workers | None]] = {}
        tries = Counter[int]()
        workers, polled = self._workers(), time.monotonic()
        gpu_seen = polled
        try:
            while True:
                room = _BLOCKS_A_THREAD * max(1, workers.threads) - len(in_flight) - len(ready)
                ready.extend(islice(waiting, max(0, room)))
                while ready and (workers.gpus if needs_gpu else workers.threads):
                    block, assigned = ready.popleft(), workers if wants_gpu and workers.gpus else None
                    future = self._submit(block, assigned)
                    in_flight[future] = block, assigned
                    future.add_done_callback(ended.put)
                if not in_flight and not ready:
                    return
                if self._stop.is_set():
                    raise Stopped
                with suppress(Empty):
                    future = ended.get(timeout=_POLL_S)
                    if in_flight.pop(future, None):
                        on_done(self._result(first, future))
                        future.release()
                if time.monotonic() < polled + _POLL_S:
                    continue
                workers, polled = self._workers(workers), time.monotonic()
                if workers.gpus or not workers.cpus:
                    gpu_seen = polled
                elif needs_gpu and polled > gpu_seen + _CONNECT_S:
                    raise BackendError(
                        f"--backend {first.backend}: no worker of the cluster has a GPU. "
                        "Start one with `dask worker ADDRESS --resources GPU=1`, or use --backend onnx."
                    )
                for future, (block, assigned) in list(in_flight.items()):
                    if assigned and not future.done() and not workers.can_finish_for(assigned):
                        tries[block.index] += 1
                        if tries[block.index] == _TRIES:
                            raise self._killed(block)
                        ready.append(in_flight.pop(future)[0])
                        future.release()
        finally:
            for future in in_flight:
                future.release()

    def _submit(self, block: Block, assigned: Workers | None) -> "Future[Finished]":
        """Without `assigned` workers no GPU is used. Those with a GPU score; they also prepare if all have one."""
        name, submit = f"block-{uuid.uuid4().hex}", self._client.submit
        block = replace(block, slide=replace(block.slide, linger_s=_LINGER_S))
        if block.models and self._logged.acquire(blocking=False):
            self._log_backend(block, assigned)
        if assigned is None:
            return submit(_whole_block, replace(block, backend="onnx"), key=name)
        if not assigned.cpus:
            return submit(_whole_block, block, key=name, workers=sorted(assigned.readers))
        prepared = submit(_prepare, block, key=f"prepare-{uuid.uuid4().hex}", workers=sorted(assigned.readers))
        return submit(finish, block, prepared, key=name, resources=GPU_SHARE)

    def _log_backend(self, block: Block, assigned: Workers | None) -> None:
        """A GPU worker chooses for itself, so one is asked. If it fails, so will the blocks."""

        def log(answer: "Future[str]") -> None:
            if answer.status == "finished":
                _log.info("Backend: %s", answer.result())

        if assigned:
            _log.info("Workers that score on a GPU: %d. That only prepare: %d.", len(assigned.gpus), len(assigned.cpus))
            self._answer = self._client.submit(_describe_backend, block, pure=False, resources=GPU_SHARE)
            self._answer.add_done_callback(log)
        else:
            _log.info("Backend: onnx (%s)", "as asked" if block.backend == "onnx" else "no worker has the resource GPU")

    def _result(self, block: Block, future: "Future[Finished]") -> Finished:
        try:
            return future.result()
        except KilledWorker as error:
            raise self._killed(block) from error
        except (CancelledError, OSError) as error:
            raise self._lost(error) from error

    def _workers(self, before: Workers | None = None) -> Workers:
        try:
            workers = Workers.of(self._client.scheduler_info(n_workers=-1)["workers"])
        except (OSError, KeyError) as error:  # a client that has lost its scheduler answers with nothing
            raise self._lost(error) from error
        if not workers.threads and (before is None or before.threads):
            _log.warning("The Dask scheduler has no workers; waiting for one.")
        return workers

    def _killed(self, block: Block) -> TransientError:
        return TransientError(
            f"{block.slide.path}: every worker that read it died. Check the file, and the workers' logs and memory."
        )

    def _lost(self, error: BaseException) -> TransientError:
        return TransientError(
            f"The Dask scheduler was lost ({type(error).__name__}). Run again: finished blocks are kept."
        )

    def close(self) -> None:
        if self._owned:
            self._client.close()
        if self._local is not None:
            self._local.close()


def access_of(client: object) -> _Access | None:
    """How another process reaches a client's scheduler. None for one that is lost, or reachable only from here."""
    if not isinstance(client, Client):
        return None
    address = client.scheduler and client.scheduler.address
    return _Access(address, client.security) if address and not address.startswith("inproc:") else None


def _connect(access: _Access) -> Client:
    with ThreadPoolExecutor(1) as apart:  # in a notebook, this thread has an event loop already
        apart.submit(asyncio.run, _handshake(access)).result()
    return Client(access.address, security=access.security, timeout=_CONNECT_S, set_as_default=False)


async def _handshake(access: _Access) -> None:
    """A Client would wait for ever at a port that is open but not a scheduler's, such as its dashboard's."""
    comm = await asyncio.wait_for(connect(access.address, **access.security.get_connection_args("client")), _CONNECT_S)
    await comm.close()


def _describe_backend(block: Block) -> str:
    choice = open_backend(block.models[0].name, block.models[0].sha256, block.backend)
    return f"{choice.backend.name} ({choice.reason})"


def _whole_block(block: Block) -> Finished:
    return finish(block, _prepare(block))


def _prepare(block: Block) -> Prepared:
    tune_worker()
    return prepare(block)
