"""Opening a model on TensorRT or PyTorch, in FP16 where that agrees with the reference and else in FP32."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast, get_args

from wsi_engine.backends.base import Precision, PrecisionError
from wsi_engine.backends.tensorrt.library import open_libraries
from wsi_engine.errors import BackendError, ModelError, UsageError, explain, how_to_install
from wsi_engine.model import CARD_FILE, Model

if TYPE_CHECKING:
    from wsi_engine.backends.batching import BatchedBackend
    from wsi_engine.backends.tensorrt.serving import Compiled

_T = TypeVar("_T")
_log = logging.getLogger(__name__)
_PRECISION = "WSI_ENGINE_PRECISION"


def compile_model(model: Model, precision: Precision | None = None, *, rebuild: bool = False) -> "Compiled":
    """The model on TensorRT, built first unless the cache holds it."""
    from wsi_engine.backends.tensorrt.serving import open_engine

    return _in_best_precision(lambda each: open_engine(model, each, rebuild=rebuild), precision)


def compile_if_possible(model: Model) -> Path | None:
    """The model's engine for this GPU. None without a GPU or TensorRT; and, with a warning, if it cannot be built."""
    try:
        open_libraries()
    except BackendError:
        return None
    try:
        compiled = compile_model(model)
    except UsageError as error:
        _log.warning("The model was not compiled to TensorRT. %s", error)
        return None
    compiled.backend.close()
    return compiled.path


def open_torch(model: Model, precision: Precision | None = None, *, on_gpu: bool) -> "BatchedBackend":
    """The model on PyTorch. Nothing is kept between runs, so it is compared with the reference each time."""
    if model.card.network is None:
        raise ModelError(f"{model.folder / CARD_FILE}: names no network for PyTorch. Use --backend onnx or tensorrt.")
    from wsi_engine.backends.batching import BatchedBackend
    from wsi_engine.backends.reference import Reference, refuse_if_off

    def attempt(precision: Precision) -> BatchedBackend:
        try:
            from wsi_engine.backends.torch import TorchDevice

            device = TorchDevice(model, precision, on_gpu=on_gpu)
        except (ImportError, OSError) as error:
            raise BackendError(
                f"PyTorch or timm is not installed ({explain(error)}). {how_to_install('gpu')}"
            ) from error
        backend = BatchedBackend("torch", device, model.card.output_shape, on_gpu=on_gpu)
        refuse_if_off(model, precision, Reference(model).check(backend))
        return backend

    return _in_best_precision(attempt, precision or (None if on_gpu else "fp32"))


def _in_best_precision(attempt: Callable[[Precision], _T], precision: Precision | None) -> _T:
    if wanted := precision or os.environ.get(_PRECISION, "").lower():
        if wanted not in get_args(Precision):
            raise UsageError(f"{_PRECISION}={wanted!r} is unknown. Choose fp16 or fp32.")
        return attempt(cast(Precision, wanted))
    try:
        return attempt("fp16")
    except PrecisionError as error:
        _log.warning("Trying FP32, since FP16 is refused. %s", error)
    return attempt("fp32")
