"""Asking NVIDIA's driver for GPUs directly: importing PyTorch or TensorRT to ask them would take seconds."""

import ctypes
import sys

from wsi_engine.errors import BackendError

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_NO_DEVICE = 100


class NoGpuError(BackendError):
    """Its argument is the cause alone."""

    def __str__(self) -> str:
        return (
            f"No GPU can be used: {self.args[0]}. Install NVIDIA's driver, and check `nvidia-smi` and "
            "CUDA_VISIBLE_DEVICES (in Docker, pass --gpus all); or use --backend onnx."
        )


def count_gpus() -> int:
    """How many GPUs this process may use. Raises NoGpuError rather than give 0."""
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError:
        raise NoGpuError("no NVIDIA driver is installed") from None
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, _NO_DEVICE):
        raise NoGpuError(f"the NVIDIA driver does not start (CUDA error {status})")
    if not count.value:
        raise NoGpuError("the NVIDIA driver sees no GPU")
    return count.value


def why_no_gpu() -> str | None:
    try:
        count_gpus()
    except NoGpuError as error:
        return str(error.args[0])
    return None
