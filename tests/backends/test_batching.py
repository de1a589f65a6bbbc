import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from tests.support.processes import wait_until
from wsi_engine.backends.base import GpuMemoryError
from wsi_engine.backends.batching import SLOTS, BatchedBackend
from wsi_engine.errors import BackendError


class Echo:
    """A device that answers with each tile's own number, once `go` is set."""

    description, precision, max_batch = "Echo", "fp16", 8

    def __init__(self, fault=lambda _step, _count: None):
        self.fault, self.batches, self.flying, self.most_flying, self.held = fault, [], 0, 0, 0
        self.go = threading.Event()
        self.go.set()

    @contextmanager
    def buffers(self, batch):
        self.fault("buffers", batch)
        self.held, self.flying = batch, 0
        try:
            yield self.launch
        finally:
            self.held = 0

    def launch(self, tiles):
        assert 1 <= len(tiles) <= self.held
        self.fault("launch", len(tiles))
        self.batches.append(len(tiles))
        self.flying += 1
        self.most_flying = max(self.most_flying, self.flying)

        def collect():
            self.go.wait()
            self.fault("collect", len(tiles))
            self.flying -= 1
            return np.array(tiles, np.float32)[:, None]

        return collect


def ask(backend, numbers):
    return backend.predict(list(numbers))[:, 0].tolist()


def test_a_busy_device_gets_full_batches_from_many_blocks_two_at_a_time():
    device = Echo()
    backend = BatchedBackend("echo", device, (1,))
    blocks = [range(start, start + 5) for start in range(0, 50, 5)]
    device.go.clear()
    with ThreadPoolExecutor(10) as pool:
        answers = [pool.submit(ask, backend, blocks[0])]
        wait_until(lambda: device.batches)
        answers += [pool.submit(ask, backend, block) for block in blocks[1:]]
        wait_until(lambda: sum(device.batches) + len(backend._feeder._waiting) == 50)
        device.go.set()
    assert [answer.result() for answer in answers] == [list(block) for block in blocks]
    assert device.batches == [5, 8, 8, 8, 8, 8, 5]
    assert device.most_flying == SLOTS


def test_a_lone_tile_or_none_does_not_wait_for_others():
    backend = BatchedBackend("echo", Echo(), (1,))
    assert (ask(backend, [3]), ask(backend, [])) == ([3], [])


@pytest.mark.parametrize("when", ["buffers", "launch", "collect"])
def test_running_out_of_memory_halves_the_batch_and_loses_no_tile(when, caplog):
    def fault(step, count):
        if step == when and count > 2:
            raise GpuMemoryError

    backend = BatchedBackend("echo", Echo(fault), (1,))
    assert ask(backend, range(21)) == list(range(21))
    assert backend.batch == 2 and "batches of 2" in caplog.text


@pytest.mark.parametrize(
    ("error", "words"), [(GpuMemoryError(), "even one tile"), (RuntimeError("a\nb"), "failed: a b")]
)
def test_a_fault_reaches_every_caller_and_the_next_call_is_tried_afresh(error, words):
    def fault(step, _count):
        if step == "collect":
            raise error

    device = Echo(fault)
    backend = BatchedBackend("echo", device, (1,))
    with ThreadPoolExecutor(4) as pool:
        for answer in [pool.submit(ask, backend, range(11)) for _ in range(4)]:
            with pytest.raises(BackendError, match=words):
                answer.result(timeout=60)
    device.fault = lambda *_: None
    assert ask(backend, range(11)) == list(range(11))


def test_an_overflow_in_half_precision_is_never_passed_on():
    with pytest.raises(BackendError, match="WSI_ENGINE_PRECISION=fp32"):
        ask(BatchedBackend("echo", Echo(), (1,)), [1, np.nan])


def test_a_backend_that_is_dropped_frees_its_thread_and_memory():
    device = Echo()
    backend = BatchedBackend("echo", device, (1,))
    ask(backend, [1])
    thread = backend._feeder._thread
    assert device.held
    del backend
    gc.collect()
    assert not thread.is_alive() and not device.held
