"""Comparing a GPU backend with the same model in FP32 on the CPU, before it sees a slide."""

import cv2
import numpy as np

from wsi_engine.arrays import Floats, Pixels
from wsi_engine.backends.base import Precision, RefusedError
from wsi_engine.backends.batching import BatchedBackend
from wsi_engine.backends.onnx_cpu import OnnxBackend
from wsi_engine.model import Card, Model

TOLERANCE: dict[Precision, float] = {"fp16": 0.01, "fp32": 0.001}
"""The most that a probability may differ from the reference."""
_DRAWN = 12
_DYES = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]], np.float32)
"""The optical densities of haematoxylin and eosin in red, green and blue."""


class Reference:
    """Drawn tiles and their right probabilities. Making it also checks the model's graph against its card."""

    def __init__(self, model: Model) -> None:
        backend = OnnxBackend(model)
        self._tiles = drawn_tiles(model.card)
        self._expected = backend.predict(self._tiles)

    def difference(self, backend: BatchedBackend) -> float:
        """The largest difference in any probability, over a full batch and a lone tile. No number counts as 1."""
        worst = 0.0
        for count in (max(backend.batch, _DRAWN), 1):
            order = np.arange(count) % _DRAWN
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


def drawn_tiles(card: Card) -> list[Pixels]:
    """Nuclei in stroma with holes, from sparse to crowded, so that a model is neither idle nor certain on all."""
    rng = np.random.default_rng(0)
    size = (card.tile_width_px, card.tile_height_px)

    def field(grain_um: float) -> Floats:
        cells = [min(side, 2 + int(side * card.mpp / grain_um)) for side in reversed(size)]
        return np.asarray(cv2.resize(rng.standard_normal(cells, np.float32), size, interpolation=cv2.INTER_CUBIC))

    def draw(crowding: float) -> Pixels:
        tissue = np.clip(4 * field(50) + rng.uniform(-1, 8), 0, 1)
        nuclei = np.clip(4 * (field(rng.uniform(3, 7)) + field(40) / 2 + crowding), 0, 1)
        haematoxylin = 0.1 + nuclei * (rng.uniform(0.7, 1.4) + field(1) / 5)
        eosin = rng.uniform(0.2, 0.7) * (1 + field(8) / 3 + field(1.5) / 4)
        density = (np.dstack([haematoxylin, eosin]).clip(0) * tissue[..., None]) @ _DYES
        return np.asarray(245 * np.exp(-density), np.uint8)

    return [draw(crowding) for crowding in np.linspace(-2.5, 0.3, _DRAWN)]
