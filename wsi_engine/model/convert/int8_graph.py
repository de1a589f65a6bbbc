"""Putting the convolutions of an ONNX graph into 8 bits."""

import logging
import math
from pathlib import Path

import onnx
from onnx import version_converter
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from wsi_engine.common.arrays import Pixels
from wsi_engine.model.convert.from_onnx import opset
from wsi_engine.model.session import fold, foreign_errors

KEEP = "Keep to the 32-bit model."
_OPSET = 13
"""The first that lets each channel have a scale of its own."""
_OPERATORS = ("Conv", "Relu", "Clip", "Add", "Concat", "MaxPool", "AveragePool")
_LEAST_FIRST_DEPTH = 64
"""A first convolution that sums fewer products, as one of 3 x 3 px does, is slower in 8 bits than in 32."""


class _Tiles(CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, name: str, tiles: list[Pixels]) -> None:
        self._feeds = ({name: tile[None]} for tile in tiles)

    def get_next(self) -> dict[str, Pixels] | None:
        return next(self._feeds, None)


def write_int8_graph(source: Path, tiles: list[Pixels], target: Path) -> None:
    """Signed weights are the fast kind with VNNI. Serve them with `open_session`, which keeps them right without."""
    with foreign_errors(f"{source}: cannot be put into 8 bits", KEEP):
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
