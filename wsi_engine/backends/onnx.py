"""ONNX Runtime on the CPU."""

from collections.abc import Sequence

import numpy as np

from wsi_engine.common.arrays import Floats, Pixels, too_close
from wsi_engine.errors import ModelError
from wsi_engine.model import Model
from wsi_engine.model.folder import GRAPH_FILE, INT8_GRAPH_FILE, WEIGHTS_FILE
from wsi_engine.model.session import foreign_errors, open_session, run


class OnnxBackend:
    """One tile a call on the caller's thread: its activations then stay in that core's cache, which beats batching."""

    name = "onnx"
    on_gpu = False

    def __init__(self, model: Model, graph_file: str = GRAPH_FILE) -> None:
        path = model.folder / graph_file
        with foreign_errors(
            f"{path}: cannot be loaded", f"Copy it again. Its weights must be in it, or in {WEIGHTS_FILE}."
        ):
            self._session = open_session(path, weights=model.weights_path)
        self._card = card = model.card
        expected = [
            ("tensor(uint8)", [1, card.tile_height_px, card.tile_width_px, 3]),
            ("tensor(float)", [1, *card.output_shape]),
        ]
        found = [(each.type, each.shape) for each in (*self._session.get_inputs(), *self._session.get_outputs())]
        if len(found) != 2 or not all(_fits(*each, *wanted) for each, wanted in zip(found, expected, strict=True)):
            raise ModelError(
                f"{path}: takes and gives {found}, but its card needs {expected}. "
                "Correct the card, or make the folder with `wsi-engine models import`."
            )

    def predict(self, tiles: Sequence[Pixels]) -> Floats:
        rows = [run(self._session, np.ascontiguousarray(tile)[None]) for tile in tiles]
        return np.array(rows, np.float32).reshape(len(tiles), *self._card.output_shape)


class Int8Backend:
    """The 8-bit graph; and the 32-bit one for the few tiles whose class the rounding could have changed."""

    name = "onnx-int8"
    on_gpu = False

    def __init__(self, model: Model, margin: float) -> None:
        self._int8, self._fp32 = OnnxBackend(model, INT8_GRAPH_FILE), OnnxBackend(model)
        self._margin = margin

    def predict(self, tiles: Sequence[Pixels]) -> Floats:
        probabilities = self._int8.predict(tiles)
        if unsure := np.flatnonzero(too_close(probabilities, self._margin)).tolist():
            probabilities[unsure] = self._fp32.predict([tiles[index] for index in unsure])
        return probabilities


def _fits(kind: str, shape: list[int | str | None], wanted_kind: str, wanted_shape: list[int]) -> bool:
    return (kind, len(shape)) == (wanted_kind, len(wanted_shape)) and all(
        size == wanted or not isinstance(size, int) for size, wanted in zip(shape, wanted_shape, strict=True)
    )
