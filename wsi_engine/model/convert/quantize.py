"""Adding an 8-bit graph to a model, if it gives the classes of the 32-bit one."""

import logging
import math
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import version_converter
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from wsi_engine.common.arrays import Floats, Pixels, too_close, top_class
from wsi_engine.errors import UsageError, WsiEngineError
from wsi_engine.model.card import MIN_INT8_AGREEMENT, Int8Check
from wsi_engine.model.convert.from_onnx import opset
from wsi_engine.model.folder import GRAPH_FILE, INT8_GRAPH_FILE, Model, write_card
from wsi_engine.model.session import fold, foreign_errors, open_session, run

CALIBRATION_TILES = 64
MIN_CHECKED_TILES = 200
_MIN_RARER_TILES = 10
_MAX_MARGIN = 0.5
_MAX_RESCORED = 0.5
_KEEP = "Keep to the 32-bit model."
_OPSET = 13
"""The first that lets each channel have a scale of its own."""
_OPERATORS = ("Conv", "Relu", "Clip", "Add", "Concat", "MaxPool", "AveragePool")
_LEAST_FIRST_DEPTH = 64
"""A first convolution that sums fewer products, as one of 3 x 3 px does, is slower in 8 bits than in 32."""


class DisagreementError(WsiEngineError):
    """The call was right, but the model does not bear 8 bits."""


def require_quantizable(model: Model) -> None:
    if model.card.output != "classes":
        raise UsageError(
            f"{model.reference}: its output is {model.card.output}, and only a classifier of tiles can be quantized, "
            f"since the check compares each tile's class. {_KEEP}"
        )
    if model.card.external_weights:
        raise UsageError(f"{model.reference}: its weights are over 2 GB, too large to be quantized. {_KEEP}")


def quantize(model: Model, calibration: list[Pixels], held_out: Iterable[Pixels], folder: Path) -> tuple[float, float]:
    """Write the model with both graphs into an empty folder. The card is written only if the two agree.

    Gives the seconds that a tile takes on one core: as the model was, and as it is now.
    """
    shutil.copyfile(model.graph_path, folder / GRAPH_FILE)
    write_int8_graph(model.graph_path, calibration, folder / INT8_GRAPH_FILE)
    with foreign_errors(f"{model.reference}: does not run in 8 bits", _KEEP):
        sessions = [open_session(folder / file) for file in (GRAPH_FILE, INT8_GRAPH_FILE)]
    (fp32, int8), _ = _score(sessions, calibration)
    # An error can swap two classes that are twice as far apart.
    margin = min(_MAX_MARGIN, 2 * float(np.abs(fp32 - int8).max()))
    (fp32, int8), (fp32_s, int8_s) = _score(sessions, held_out)
    check = _check(model, fp32, int8, margin)
    write_card(folder, model.card.model_copy(update={"int8": check}))
    return fp32_s, int8_s + check.rescored * fp32_s


def _score(sessions: list[Any], tiles: Iterable[Pixels]) -> tuple[Floats, list[float]]:
    """The probabilities as (sessions, tiles, classes), and each session's usual seconds a tile."""
    rows, seconds = [], []
    for tile in tiles:
        for session in sessions:
            started = time.thread_time()
            rows.append(run(session, tile[None])[0])
            seconds.append(time.thread_time() - started)
    probabilities = np.reshape(rows, (-1, len(sessions), len(rows[0]))).swapaxes(0, 1)
    return probabilities, np.median(np.reshape(seconds, (-1, len(sessions))), axis=0).tolist()


def _check(model: Model, fp32: Floats, int8: Floats, margin: float) -> Int8Check:
    classes, unsure = top_class(fp32), too_close(int8, margin)
    counts, served = np.bincount(classes), np.where(unsure[:, None], fp32, int8)
    if len(classes) - counts.max() < _MIN_RARER_TILES:
        raise UsageError(
            f"{model.reference}: calls {counts.max()} of {len(classes)} tiles {model.card.classes[counts.argmax()]}, "
            "so agreement on them would show nothing. Add slides that hold its other classes."
        )
    agreement, rescored = float(np.mean(classes == top_class(served))), float(unsure.mean())
    if agreement < MIN_INT8_AGREEMENT:
        raise DisagreementError(
            f"{model.reference}: in 8 bits it gives the same class for only {agreement:.1%} of {len(classes)} tiles, "
            f"short of {MIN_INT8_AGREEMENT:.0%}, so nothing was written. {_KEEP}"
        )
    if rescored > _MAX_RESCORED:
        raise DisagreementError(
            f"{model.reference}: in 8 bits {rescored:.0%} of {len(classes)} tiles are too close to call, and would be "
            f"scored twice, so nothing was written. {_KEEP}"
        )
    return Int8Check(
        margin=margin,
        tiles=len(classes),
        rescored=rescored,
        agreement=agreement,
        largest_difference=float(np.abs(fp32 - served).max()),
    )


class _Tiles(CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, name: str, tiles: list[Pixels]) -> None:
        self._feeds = ({name: tile[None]} for tile in tiles)

    def get_next(self) -> dict[str, Pixels] | None:
        return next(self._feeds, None)


def write_int8_graph(source: Path, tiles: list[Pixels], target: Path) -> None:
    """Signed weights are the fast kind with VNNI. Serve them with `open_session`, which keeps them right without."""
    with foreign_errors(f"{source}: cannot be put into 8 bits", _KEEP):
        graph = onnx.load_model_from_string(source.read_bytes())
        if opset(graph) < _OPSET:
            graph = version_converter.convert_version(graph, _OPSET)
        graph = onnx.load_model_from_string(fold(graph.SerializeToString(), target.parent))
        for index, node in enumerate(graph.graph.node):
            node.name = f"{node.op_type}{index}"
        if not (nodes := _convolutional_part(graph.graph)):
            raise ValueError("it has no convolution")
        quiet = logging.Filter("no such logger")  # the quantizer's advice goes to the root logger
        logging.root.addFilter(quiet)
        try:
            quantize_static(
                graph,
                target,
                _Tiles(graph.graph.input[0].name, tiles),
                op_types_to_quantize=list(_OPERATORS),
                nodes_to_quantize=nodes,
                per_channel=True,
                activation_type=QuantType.QUInt8,
                weight_type=QuantType.QInt8,
            )
        finally:
            logging.root.removeFilter(quiet)


def _convolutional_part(graph: onnx.GraphProto) -> list[str]:
    """The nodes from the first convolution to the last. Resizing, scaling and the classifier stay in 32 bits."""
    convolutions = [index for index, node in enumerate(graph.node) if node.op_type == "Conv"]
    depths = {weight.name: math.prod(weight.dims[1:]) for weight in graph.initializer}
    if len(convolutions) > 1 and depths.get(graph.node[convolutions[0]].input[1], 0) < _LEAST_FIRST_DEPTH:
        del convolutions[0]
    nodes = graph.node[convolutions[0] : convolutions[-1] + 1] if convolutions else []
    return [node.name for node in nodes if node.op_type in _OPERATORS]
