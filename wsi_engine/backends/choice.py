"""Choosing a backend, and loading a model into it once a process."""

import threading
from dataclasses import dataclass
from functools import lru_cache

from wsi_engine.backends.base import Backend
from wsi_engine.errors import BackendError, ModelError
from wsi_engine.model import load_model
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
    if requested not in ("auto", "onnx"):
        raise BackendError(f"--backend {requested} is not available. Use --backend onnx.")
    from wsi_engine.backends.onnx_cpu import OnnxBackend

    return Choice(OnnxBackend(model), "runs on any CPU")
