"""Comparing a GPU backend with the same model in FP32 on the CPU, before it sees a slide."""

import numpy as np

from wsi_engine.backends.base import Precision, PrecisionError
from wsi_engine.backends.batching import BatchedBackend
from wsi_engine.backends.onnx import OnnxBackend
from wsi_engine.model import Model
from wsi_engine.model.agreement import largest_difference
from wsi_engine.model.drawn import drawn_tiles

TOLERANCE: dict[Precision, float] = {"fp16": 0.01, "fp32": 0.001}
"""The most that a result may differ from the reference, by `largest_difference`."""


class Reference:
    """Drawn tiles and their right results. Making it also checks the model's graph against its card."""

    def __init__(self, model: Model) -> None:
        backend = OnnxBackend(model)
        self._card, self._tiles = model.card, drawn_tiles(model.card)
        self._expected = backend.predict(self._tiles)

    def check(self, backend: BatchedBackend) -> float:
        """The largest difference over a full batch and a lone tile. A backend that fails the check is closed."""
        count = len(self._tiles)
        batches = [np.arange(size) % count for size in (max(backend.batch, count), 1)]
        difference = 1.0
        try:
            found = [backend.predict([self._tiles[index] for index in batch], allow_overflow=True) for batch in batches]
            difference = largest_difference(self._card, np.concatenate(found), self._expected[np.concatenate(batches)])
        finally:
            if difference > TOLERANCE[backend.device.precision]:
                backend.close()
        return difference


def refuse_if_off(model: Model, precision: Precision, difference: float) -> None:
    if difference > TOLERANCE[precision]:
        raise PrecisionError(
            f"{model.reference}: in {precision.upper()} its results differ from the reference by "
            f"{difference:.2g}, more than {TOLERANCE[precision]:g}. "
            f"Use {'FP32' if precision == 'fp16' else '--backend onnx'}."
        )
