"""Gathering the tiles of many callers into full batches, for a device that works on one while the next is copied."""

import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from wsi_engine.backends.base import GpuMemoryError, Precision
from wsi_engine.common.arrays import Floats, Pixels
from wsi_engine.errors import BackendError, explain
from wsi_engine.model import Card

_log = logging.getLogger(__name__)
SLOTS = 2
"""Batches under way at once."""
_LINGER_S = 0.005
"""How long an idle device waits for a batch to fill."""
_BATCH_PX = 32 * 512 * 512
_MAX_BATCH = 256

Collect = Callable[[], Floats]
"""Waits for a batch, and gives its results. They are valid until the next launch."""
Launch = Callable[[Sequence[Pixels]], Collect]
"""Starts on a batch without waiting for it. Batches are collected in order, and at most SLOTS are outstanding."""
_Request = tuple[Pixels, Future[Floats]]


class Device(Protocol):
    """A network on a GPU. One thread uses it. Any call may raise GpuMemoryError."""

    description: str
    precision: Precision
    max_batch: int

    def buffers(self, batch: int) -> AbstractContextManager[Launch]:
        """Set memory aside for batches of up to this size."""


def batch_for(card: Card) -> int:
    """A power of two: as many pixels as 32 tiles of 512 px hold, at most."""
    fitting = max(1, _BATCH_PX // (card.tile_width_px * card.tile_height_px))
    return min(_MAX_BATCH, 1 << fitting.bit_length() - 1)


class BatchedBackend:
    """Callers wait while one thread feeds the device. That thread and the device's memory end with this object."""

    def __init__(self, name: str, device: Device, output_shape: tuple[int, ...], *, on_gpu: bool = True) -> None:
        self.name, self.device, self.on_gpu = name, device, on_gpu
        self._output_shape = output_shape
        self._feeder = _Feeder(device)
        self.close = weakref.finalize(self, self._feeder.close)

    @property
    def batch(self) -> int:
        """Halved each time that the GPU runs out of memory."""
        return self._feeder.batch

    def predict(self, tiles: Sequence[Pixels], *, allow_overflow: bool = False) -> Floats:
        futures = self._feeder.submit(tiles)
        # Tiles are served in order, so a caller that waits for its last one first is woken only once.
        rows = [future.result() for future in reversed(futures)]
        results = np.array(rows[::-1], np.float32).reshape(len(tiles), *self._output_shape)
        if self.device.precision == "fp16" and not allow_overflow and not np.isfinite(results).all():
            raise BackendError("The network overflowed in FP16. Set WSI_ENGINE_PRECISION=fp32, and run again.")
        return results


class _Feeder:
    def __init__(self, device: Device) -> None:
        self.batch = device.max_batch
        self._device = device
        self._waiting = deque[_Request]()
        self._in_flight = deque[list[_Request]]()
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="wsi-gpu", daemon=True)
        self._thread.start()

    def submit(self, tiles: Sequence[Pixels]) -> list[Future[Floats]]:
        futures = [Future[Floats]() for _ in tiles]
        with self._changed:
            if self._closed:
                raise BackendError("The backend has been closed.")
            self._waiting.extend(zip(tiles, futures, strict=True))
            self._changed.notify()
        return futures

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        if threading.current_thread() is not self._thread:  # the garbage collector may run on any thread
            self._thread.join()

    def _serve(self) -> None:
        while self._wait_for_tiles():
            try:
                with self._device.buffers(self.batch) as launch:
                    self._feed(launch)
            except GpuMemoryError:
                if self.batch == 1:
                    self._fail("The GPU has no memory for even one tile. Free some, or use --backend onnx.")
                    continue
                self.batch //= 2
                _log.warning("The GPU ran out of memory; going on with batches of %d.", self.batch)
                with self._changed:
                    while self._in_flight:
                        self._waiting.extendleft(reversed(self._in_flight.pop()))
            except Exception as error:  # noqa: BLE001 (whatever it was, the callers must not wait for ever)
                self._fail(
                    f"{self._device.description} failed: {explain(error)[:300]}. "
                    "Check `nvidia-smi` and run again, or use --backend onnx."
                )

    def _feed(self, launch: Launch) -> None:
        """A busy device is given only full batches. An idle one takes what there is, so no last tile is left."""
        started = deque[Collect]()
        while started or self._wait_for_tiles():
            if len(started) < SLOTS and self._take(partial=not started):
                started.append(launch([tile for tile, _ in self._in_flight[-1]]))
            else:
                answers = list(zip(self._in_flight[0], started.popleft()().copy(), strict=True))
                self._in_flight.popleft()
                for (_, future), row in answers:
                    future.set_result(row)

    def _wait_for_tiles(self) -> bool:
        """False once closed, with nothing left to do."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            return bool(self._waiting)

    def _take(self, *, partial: bool) -> bool:
        with self._changed:
            full = self._changed.wait_for(lambda: len(self._waiting) >= self.batch, _LINGER_S if partial else 0)
            if full or partial:
                self._in_flight.append([self._waiting.popleft() for _ in range(min(self.batch, len(self._waiting)))])
            return full or partial

    def _fail(self, message: str) -> None:
        """End every call under way. The next is tried afresh: a cluster's worker outlives a passing fault."""
        with self._changed:
            for requests in (*self._in_flight, self._waiting):
                for _, future in requests:
                    future.set_exception(BackendError(message))
            self._in_flight.clear()
            self._waiting.clear()
