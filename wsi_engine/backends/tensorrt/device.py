"""Running an engine. One stream uploads the next batch from pinned memory while another computes the last."""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle
from types import ModuleType
from typing import Any

import numpy as np

from wsi_engine.backends.base import Precision
from wsi_engine.backends.batching import SLOTS, Collect, Launch
from wsi_engine.backends.tensorrt.library import Library, checked
from wsi_engine.common.arrays import Floats, Pixels


class TensorRtDevice:
    def __init__(self, library: Library, cuda: ModuleType, plan: bytes, precision: Precision, gpu: str) -> None:
        trt = library.trt
        self.precision = precision
        self.description = f"TensorRT {trt.__version__} in {precision.upper()} on {gpu}"
        self.library, self.cuda = library, cuda
        library.messages.clear()
        # The bindings keep the runtime alive for as long as its engine.
        self.engine = engine = library.require(
            trt.Runtime(library.logger).deserialize_cuda_engine(plan), "load the engine"
        )
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self.input, self.output = sorted(names, key=lambda name: engine.get_tensor_mode(name) != trt.TensorIOMode.INPUT)
        self.max_batch, *self.tile_shape = engine.get_tensor_profile_shape(self.input, 0)[-1]

    @contextmanager
    def buffers(self, batch: int) -> Iterator[Launch]:
        with ExitStack() as held:
            execution = _Execution(self, batch, held)
            held.callback(execution.end)
            yield execution.launch


class _Execution:
    """A context, with memory for batches up to one size. `held` frees it; errors in freeing are ignored."""

    def __init__(self, device: TensorRtDevice, batch: int, held: ExitStack) -> None:
        self._device, self._held = device, held
        self._cuda, self._require = device.cuda, device.library.require
        self._uploads, self._work = self._stream(), self._stream()
        # TensorRT would set aside scratch memory for the engine's largest batch, even when ours is smaller.
        strategy = device.library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._context = self._require(device.engine.create_execution_context(strategy), "make a context")
        self._scratch, self._scratch_bytes, self._count = held.enter_context(ExitStack()), 0, 0
        self._scratch_address = 0
        self._resize(batch)
        results = tuple(self._context.get_tensor_shape(device.output))
        shapes = (((batch, *device.tile_shape), np.uint8), (results, np.float32))
        slots = [(*(self._buffer(*each) for each in shapes), self._event(), self._event()) for _ in range(SLOTS)]
        self._slots: Iterator[tuple[Any, ...]] = cycle(slots)

    def launch(self, tiles: Sequence[Pixels]) -> Collect:
        cuda, device, count = self._cuda, self._device, len(tiles)
        (pixels, gpu_pixels), (results, gpu_results), uploaded, done = next(self._slots)
        sent, received = np.stack(tiles, out=pixels[:count]), results[:count]
        up, down = cuda.cudaMemcpyKind.cudaMemcpyHostToDevice, cuda.cudaMemcpyKind.cudaMemcpyDeviceToHost
        checked(cuda.cudaMemcpyAsync(gpu_pixels, sent.ctypes.data, sent.nbytes, up, self._uploads))
        checked(cuda.cudaEventRecord(uploaded, self._uploads))
        if count != self._count:
            self._resize(count)
        checked(cuda.cudaStreamWaitEvent(self._work, uploaded, 0))
        self._require(self._context.set_tensor_address(device.input, gpu_pixels), "take the input")
        self._require(self._context.set_tensor_address(device.output, gpu_results), "take the output")
        self._require(self._context.execute_async_v3(int(self._work)), "run the engine")
        checked(cuda.cudaMemcpyAsync(received.ctypes.data, gpu_results, received.nbytes, down, self._work))
        checked(cuda.cudaEventRecord(done, self._work))

        def collect() -> Floats:
            checked(cuda.cudaEventSynchronize(done))
            return np.asarray(received)

        return collect

    def end(self) -> None:
        self._cuda.cudaStreamSynchronize(self._uploads)
        self._cuda.cudaStreamSynchronize(self._work)
        del self._context

    def _resize(self, count: int) -> None:
        """A new shape lays the scratch memory out anew, so the batch before must have left it."""
        cuda, device = self._cuda, self._device
        checked(cuda.cudaStreamSynchronize(self._work))
        self._require(self._context.set_input_shape(device.input, (count, *device.tile_shape)), "take the batch")
        needed = self._context.update_device_memory_size_for_shapes() or device.engine.device_memory_size_v2
        if needed > self._scratch_bytes:
            self._scratch.close()
            self._scratch_address, self._scratch_bytes = checked(cuda.cudaMalloc(needed)), needed
            self._scratch.callback(cuda.cudaFree, self._scratch_address)
        self._context.set_device_memory(self._scratch_address, self._scratch_bytes)
        self._count = count

    def _hold(self, result: tuple[Any, ...], free: Callable[[Any], Any]) -> Any:
        self._held.callback(free, resource := checked(result))
        return resource

    def _stream(self) -> Any:
        cuda = self._cuda
        return self._hold(cuda.cudaStreamCreateWithFlags(cuda.cudaStreamNonBlocking), cuda.cudaStreamDestroy)

    def _event(self) -> Any:
        """Waiting for it sleeps. By default CUDA spins, on a core that could be reading the slide."""
        flags = self._cuda.cudaEventBlockingSync | self._cuda.cudaEventDisableTiming
        return self._hold(self._cuda.cudaEventCreateWithFlags(flags), self._cuda.cudaEventDestroy)

    def _buffer(self, shape: tuple[int, ...], kind: type[np.generic]) -> tuple[Any, int]:
        """An array in pinned memory, which the GPU copies by itself, and the address of its twin on the GPU."""
        size = math.prod(shape) * np.dtype(kind).itemsize
        host = self._hold(self._cuda.cudaMallocHost(size), self._cuda.cudaFreeHost)
        address = self._hold(self._cuda.cudaMalloc(size), self._cuda.cudaFree)
        pinned = np.ctypeslib.as_array((ctypes.c_ubyte * size).from_address(host))
        return pinned.view(kind).reshape(shape), address
