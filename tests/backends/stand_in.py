"""A stand-in for a GPU, on NVIDIA's real bindings. It tests our side of each call; it measures nothing of a GPU.

TensorRT-RTX really parses and builds. The "engine" that comes back is the graph, which ONNX Runtime then runs. Work on
a stream is put off until something waits for it, so a missing wait or a buffer used too soon gives wrong numbers.
"""

import ctypes
import sys
from collections import deque
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import numpy as np
import onnx
import pytest

from tests.backends.rounding import rounding_session
from wsi_engine.backends import driver
from wsi_engine.backends.tensorrt.library import library_of
from wsi_engine.model.session import run

_WHY = "needs NVIDIA's bindings, which `make test` installs on x86-64 Linux"
rtx = pytest.importorskip("tensorrt_rtx_bindings", reason=_WHY)
lean = pytest.importorskip("tensorrt_lean_bindings", reason=_WHY)
cuda = pytest.importorskip("cuda.bindings.runtime", reason=_WHY)
SCRATCH_A_TILE = 1 << 20


class Gpu:
    """Its `cuda*` methods take the place of the runtime's functions."""

    current = None

    def __init__(self, monkeypatch):
        self.name, self.memory_bytes, self.largest_build = b"Stand-in GPU", 1 << 32, 1 << 20
        self.spoil = lambda probabilities, _graph: probabilities
        self.builds, self.batches, self.overlaps = [], [], 0
        self.memory, self.pinned, self.streams, self.events = {}, {}, {}, {}
        self._handles = iter(range(1 << 8, 1 << 40, 1 << 8))
        monkeypatch.setattr(Gpu, "current", self)
        monkeypatch.setattr(driver, "count_gpus", lambda: 1)
        monkeypatch.setitem(sys.modules, "tensorrt", tensorrt())
        for name in dir(self):
            if name.startswith("cuda"):
                monkeypatch.setattr(cuda, name, self._in_place_of(getattr(cuda, name), getattr(self, name)))

    def _in_place_of(self, real, ours):
        def call(*arguments):
            refusal = real(*arguments)  # the real one checks the arguments' types, and then finds no GPU
            try:
                result = (cuda.cudaError_t.cudaSuccess, ours(*arguments))
            except MemoryError:
                result = (cuda.cudaError_t.cudaErrorMemoryAllocation, None)
            return result[: len(refusal)]

        return call

    @property
    def is_clean(self):
        return not (self.memory or self.pinned or self.streams or self.events)

    def cudaGetDeviceCount(self):
        return 1

    def cudaSetDevice(self, index):
        assert index == 0

    def cudaGetDeviceProperties(self, _index):
        facts = cuda.cudaDeviceProp()
        facts.name, facts.major, facts.minor = self.name.ljust(256, b"\0"), 9, 0
        return facts

    def cudaMalloc(self, size):
        if size + sum(map(len, self.memory.values())) > self.memory_bytes:
            raise MemoryError
        self.memory[address := next(self._handles)] = np.zeros(size, np.uint8)
        return address

    def cudaMallocHost(self, size):
        buffer = np.zeros(size, np.uint8)
        self.pinned[buffer.ctypes.data] = buffer
        return buffer.ctypes.data

    def cudaFree(self, address):
        del self.memory[address]

    def cudaFreeHost(self, address):
        del self.pinned[address]

    def cudaStreamCreateWithFlags(self, _flags):
        self.streams[handle := next(self._handles)] = deque()
        return cuda.cudaStream_t(handle)

    def cudaStreamDestroy(self, stream):
        assert not self.streams.pop(int(stream))

    def cudaEventCreateWithFlags(self, _flags):
        self.events[handle := next(self._handles)] = None
        return cuda.cudaEvent_t(handle)

    def cudaEventDestroy(self, event):
        del self.events[int(event)]

    def cudaMemcpyAsync(self, target, source, size, kind, stream):
        up = kind == cuda.cudaMemcpyKind.cudaMemcpyHostToDevice
        targets, sources = (self.memory, self.pinned) if up else (self.pinned, self.memory)
        assert size <= min(len(targets[target]), len(sources[source]))
        self.overlaps += up and any(work for handle, work in self.streams.items() if handle != int(stream))
        self.streams[int(stream)].append(
            lambda: ctypes.memmove(targets[target].ctypes.data, sources[source].ctypes.data, size)
        )

    def cudaEventRecord(self, event, stream):
        self.streams[int(stream)].append(mark := lambda: None)
        self.events[int(event)] = self.streams[int(stream)], mark

    def cudaStreamWaitEvent(self, stream, event, _flags):
        recorded = self.events[int(event)]
        self.streams[int(stream)].append(lambda: _work_up_to(*recorded))

    def cudaEventSynchronize(self, event):
        _work_up_to(*self.events[int(event)])

    def cudaStreamSynchronize(self, stream):
        while self.streams[int(stream)]:
            self.streams[int(stream)].popleft()()


