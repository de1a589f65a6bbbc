"""Reading a network from an ONNX file. An ONNX graph is data: reading and running it runs no foreign code."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, version_converter
from onnx.external_data_helper import ExternalDataInfo, load_external_data_for_tensor, uses_external_data

from wsi_engine.common.arrays import Pixels
from wsi_engine.errors import ModelError
from wsi_engine.model.convert.facts import Facts, Scores
from wsi_engine.model.convert.original import Original, Preprocessing
from wsi_engine.model.hub import Repository
from wsi_engine.model.session import foreign_errors, open_session, run

_OLDEST_RUNNABLE_OPSET = 7
_PIXEL_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.UINT8)
_REARRANGING = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "Transpose", "Slice", "Gather", "Concat"),
    *("Resize", "Upsample", "AveragePool", "GlobalAveragePool", "ReduceMean"),
}
"""Operators that leave probabilities probabilities."""
_EXPORT_AGAIN = "Export it again, with one input of RGB images."


@dataclass(frozen=True)
class Input:
    """A graph's one input. A size that is free is 0."""

    name: str
    element: int
    channels_first: bool
    batch: int
    size_px: tuple[int, int]

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Input":
        """Raises ValueError unless the graph takes one batch of RGB images."""
        if len(model.graph.input) != 1:
            raise ValueError(f"it has {len(model.graph.input)} inputs")
        name, tensor = model.graph.input[0].name, model.graph.input[0].type.tensor_type
        shape = [max(0, axis.dim_value) for axis in tensor.shape.dim]
        if tensor.elem_type not in _PIXEL_TYPES or len(shape) != 4 or (shape[1] == 3) == (shape[3] == 3):
            raise ValueError(f"its input is {helper.printable_type(model.graph.input[0].type)} of shape {shape}")
        height, width = shape[2:] if shape[1] == 3 else shape[1:3]
        return cls(name, tensor.elem_type, shape[1] == 3, shape[0], (width, height))


def opset(model: onnx.ModelProto) -> int:
    return max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)


def read_graph(path: Path, repository: Repository | None = None) -> onnx.ModelProto:
    """With its weights in it, wherever they were, and no longer listed among its inputs as in old files."""
    with foreign_errors(f"{path}: cannot be read as ONNX", "Copy it again, with any file of weights beside it."):
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if repository:
            _fetch_weights(model, repository)
        onnx.load_external_data_for_model(model, str(path.parent))
        if not model.graph.node:
            raise ValueError("it holds no graph")
        if opset(model) < _OLDEST_RUNNABLE_OPSET:
            model = version_converter.convert_version(model, _OLDEST_RUNNABLE_OPSET)
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [each for each in model.graph.input if each.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)
    try:
        Input.of(model)
    except ValueError as error:
        raise ModelError(f"{path}: is no model of colour tiles: {error}. {_EXPORT_AGAIN}") from error
    return model


def _fetch_weights(model: onnx.ModelProto, repository: Repository) -> None:
    for tensor in filter(uses_external_data, model.graph.initializer):
        name = ExternalDataInfo(tensor).location
        if Path(name).name != name or not (file := repository.fetch(name)):
            raise ValueError(f"the hub has no {name} beside it")
        file = file.resolve()  # the hub's cache is made of links, which onnx does not follow
        next(entry for entry in tensor.external_data if entry.key == "location").value = file.name
        load_external_data_for_tensor(tensor, str(file.parent))


def with_graph_facts(facts: Facts, model: onnx.ModelProto) -> Facts:
    """Add what the graph's input settles."""
    given = Input.of(model)
    raw = given.element == TensorProto.UINT8 and facts.mean is None and facts.scaling is None
    fixed = all(given.size_px) and facts.tile is None and facts.resize is None
    return facts.updated({"tile": given.size_px if fixed else None, "scaling": "0..255" if raw else None})


def onnx_original(
    path: Path, model: onnx.ModelProto, preprocessing: Preprocessing, output: str | None, weights: Path | None
) -> Original:
    given = Input.of(model)
    if any(size not in (0, wanted) for size, wanted in zip(given.size_px, preprocessing.input_px, strict=True)):
        size = "x".join(map(str, given.size_px))
        raise ModelError(f"{path}: takes only {size} px. Give --tile {size}, or --resize {size} to shrink tiles to it.")
    if given.element == TensorProto.UINT8 and (any(preprocessing.mean) or not np.allclose(preprocessing.std, 1 / 255)):
        raise ModelError(f"{path}: takes bytes, which cannot be scaled. Give --scaling 0..255.")
    names = [each.name for each in model.graph.output]
    chosen = output or (names[0] if len(names) == 1 else None)
    if chosen not in names:
        raise ModelError(f"{path}: has the outputs {', '.join(names)}. Choose one with --graph-output.")
    for each in [each for each in model.graph.output if each.name != chosen]:
        model.graph.output.remove(each)
    with foreign_errors(f"{path}: ONNX Runtime cannot load it", "Export it again with standard operators only."):
        session = open_session(model.SerializeToString(), weights=weights)

    def score(tile: Pixels) -> NDArray[Any]:
        pixels = preprocessing.apply(tile)
        pixels = pixels if given.channels_first else pixels.transpose(1, 2, 0)
        pixels = pixels.round() if given.element == TensorProto.UINT8 else pixels
        batch = np.stack([pixels] * (given.batch or 1)).astype(helper.tensor_dtype_to_np_dtype(given.element))
        return np.atleast_1d(run(session, batch))[: 1 if given.batch > 1 else None]

    return Original("the original graph", score, lambda: model, lambda: last_scores(model))


def last_scores(model: onnx.ModelProto) -> Scores | None:
    """Probabilities, if the graph's output or a part of it comes from a softmax or a sigmoid."""
    names = {model.graph.output[0].name}
    for node in reversed(model.graph.node):
        if names.intersection(node.output):
            if node.op_type in ("Softmax", "Sigmoid"):
                return "probabilities"
            if node.op_type in _REARRANGING:
                names.update(node.input)
    return None
