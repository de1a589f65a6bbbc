"""A model on TensorRT: from the cache, or built, checked and kept."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from wsi_engine.backends.base import Precision
from wsi_engine.backends.batching import BatchedBackend
from wsi_engine.backends.reference import TOLERANCE, Reference, refuse_if_off
from wsi_engine.backends.tensorrt.cache import Entry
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
    entry = Entry(model, library.trt.__version__, f"{gpu} sm{facts.major}{facts.minor}", precision)

    def load(plan: bytes) -> BatchedBackend:
        try:
            device = TensorRtDevice(library, cuda, plan, precision, gpu)
        except BackendError as error:
            raise BackendError(
                f"{entry.path}: {error}. Check the GPU's memory with `nvidia-smi`, or run `wsi-engine compile --force`."
            ) from error
        return BatchedBackend("tensorrt", device, len(model.card.classes))

    def build() -> Compiled:
        from wsi_engine.backends.tensorrt.builder import build_engine

        reference = Reference(model)
        _log.info("Compiling %s in %s for %s, once. This can take minutes.", model.card.name, precision.upper(), gpu)
        plan = build_engine(library, model, precision)
        with ExitStack() as unless_good:
            backend = load(plan)
            unless_good.callback(backend.close)
            difference = reference.difference(backend)
            entry.write(plan if difference <= TOLERANCE[precision] else None, difference)
            refuse_if_off(model, precision, difference)
            unless_good.pop_all()
        return Compiled(backend, entry.path, difference)

    if rebuild or not (found := entry.read()):
        with entry.locked():
            if rebuild or not (found := entry.read()):
                return build()
    plan, difference = found
    refuse_if_off(model, precision, difference)
    assert plan is not None
    return Compiled(load(plan), entry.path, difference)
