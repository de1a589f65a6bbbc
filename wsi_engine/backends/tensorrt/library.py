"""The boundary to NVIDIA's bindings: importing them safely, and turning their ways of failing into ours."""

import logging
from collections import deque
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from wsi_engine.backends import driver
from wsi_engine.backends.base import GpuMemoryError
from wsi_engine.errors import BackendError, explain, how_to_install

_log = logging.getLogger(__name__)
_INSTALL = how_to_install("tensorrt")
_OLDEST = (10, 3)
_OUT_OF_MEMORY = ("out of memory", "outofmemory", "insufficient memory", "insufficient workspace")


class Library:
    """One TensorRT module and its logger. TensorRT keeps the first logger it is given for the life of the process."""

    def __init__(self, module: ModuleType) -> None:
        self.trt = trt = module
        self.messages = messages = deque[tuple[bool, str]](maxlen=200)

        class Logger(trt.ILogger):  # type: ignore[name-defined,misc]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.WARNING):
                    messages.append((int(severity) <= int(trt.ILogger.Severity.ERROR), " ".join(message.split())))
                    _log.debug("TensorRT: %s", message)

        self.logger = Logger()

    def require(self, result: Any, action: str) -> Any:
        """TensorRT fails by giving None or False, and says why only to its logger."""
        if result is not None and result is not False:
            return result
        messages = list(self.messages)
        self.messages.clear()
        cause = next((text for is_error, text in messages if is_error), "it gave no reason")
        no_memory = any(words in text.lower() for _, text in messages for words in _OUT_OF_MEMORY)
        raise (GpuMemoryError if no_memory else BackendError)(f"TensorRT cannot {action} ({cause[:300]})")


library_of = cache(Library)


def open_libraries() -> tuple[Library, ModuleType]:
    """TensorRT and CUDA's runtime, once both are known to work: without a driver TensorRT would crash the process."""
    driver.count_gpus()
    try:
        cuda, trt, _ = (import_module(name) for name in ("cuda.bindings.runtime", "tensorrt", "onnx"))
    except (ImportError, OSError) as error:
        raise BackendError(f"TensorRT is not installed ({explain(error)}). {_INSTALL}") from error
    if tuple(map(int, trt.__version__.split(".")[:2])) < _OLDEST:
        raise BackendError(f"TensorRT {trt.__version__} is older than {_OLDEST[0]}.{_OLDEST[1]}. {_INSTALL}")
    try:
        checked(cuda.cudaGetDeviceCount())
        checked(cuda.cudaSetDevice(0))
    except BackendError as error:
        raise BackendError(
            f"CUDA does not start ({error}). Check `nvidia-smi`: CUDA 13 needs driver 580 or later. "
            "With an older driver, install tensorrt-cu12 and cuda-bindings 12 instead; on a V100, TensorRT 10.4."
        ) from error
    return library_of(trt), cuda


def checked(result: tuple[Any, ...]) -> Any:
    """The value, if any, of a call to CUDA's runtime, which gives a status first."""
    status, *values = result
    if status.value:
        raise (GpuMemoryError if status.name == "cudaErrorMemoryAllocation" else BackendError)(status.name)
    return values[0] if values else None
