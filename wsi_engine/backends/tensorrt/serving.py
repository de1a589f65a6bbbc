"""A model on TensorRT: from the cache, or built, checked and kept."""

import logging
from dataclasses import dataclass
from pathlib import Path

from wsi_engine.backends.base import Precision
from wsi_engine.backends.batching import BatchedBackend
from wsi_engine.backends.reference import TOLERANCE, Reference, refuse_if_off
from wsi_engine.backends.tensorrt.cache import CachedEngine
from wsi_engine.backends.tensorrt.device import TensorRtDevice
from wsi_engine.backends.tensorrt.library import checked, open_libraries
from wsi_engine.errors import BackendError
from wsi_engine.model import Model

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compiled:
    backend: BatchedBackend
    path: Path
    difference: float
    """From the reference, when it was built."""


def open_engine(model: Model, precision: Precision, *, rebuild: bool = False) -> Compiled:
    library, cuda = open_libraries()
    facts = checked(cuda.cudaGetDeviceProperties(0))
    gpu = facts.name.split(b"\0")[0].decode(errors="replace")
    entry = CachedEngine(model, library.trt.__version__, f"{gpu} sm{facts.major}{facts.minor}", precision)

    def load(plan: bytes) -> BatchedBackend:
        try:
            device = TensorRtDevice(library, cuda, plan, precision, gpu)
        except BackendError as error:
            raise BackendError(
                f"{entry.path}: {error}. Check the GPU's memory with `nvidia-smi`, or run `wsi-engine compile --force`."
            ) from error
        return BatchedBackend("tensorrt", device, model.card.output_shape)

    if rebuild or not (found := entry.read()):
        with entry.locked():
            if rebuild or not (found := entry.read()):
                from wsi_engine.backends.tensorrt.builder import build_engine

                reference = Reference(model)
                name = f"{model.card.name} in {precision.upper()}"
                _log.info("Compiling %s for %s, once. This can take minutes.", name, gpu)
                backend = load(built := build_engine(library, model, precision))
                difference = reference.check(backend)
                entry.write(built if difference <= TOLERANCE[precision] else None, difference)
                refuse_if_off(model, precision, difference)
                return Compiled(backend, entry.path, difference)
    plan, difference = found
    refuse_if_off(model, precision, difference)
    assert plan is not None
    return Compiled(load(plan), entry.path, difference)
