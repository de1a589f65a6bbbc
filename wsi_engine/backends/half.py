"""Turning an ONNX graph to FP16. TensorRT 11 computes in the types that the graph states, and has no flag for it.

Only the work on feature maps changes, which is nearly all the work. Statistics (means, norms, softmax), anything that
can overflow (powers, exponentials) and all that follows pooling (dense layers, a support vector machine) stay in FP32.
"""

import copy
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

_PRODUCTS = {"Conv", "ConvTranspose", "MatMul"}
"""Where FP16 pays."""
_FOLLOWERS = {
    *("Add", "Sub", "Mul", "Clip", "Relu", "LeakyRelu", "PRelu", "Gelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh"),
    *("MaxPool", "AveragePool", "Concat", "Split", "Slice", "Gather", "Pad", "Reshape", "Transpose", "Squeeze"),
    *("Unsqueeze", "Identity"),
}
"""Safe in either precision, so they take that of their input, and save a cast."""
_LARGEST = float(np.finfo(np.float16).max)


def to_half(stored: bytes, folder: Path) -> onnx.ModelProto:
    """A copy with the same input and output. A tensor keeps its name in FP32, and ends in `:half` in FP16.

    `folder` holds the weights that the graph does not. Those that stay in FP32 are left there.
    """
    model = onnx.shape_inference.infer_shapes(stored, data_prop=True)
    graph = model.graph
    types = {each.name: each.type.tensor_type for each in (*graph.input, *graph.value_info, *graph.output)}
    weights = {each.name: _values(each, folder) for each in graph.initializer if each.data_type == each.FLOAT}
    floats = {name for name, kind in types.items() if kind.elem_type == TensorProto.FLOAT} | weights.keys()
    maps = {name for name in floats - weights.keys() if _is_map(types[name].shape)}
    too_large = {name for name, values in weights.items() if (np.abs(values) > _LARGEST).any()}
    born_half, made = set[str](), set[str]()
    nodes: list[NodeProto] = []

    def wants_half(node: NodeProto) -> bool:
        if node.domain or not maps.issuperset(node.output) or too_large.intersection(node.input):
            return False
        is_square = node.op_type == "Mul" and node.input[0] == node.input[1]
        follows = node.op_type in _FOLLOWERS and not is_square and not born_half.isdisjoint(node.input)
        resizes = node.op_type == "MatMul" and node.input[0] in weights  # as an imported graph does, to the last bit
        return follows or (node.op_type in _PRODUCTS and not resizes)

    def as_half(name: str) -> str:
        if name not in born_half | made:
            made.add(name)
            if name in weights:
                graph.initializer.append(numpy_helper.from_array(weights[name].astype(np.float16), f"{name}:half"))
            else:
                nodes.append(helper.make_node("Cast", [name], [f"{name}:half"], to=TensorProto.FLOAT16))
        return f"{name}:half"

    def restore(names: Iterator[str]) -> None:
        for name in names:
            if name in born_half and name not in made:
                made.add(name)
                nodes.append(helper.make_node("Cast", [f"{name}:half"], [name], to=TensorProto.FLOAT))

    for node in graph.node:
        if wants_half(node):
            node.input[:] = [as_half(name) if name in floats else name for name in node.input]
            born_half.update(node.output)
            node.output[:] = [f"{name}:half" for name in node.output]
        else:
            restore(_reads(node))
        nodes.append(node)
    restore(each.name for each in graph.output)
    used = {name for node in nodes for name in _reads(node)}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]
    inputs = [each for each in graph.input if each.name not in weights]
    del graph.node[:], graph.input[:], graph.value_info[:]
    graph.node.extend(nodes)
    graph.input.extend(inputs)
    return model


def _values(tensor: TensorProto, folder: Path) -> np.ndarray:
    return numpy_helper.to_array(copy.deepcopy(tensor), str(folder))  # older versions of onnx load into the tensor


def _is_map(shape: onnx.TensorShapeProto) -> bool:
    """Whether a tile has more than a vector in this tensor."""
    return sum(each.dim_value != 1 for each in shape.dim[1:]) > 1


def _reads(node: NodeProto) -> Iterator[str]:
    """A branch or a loop also reads tensors that are not among its inputs."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)
