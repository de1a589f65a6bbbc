"""Building a model folder's graph around a foreign one: bytes in, and out what the card says.

Only operators that have not changed since opset 7 are added, so the foreign graph keeps its own opset.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, compose, helper, numpy_helper

from wsi_engine.model.card import Card
from wsi_engine.model.convert.cells import Cells
from wsi_engine.model.convert.from_onnx import Input
from wsi_engine.model.convert.original import Preprocessing
from wsi_engine.model.convert.postprocessing import Postprocessing

_WEIGHT_BITS = 22
"""Of Pillow's resampling weights."""
_LOW_BITS = 8


class _Chain:
    """Nodes in a row, each of which takes the last one's result."""

    def __init__(self, graph: onnx.GraphProto, prefix: str, value: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.value = value
        self._graph = graph
        self._prefix = prefix

    def constant(self, value: ArrayLike, dtype: type[np.generic] = np.float32) -> str:
        name = f"{self._prefix}/constant{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def then(self, operator: str, *operands: str, attributes: dict[str, Any] | None = None, into: str = "") -> None:
        name = f"{self._prefix}/{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, [self.value, *operands], [into or name], name, **attributes or {}))
        self.value = into or name

    def take(self, indices: ArrayLike, axis: int) -> None:
        """Stands in for Slice and Pad too, whose forms differ between opsets."""
        self.then("Gather", self.constant(indices, np.int64), attributes={"axis": axis})


def write_wrapped(
    path: Path,
    original: onnx.ModelProto,
    card: Card,
    preprocessing: Preprocessing,
    postprocessing: Postprocessing,
    *,
    any_batch: bool,
) -> None:
    """`any_batch` tries to free a batch size that is fixed."""
    model = compose.add_prefix(original, "original/")
    graph, given = model.graph, Input.of(model)
    if any_batch and given.batch:
        _free_batch(graph, given.batch)
    before = _preprocess(graph, preprocessing, given, postprocessing.cells)
    after = _postprocess(graph, postprocessing)
    nodes = [*before, *graph.node, *after]
    del graph.node[:], graph.input[:], graph.output[:], graph.value_info[:]
    graph.node.extend(nodes)
    batch = "batch" if any_batch else 1
    graph.input.append(helper.make_tensor_value_info("tiles", TensorProto.UINT8, [batch, *card.tile_px[::-1], 3]))
    graph.output.append(helper.make_tensor_value_info("output", TensorProto.FLOAT, [batch, *card.output_shape]))
    path.write_bytes(model.SerializeToString())


def _preprocess(
    graph: onnx.GraphProto, preprocessing: Preprocessing, given: Input, cells: Cells | None
) -> list[onnx.NodeProto]:
    chain = _Chain(graph, "preprocessing", "tiles")
    chain.then("Cast", attributes={"to": TensorProto.FLOAT})  # first, since TensorRT takes uint8 only into a cast
    if cells:
        for axis, span in ((1, cells.y), (2, cells.x)):
            if len(span.network_input) < span.tile_px:
                chain.take(span.network_input, axis)
    if preprocessing.input_px == preprocessing.tile_px:
        chain.then("Transpose", attributes={"perm": [0, 3, 1, 2]})
    else:  # across and then down, as Pillow goes
        (width, height), (new_width, new_height) = preprocessing.tile_px, preprocessing.input_px
        chain.then("Transpose", attributes={"perm": [0, 3, 2, 1]})
        _resize_rows(chain, width, new_width, height)
        chain.then("Transpose", attributes={"perm": [0, 1, 3, 2]})
        _resize_rows(chain, height, new_height, new_width)
    if preprocessing.bgr:
        chain.take([2, 1, 0], axis=1)
    if given.element != TensorProto.UINT8:
        mean, std = (np.reshape(values, (3, 1, 1)) for values in (preprocessing.mean, preprocessing.std))
        chain.then("Mul", chain.constant(1 / (255 * std)))
        chain.then("Sub", chain.constant(mean / std))
    if not given.channels_first:
        chain.then("Transpose", attributes={"perm": [0, 2, 3, 1]})
    # TensorRT has no bytes inside a graph, so one that only casts its bytes is given the same values as floats.
    only_casts = {node.op_type for node in graph.node if given.name in node.input} == {"Cast"}
    element = TensorProto.FLOAT if given.element == TensorProto.UINT8 and only_casts else given.element
    chain.then("Cast", attributes={"to": element}, into=given.name)
    return chain.nodes


def _resize_rows(chain: _Chain, rows: int, new_rows: int, columns: int) -> None:
    """Pillow's antialiased bilinear filter, to the last bit: a pixel rounded the other way moves probabilities.

    Its sums have 30 bits and float32 has 24, so each weight is split in two parts, whose sums are both exact.
    """
    step = rows / new_rows
    distances = np.abs(np.arange(rows) + 0.5 - (np.arange(new_rows)[:, None] + 0.5) * step)
    triangles = np.maximum(0, 1 - distances / max(1, step))
    weights = np.floor(triangles / triangles.sum(axis=1, keepdims=True) * 2**_WEIGHT_BITS + 0.5)
    taps = np.argsort(weights == 0, axis=1, kind="stable")[:, : np.count_nonzero(weights, axis=1).max()]
    high, low = np.divmod(np.take_along_axis(weights, taps, axis=1)[:, None], 2**_LOW_BITS)
    unit = 2.0 ** (_LOW_BITS - _WEIGHT_BITS)
    chain.take(taps, axis=2)
    neighbours = chain.value
    chain.value = chain.constant(high * unit)
    chain.then("MatMul", neighbours)
    coarse = chain.value
    chain.value = chain.constant(low / 2**_LOW_BITS)
    chain.then("MatMul", neighbours)
    chain.then("Floor")
    chain.then("Mul", chain.constant(unit))
    chain.then("Add", chain.constant(0.5))
    chain.then("Add", coarse)
    chain.then("Floor")
    chain.then("Reshape", chain.constant([-1, 3, new_rows, columns], np.int64))


def _postprocess(graph: onnx.GraphProto, steps: Postprocessing) -> list[onnx.NodeProto]:
    chain, last_axis = _Chain(graph, "postprocessing", graph.output[0].name), len(steps.shape)
    chain.then("Cast", attributes={"to": TensorProto.FLOAT})
    chain.then("Reshape", chain.constant([-1, *steps.shape], np.int64))
    if steps.channels_first:
        chain.then("Transpose", attributes={"perm": [0, 2, 3, 1]})
    if steps.activation == "softmax":
        chain.then("Softmax", attributes={"axis": last_axis})  # only on the last axis is it the same in every opset
    elif steps.activation == "sigmoid":
        chain.then("Sigmoid")
    if steps.cells:
        _pool(chain, steps.cells)
    if steps.order is not None:
        if steps.channels == 1:
            chain.then("Mul", chain.constant([-1, 1]))
            chain.then("Add", chain.constant([1, 0]))
        chain.take(steps.order, last_axis)
    chain.nodes[-1].output[0] = "output"
    return chain.nodes


def _pool(chain: _Chain, cells: Cells) -> None:
    side, margin = cells.cell_px // cells.stride_px, cells.margin_px // cells.cell_px
    chain.take(cells.y.kept, axis=1)
    chain.take(cells.x.kept, axis=2)
    chain.then("Transpose", attributes={"perm": [0, 3, 1, 2]})
    chain.then("AveragePool", attributes={"kernel_shape": [side, side], "strides": [side, side]})
    chain.then("Transpose", attributes={"perm": [0, 2, 3, 1]})
    for axis, span in ((1, cells.y), (2, cells.x)):
        chain.take(np.pad(np.arange(len(span.kept) // side), margin, mode="edge"), axis)


def _free_batch(graph: onnx.GraphProto, batch: int) -> None:
    """Exporters write a fixed batch size into each Reshape; 0 there means "as the input has it"."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Reshape" and node.input[1] in constants:
            shape = numpy_helper.to_array(constants[node.input[1]])
            if shape.size and shape[0] == batch:
                node.input[1] = _Chain(graph, "batch", "").constant([0, *shape[1:]], np.int64)
                del node.attribute[:]  # allowzero
