"""Comparing a GPU backend with the same model in FP32 on the CPU, before it sees a slide."""

import numpy as np

from wsi_engine.backends.base import Precision, RefusedError
from wsi_engine.backends.batching import BatchedBackend
from wsi_engine.backends.onnx import OnnxBackend
from wsi_engine.model import Model
from wsi_engine.model.drawn import drawn_tiles

TOLERANCE: dict[Precision, float] = {"fp16": 0.01, "fp32": 0.001}
"""The most that a probability may differ from the reference."""


class Reference:
    """Drawn tiles and their right probabilities. Making it also checks the model's graph against its card."""

    def __init__(self, model: Model) -> None:
        backend = OnnxBackend(model)
        self._tiles = drawn_tiles(model.card)
        self._expected = backend.predict(self._tiles)

    def difference(self, backend: BatchedBackend) -> float:
        """The largest difference in any probability, over a full batch and a lone tile. No number counts as 1."""
        worst = 0.0
        for count in (max(backend.batch, len(self._tiles)), 1):
            order = np.arange(count) % len(self._tiles)
            found = backend.predict_unchecked([self._tiles[index] for index in order])
            worst = max(worst, float(np.nan_to_num(np.abs(found - self._expected[order]), nan=1, posinf=1).max()))
        return worst


def refuse_if_off(model: Model, precision: Precision, difference: float) -> None:
    if difference > TOLERANCE[precision]:
        raise RefusedError(
            f"{model.reference}: in {precision.upper()} its probabilities differ from the reference by "
            f"{difference:.2g}, more than {TOLERANCE[precision]:g}. "
            f"Use {'FP32' if precision == 'fp16' else '--backend onnx'}."
        )
