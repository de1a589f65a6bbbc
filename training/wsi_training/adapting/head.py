"""A model's last linear layer, found in its ONNX graph: reading what goes into it, and replacing its weights."""

from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from wsi_engine.common.arrays import Floats, Pixels
from wsi_engine.errors import ModelError
from wsi_engine.model import GRAPH_FILE, Card, Model
from wsi_engine.model.drawn import drawn_tiles
from wsi_engine.model.folder import write_card
from wsi_engine.model.session import foreign_errors, open_session
from wsi_engine.model.weights import load_graph, move_weights_out

Weights = NDArray[np.float64]
"""(features + 1, classes), in the card's order of classes. The last row is the bias."""


def predict(features: Floats, weights: Weights) -> NDArray[np.float64]:
    logits = features @ weights[:-1] + weights[-1]
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(odds / odds.sum(axis=-1, keepdims=True))


class Head:
    def __init__(self, model: Model, scratch: Path) -> None:
        """`scratch` is an empty folder. Raises ModelError unless the layer that is found gives the graph's answers."""
        self._model = model
        problem = f"{model.folder}: does not end in a linear layer and a softmax, which is all that adapt fits"
        with foreign_errors(problem, "Train it further with `wsi-engine train`."):
            graph = load_graph(model)
            features, self._matrix, self._bias, self._is_transposed = _find_layer(graph.graph)
            stored = {tensor.name: tensor for tensor in graph.graph.initializer}
            matrix, bias = (numpy_helper.to_array(stored[name]) for name in (self._matrix, self._bias))
            weights = np.vstack([matrix.T if self._is_transposed else matrix, bias]).astype(float)
            if model.card.network and model.card.network.name == "dense":  # it goes on to smooth its cells
                softmax = [node for node in graph.graph.node if node.op_type == "Softmax"][-1]
                graph.graph.output[0].CopyFrom(onnx.ValueInfoProto(name=softmax.output[0]))
            graph.graph.output.append(onnx.ValueInfoProto(name=features))
            beside = move_weights_out(graph, scratch)
            self._session = open_session(graph.SerializeToString(), weights=beside)

            tiles = drawn_tiles(model.card)
            runs = [self._run(tile) for tile in (tiles[0], tiles[-1])]
            given, inputs = (np.concatenate(each) for each in zip(*runs, strict=True))
            # An import may have put the classes in another order. The root tells small probabilities apart.
            distances = np.abs(given[:, :, None] ** 0.1 - predict(inputs, weights)[:, None] ** 0.1).mean(axis=0)
            self._order = distances.argmin(axis=1)
            self.weights: Weights = weights[:, self._order]
            error = np.abs(given - predict(inputs, self.weights)).max()
            if sorted(self._order) != list(range(model.card.channels)) or not error < 1e-3:
                raise ValueError("its last layer does not give its probabilities")

    def features(self, window: Pixels) -> Floats:
        """What goes into the layer: a row for a classifier's tile, or for each cell of a map's window, row by row."""
        return self._run(window)[1]

    def _run(self, window: Pixels) -> list[Floats]:
        outputs = self._session.run(None, {self._session.get_inputs()[0].name: np.ascontiguousarray(window)[None]})
        return [each.reshape(-1, each.shape[-1]) for each in outputs]

    def save(self, weights: Weights, card: Card, folder: Path) -> Model:
        """Write the model with these weights. They keep their names, so that PyTorch can still serve and train it."""
        graph, weights = load_graph(self._model), weights[:, np.argsort(self._order)]
        values = {self._matrix: weights[:-1].T if self._is_transposed else weights[:-1], self._bias: weights[-1]}
        for tensor in graph.graph.initializer:
            if tensor.name in values:
                kind = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
                tensor.CopyFrom(numpy_helper.from_array(values[tensor.name].astype(kind), tensor.name))
        beside = move_weights_out(graph, folder)
        (folder / GRAPH_FILE).write_bytes(graph.SerializeToString())
        return write_card(folder, card.model_copy(update={"external_weights": beside is not None, "int8": None}))


def _find_layer(graph: onnx.GraphProto) -> tuple[str, str, str, bool]:
    """The names of the last product's input, matrix and bias, and whether the matrix is stored by class."""
    layer = [node for node in graph.node if node.op_type in ("Gemm", "MatMul")][-1:]
    if not layer:
        raise ModelError("it has no product of matrices")
    features, matrix, *bias = layer[0].input
    bias += [
        name
        for node in graph.node
        if node.op_type == "Add" and layer[0].output[0] in node.input
        for name in node.input
        if name != layer[0].output[0]
    ]
    if not bias:
        raise ModelError("its last layer has no bias")
    is_transposed = any(each.name == "transB" and each.i for each in layer[0].attribute)
    makers = {node.output[0]: node for node in graph.node if node.op_type in ("Cast", "Transpose")}
    while matrix in makers:
        is_transposed ^= makers[matrix].op_type == "Transpose"
        matrix = makers[matrix].input[0]
    return features, matrix, bias[0], is_transposed
