"""What every backend offers."""

from collections.abc import Sequence
from typing import Protocol

from wsi_engine.arrays import Floats, Pixels


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def on_gpu(self) -> bool: ...

    def predict(self, tiles: Sequence[Pixels]) -> Floats:
        """Probabilities as (tiles, classes). Called from many threads at once, with views that may be strided."""
