"""Choosing a backend, and loading a model into it once a process."""

import threading
from dataclasses import dataclass
from functools import lru_cache, partial

from wsi_engine.backends import driver, gpu
from wsi_engine.backends.base import Backend
from wsi_engine.errors import BackendError, ModelError
from wsi_engine.model import Model, load_model
from wsi_engine.options import BackendName

_LOADING = threading.Lock()


@dataclass(frozen=True)
class Choice:
    backend: Backend
    reason: str


def open_backend(model: str, sha256: str, requested: BackendName) -> Choice:
    """Serve the model of this name or folder, which must still be the one with this hash."""
    with _LOADING:
        return _open(model, sha256, requested)


@lru_cache(maxsize=2)
def _open(name: str, sha256: str, requested: BackendName) -> Choice:
    model = load_model(name)
    if model.sha256 != sha256:
        raise ModelError(f"{name}: is not the model that this run began with. Give every machine the same one.")
    match requested:
        case "onnx":
            return _onnx(model, "as asked")
        case "tensorrt":
            return _tensorrt(model)
        case "torch":
            return _torch(model, on_gpu=_why_no_gpu() is None)
    if cause := _why_no_gpu():
        return _onnx(model, f"on the CPU, since {cause}")
    passed_over = ""
    for label, attempt in (("TensorRT", _tensorrt), ("PyTorch", partial(_torch, on_gpu=True))):
        try:
            choice = attempt(model)
        except (BackendError, ModelError) as error:
            passed_over += f"; not {label}: {str(error).removesuffix('.')}"
        else:
            return Choice(choice.backend, choice.reason + passed_over)
    return _onnx(model, f"on the CPU, though there is a GPU{passed_over}")


def _why_no_gpu() -> str | None:
    try:
        driver.count_gpus()
    except driver.NoGpuError as error:
        return error.cause
    return None


def _onnx(model: Model, reason: str) -> Choice:
    from wsi_engine.backends.onnx import Int8Backend, OnnxBackend

    int8 = model.card.int8
    return Choice(Int8Backend(model, int8.margin) if int8 else OnnxBackend(model), reason)


def _tensorrt(model: Model) -> Choice:
    backend = gpu.compile_model(model).backend
    return Choice(backend, backend.device.description + _other_gpus())


def _torch(model: Model, *, on_gpu: bool) -> Choice:
    backend = gpu.open_torch(model, on_gpu=on_gpu)
    return Choice(backend, backend.device.description + (_other_gpus() if on_gpu else f", since {_why_no_gpu()}"))


def _other_gpus() -> str:
    count = driver.count_gpus()
    return f"; --scheduler gpus would use all {count} GPUs" if count > 1 else ""
