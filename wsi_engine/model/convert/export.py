"""The one way from a PyTorch network to a model folder."""

import copy
import json
import logging
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxscript.optimizer
import torch
from onnx import helper, numpy_helper

from wsi_engine.common.files import atomic
from wsi_engine.errors import ModelError, explain
from wsi_engine.model.agreement import largest_difference
from wsi_engine.model.card import Card
from wsi_engine.model.drawn import drawn_tiles
from wsi_engine.model.folder import GRAPH_FILE, WEIGHTS_FILE, Model, write_card
from wsi_engine.model.networks.base import Network
from wsi_engine.model.networks.loading import UNUSED_WEIGHTS, describe, load_network
from wsi_engine.model.session import open_session, run
from wsi_engine.model.weights import move_weights_out

OPSET = 20
TOLERANCE = 1e-4


def export_model(network: Network, card: Card, folder: Path, half_storage: bool = False) -> Model:
    """Write a model folder, after checking that its graph and its weights both give the network's results.

    The card's `network` is filled in here. With `half_storage` the weight matrices are rounded to 16 bits, which halves
    the file; all arithmetic stays in 32.
    """
    network = copy.deepcopy(network).cpu().float().for_inference().requires_grad_(False)
    halved = {name for name, value in network.named_parameters() if half_storage and value.ndim > 1}
    for value in map(network.get_parameter, halved):
        value.copy_(value.half())
    drawn = drawn_tiles(card)
    tiles = torch.from_numpy(np.stack([drawn[0], drawn[len(drawn) // 2], drawn[-1]]))
    try:
        expected = network(tiles).numpy()
    except (AssertionError, RuntimeError) as error:
        size = f"{card.tile_width_px} x {card.tile_height_px} px"
        raise ModelError(f"{folder}: the network cannot take tiles of {size}: {explain(error)}") from error
    if expected.shape[1:] != card.output_shape:
        raise ModelError(f"{folder}: the network gives {expected.shape[1:]}, but its card needs {card.output_shape}.")
    try:
        graph = _to_onnx(network, tiles[:2], halved)
    except torch.onnx.OnnxExporterError as error:
        cause = explain(error.__cause__ if isinstance(error.__cause__, Exception) else error)[:300]
        raise ModelError(f"{folder}: PyTorch cannot export this network to ONNX: {cause}") from error
    with tempfile.TemporaryDirectory() as name:
        trial = Path(name)
        weights = move_weights_out(graph, trial)
        (trial / GRAPH_FILE).write_bytes(graph.SerializeToString())
        del graph  # a foundation model has gigabytes, and the check loads it twice more
        card = card.model_copy(update={"network": describe(network), "external_weights": weights is not None})
        _check(write_card(trial, card), tiles, expected, folder)
        folder.mkdir(parents=True, exist_ok=True)
        for file in [WEIGHTS_FILE, GRAPH_FILE] if weights else [GRAPH_FILE]:
            with atomic(folder / file) as temporary:
                shutil.move(trial / file, temporary)
    return write_card(folder, card)


def _to_onnx(network: Network, tiles: torch.Tensor, halved: set[str]) -> onnx.ModelProto:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # the exporter warns of its own internals
            program = torch.onnx.export(
                network,
                (tiles,),
                input_names=["tiles"],
                output_names=["probabilities"],
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert program is not None
    names = set(network.state_dict())
    model = _simplify(program.model_proto, names, halved)
    unused = names - {tensor.name for tensor in model.graph.initializer}
    helper.set_model_props(model, {UNUSED_WEIGHTS: json.dumps(sorted(unused))})
    return model


def _simplify(model: onnx.ModelProto, names: set[str], halved: set[str]) -> onnx.ModelProto:
    """Tidy the graph but leave the weights under their PyTorch names, by posing them as inputs meanwhile.

    What is left to fold (batch norms, transposed weights) ONNX Runtime and TensorRT fold as they load it.
    """
    weights = [tensor for tensor in model.graph.initializer if tensor.name in names]
    others = [copy.deepcopy(tensor) for tensor in model.graph.initializer if tensor.name not in names]
    del model.graph.initializer[:]
    model.graph.initializer.extend(others)
    model.graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, list(t.dims)) for t in weights)
    model = onnxscript.optimizer.optimize(model)
    graph = model.graph
    del graph.input[1:], graph.value_info[:], graph.metadata_props[:]
    for item in (*graph.node, *graph.input, *graph.output, *graph.initializer):
        del item.metadata_props[:]  # they hold stack traces, with this machine's paths
    used = {name for node in graph.node for name in node.input}
    for node in graph.node:
        node.input[:] = [f"{name}:float" if name in halved else name for name in node.input]
    for tensor in weights:
        if tensor.name in used & halved:
            graph.initializer.append(numpy_helper.from_array(numpy_helper.to_array(tensor).astype("f2"), tensor.name))
            cast = helper.make_node("Cast", [tensor.name], [f"{tensor.name}:float"], to=onnx.TensorProto.FLOAT)
            graph.node.insert(0, cast)
        elif tensor.name in used:
            graph.initializer.append(tensor)
    return model


def _check(model: Model, tiles: torch.Tensor, expected: np.ndarray, folder: Path) -> None:
    of_graph = run(open_session(model.graph_path, weights=model.weights_path), tiles.numpy())
    for result in (of_graph, load_network(model)(tiles).numpy()):
        difference = largest_difference(model.card, result, expected)
        if difference > TOLERANCE:
            raise ModelError(
                f"{folder}: the exported graph differs from PyTorch by {difference:.2g}, more than {TOLERANCE:g}. "
                "Check that the weights are finite, or use another architecture."
            )
