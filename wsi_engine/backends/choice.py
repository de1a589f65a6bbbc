"""Choosing a backend, and loading a model into it once a process."""

import threading
from dataclasses import dataclass
from functools import lru_cache

from wsi_engine.backends import driver, gpu
from wsi_engine.backends.base import Backend
from wsi_engine.errors import BackendError, ModelError
from wsi_engine.model import Model, load_model
from wsi_engine.options import MAX_MODELS, BackendName

_LOADING = threading.Lock()


@dataclass(frozen=True)
class Choice:
    backend: Backend
    reason: str


def open_backend(model: str, sha256: str, requested: BackendName) -> Choice:
    """Serve the model of this name or folder, which must still be the one with this hash."""
    with _LOADING:
        return _open(model, sha256, requested)


@lru_cache(maxsize=MAX_MODELS)  # the models of one run take turns on every block, so all of them must stay loaded
def _open(name: str, sha256: str, requested: BackendName) -> Choice:
    model = load_model(name)
    if model.sha256 != sha256:
        raise ModelError(f"{name}: is not the model that this run began with. Give every machine the same one.")
    if requested == "onnx":
        return _on_cpu(model, "as asked")
    if requested != "auto":
        return _batched(model, requested)
    if cause := driver.why_no_gpu():
        return _on_cpu(model, f"on the CPU, since {cause}")
    passed_over = ""
    for backend, label in (("tensorrt", "TensorRT"), ("torch", "PyTorch")):
        try:
            return _batched(model, backend, passed_over)
        except (BackendError, ModelError) as error:
            passed_over += f"; not {label}: {str(error).removesuffix('.')}"
    return _on_cpu(model, f"on the CPU, though there is a GPU{passed_over}")


def _on_cpu(model: Model, reason: str) -> Choice:
    from wsi_engine.backends.onnx import Int8Backend, OnnxBackend

    int8 = model.card.int8
    return Choice(Int8Backend(model, int8.margin) if int8 else OnnxBackend(model), reason)


def _batched(model: Model, name: str, passed_over: str = "") -> Choice:
    cause = driver.why_no_gpu()
    backend = gpu.compile_model(model).backend if name == "tensorrt" else gpu.open_torch(model, on_gpu=not cause)
    reason = backend.device.description
    if cause:
        reason += f", since {cause}"
    elif (count := driver.count_gpus()) > 1:
        reason += f"; --scheduler gpus would use all {count} GPUs"
    return Choice(backend, reason + passed_over)
