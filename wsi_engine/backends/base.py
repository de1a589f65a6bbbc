"""What every backend offers."""

from collections.abc import Sequence
from typing import Literal, Protocol

from wsi_engine.common.arrays import Floats, Pixels
from wsi_engine.errors import BackendError

Precision = Literal["fp16", "fp32"]


class Backend(Protocol):
    name: str
    on_gpu: bool

    def predict(self, tiles: Sequence[Pixels]) -> Floats:
        """As (tiles, *card.output_shape). Called from many threads at once, with views that may be strided."""


class GpuMemoryError(BackendError):
    """The GPU has no room for a batch of this size."""


class PrecisionError(BackendError):
    """A model cannot be served in one precision, but may be in another."""