def _work_up_to(stream, mark):
    while mark in stream:
        stream.popleft()()


def complain(message):
    library_of(tensorrt()).logger.log(rtx.ILogger.Severity.ERROR, message)


class OnnxParser(rtx.OnnxParser):
    def __del__(self):
        """The inherited one is deprecated, and only a subclass would call it."""

    def parse(self, model, path):
        Gpu.current.graph = onnx.load(path).SerializeToString()
        return super().parse(model, path)


class Builder(rtx.Builder):
    __del__ = OnnxParser.__del__

    def create_optimization_profile(self):
        self.profile = super().create_optimization_profile()
        return self.profile

    def build_serialized_network(self, network, config):
        gpu, batch = Gpu.current, self.profile.get_shape(network.get_input(0).name)[-1][0]
        if batch > gpu.largest_build:
            return complain("Error Code 2: OutOfMemory (Requested size was too large.)")
        if (plan := super().build_serialized_network(network, config)) is None:
            return None
        types = {network.get_layer(index).get_output(0).dtype for index in range(network.num_layers)}
        gpu.builds.append({"bytes": plan.nbytes, "half": rtx.float16 in types, "input": network.get_input(0).dtype})
        return batch.to_bytes(4) + gpu.graph


class Runtime:
    def __init__(self, logger):
        assert isinstance(logger, rtx.ILogger)

    def deserialize_cuda_engine(self, serialized_engine):
        return ICudaEngine(int.from_bytes(serialized_engine[:4]), serialized_engine[4:])


class ICudaEngine:
    num_io_tensors = 2

    def __init__(self, batch, graph):
        self._batch, self._graph, self._session = batch, graph, rounding_session(graph)
        self._input, self._output = self._session.get_inputs()[0], self._session.get_outputs()[0]

    @property
    def device_memory_size_v2(self):
        return self._batch * SCRATCH_A_TILE

    def get_tensor_name(self, index):
        return (self._output.name, self._input.name)[index]

    def get_tensor_mode(self, name):
        return lean.TensorIOMode.INPUT if name == self._input.name else lean.TensorIOMode.OUTPUT

    def get_tensor_profile_shape(self, name, profile_index):
        assert (name, profile_index) == (self._input.name, 0)
        return [lean.Dims([count, *self._input.shape[1:]]) for count in (1, self._batch, self._batch)]

    def create_execution_context(self, strategy):
        assert strategy == lean.ExecutionContextAllocationStrategy.USER_MANAGED
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._gpu, self._addresses = engine, Gpu.current, {}

    def set_input_shape(self, name, shape):
        assert name == self._engine._input.name and all(type(size) is int for size in shape)
        self._shape = shape
        return 1 <= shape[0] <= self._engine._batch

    def get_tensor_shape(self, name):
        assert name == self._engine._output.name
        return lean.Dims([self._shape[0], *self._engine._output.shape[1:]])

    def update_device_memory_size_for_shapes(self):
        return self._shape[0] * SCRATCH_A_TILE

    def set_device_memory(self, memory, size):
        assert len(self._gpu.memory[memory]) >= size
        self._scratch = memory

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        gpu, engine, addresses, shape = self._gpu, self._engine, dict(self._addresses), self._shape

        def work():
            assert self._shape == shape, "the shape changed under a running batch"
            assert len(gpu.memory[self._scratch]) >= shape[0] * SCRATCH_A_TILE
            tiles = gpu.memory[addresses[engine._input.name]][: np.prod(shape)].reshape(shape)
            distinct = {tile.tobytes(): tile for tile in tiles}
            answers = {key: run(engine._session, tile[None])[0] for key, tile in distinct.items()}
            results = gpu.spoil(np.array([answers[tile.tobytes()] for tile in tiles]), engine._graph)
            gpu.memory[addresses[engine._output.name]].view(np.float32)[: results.size] = results.ravel()

        gpu.batches.append(shape[0])
        gpu.streams[stream_handle].append(work)
        return True


@cache
def tensorrt():
    """Only real names are in it: the builder's from TensorRT-RTX, the runtime's from TensorRT 11."""
    module = module_from_spec(ModuleSpec("tensorrt", None))
    vars(module).update(
        {name: getattr(source, name) for source in (rtx, lean) for name in dir(source) if name[0] != "_"}
    )
    vars(module).update(ILogger=rtx.ILogger, BuilderFlag=rtx.BuilderFlag, __version__=lean.__version__)
    vars(module).update(Builder=Builder, OnnxParser=OnnxParser, Runtime=Runtime)
    return module
