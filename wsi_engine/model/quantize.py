"""Adding an 8-bit graph to a model, if it gives the classes of the 32-bit one."""

import logging
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import version_converter
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from wsi_engine.arrays import Pixels
from wsi_engine.errors import UsageError, WsiEngineError
from wsi_engine.model.card import MIN_INT8_AGREEMENT, Int8Check
from wsi_engine.model.folder import GRAPH_FILE, INT8_GRAPH_FILE, Model, write_card
from wsi_engine.model.importing.from_onnx import opset
from wsi_engine.model.session import fold, foreign_errors, open_session, run

CALIBRATION_TILES = 64
MIN_CHECKED_TILES = 200
_MIN_RARER_TILES = 10
_OPSET = 13
"""The first that lets each channel have a scale of its own."""
_OPERATORS = ("Conv", "Relu", "Clip", "Add", "Concat", "MaxPool", "AveragePool")
_KEEP = "Keep to the 32-bit model."


class DisagreementError(WsiEngineError):
    """The call was right, but the model does not bear 8 bits."""


class _Tiles(CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, name: str, tiles: Iterable[Pixels]) -> None:
        self._feeds = ({name: tile[None]} for tile in tiles)

    def get_next(self) -> dict[str, Pixels] | None:
        return next(self._feeds, None)


def quantize(
    model: Model, calibration: Iterable[Pixels], held_out: Iterable[Pixels], folder: Path
) -> tuple[float, float]:
    """Write the model with both graphs into an empty folder. The card is written only if the two agree.

    Gives the seconds that a tile took on one core, in 32 bits and in 8.
    """
    shutil.copyfile(model.graph_path, folder / GRAPH_FILE)
    write_int8_graph(model.graph_path, list(calibration), folder / INT8_GRAPH_FILE)
    with foreign_errors(f"{model.reference}: does not run in 8 bits", _KEEP):
        sessions = [open_session(folder / file) for file in (GRAPH_FILE, INT8_GRAPH_FILE)]
    rows, seconds = [], []
    for tile in held_out:
        for session in sessions:
            started = time.thread_time()
            rows.append(run(session, tile[None])[0])
            seconds.append(time.thread_time() - started)
    exact, rough = np.array(rows[::2]), np.array(rows[1::2])
    classes = exact.argmax(axis=1)
    counts = np.bincount(classes)
    if len(classes) - counts.max() < _MIN_RARER_TILES:
        raise UsageError(
            f"{model.reference}: calls {counts.max()} of {len(classes)} tiles {model.card.classes[counts.argmax()]}, "
            "so agreement on them would show nothing. Add slides that hold its other classes."
        )
    agreement = float(np.mean(classes == rough.argmax(axis=1)))
    if agreement < MIN_INT8_AGREEMENT:
        raise DisagreementError(
            f"{model.reference}: in 8 bits it gives the same class for only {agreement:.1%} of {len(classes)} tiles, "
            f"short of {MIN_INT8_AGREEMENT:.0%}, so nothing was written. {_KEEP}"
        )
    check = Int8Check(tiles=len(classes), agreement=agreement, largest_difference=float(np.abs(exact - rough).max()))
    write_card(folder, model.card.model_copy(update={"int8": check}))
    return float(np.median(seconds[::2])), float(np.median(seconds[1::2]))


def write_int8_graph(source: Path, tiles: list[Pixels], target: Path) -> None:
    """Signed weights are the fast kind with VNNI. Serve them with `open_session`, which keeps them right without."""
    with foreign_errors(f"{source}: cannot be put into 8 bits", _KEEP):
        graph = _folded(source)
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


def _folded(source: Path) -> onnx.ModelProto:
    """With batch norms and constants folded into the weights, and a name for each node."""
    graph = onnx.load_model_from_string(source.read_bytes())
    graph = version_converter.convert_version(graph, _OPSET) if opset(graph) < _OPSET else graph
    graph = onnx.load_model_from_string(fold(graph.SerializeToString()))
    for index, node in enumerate(graph.graph.node):
        node.name = f"{node.op_type}{index}"
    return graph


def _convolutional_part(graph: onnx.GraphProto) -> list[str]:
    """The nodes from the first convolution to the last. Resizing, scaling and the classifier stay in 32 bits."""
    convolutions = [index for index, node in enumerate(graph.node) if node.op_type == "Conv"]
    nodes = graph.node[convolutions[0] : convolutions[-1] + 1] if convolutions else []
    return [node.name for node in nodes if node.op_type in _OPERATORS]
