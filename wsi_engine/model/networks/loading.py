"""From a card's name and arguments to a network, with the weights of the model's ONNX graph."""

import json
from typing import Any

import onnx
import torch
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from wsi_engine.errors import ModelError, explain
from wsi_engine.model.card import NetworkSpec
from wsi_engine.model.folder import CARD_FILE, Model
from wsi_engine.model.networks.base import Arguments, Network
from wsi_engine.model.networks.multiscale import MultiscaleArguments, MultiscaleCnn, MultiscaleSvm, SvmArguments
from wsi_engine.model.weights import load_graph

NAMES = ("multiscale-cnn", "multiscale-svm", "multilevel", "ensemble", "dense", "timm", "encoder")
UNUSED_WEIGHTS = "unused_weights"
"""The graph's metadata under this key lists the network's weights that play no part in its result."""


def network_kind(name: str) -> tuple[type[Any], type[Arguments]]:
    if name not in NAMES:
        raise ValueError(f"no network is named {name}; there are: {', '.join(NAMES)}")
    if name.startswith("multiscale"):
        return (MultiscaleCnn, MultiscaleArguments) if name == "multiscale-cnn" else (MultiscaleSvm, SvmArguments)
    from wsi_engine.model.networks import dense, encoder, ensemble, timm_based  # importing timm takes a second

    if name == "dense":
        return dense.Dense, dense.DenseArguments
    if name == "ensemble":
        return ensemble.Ensemble, ensemble.EnsembleArguments
    if name == "encoder":
        return encoder.Encoder, encoder.EncoderArguments
    if name == "multilevel":
        return timm_based.Multilevel, timm_based.MultilevelArguments
    return timm_based.TimmClassifier, timm_based.ClassifierArguments


def build_network(spec: NetworkSpec) -> Network:
    """A network with random weights. Raises ValueError for a name or arguments that describe none."""
    kind, arguments = network_kind(spec.name)
    try:
        network: Network = kind(arguments.model_validate(spec.arguments))
    except (AssertionError, IndexError, RuntimeError, TypeError) as error:  # the ways in which timm says no
        raise ValueError(f"cannot build this {spec.name} network: {explain(error)}") from error
    return network


def describe(network: Network) -> NetworkSpec:
    """What a card must say for `build_network` to make this network again."""
    name = next(name for name in NAMES if network_kind(name)[0] is type(network))
    return NetworkSpec(name=name, arguments=network.arguments.model_dump(mode="json"))


def load_network(model: Model) -> Network:
    """The model as a PyTorch module in evaluation mode, on the CPU: uint8 NHWC tiles in, probabilities out."""
    remedy = "Use --backend onnx, which needs only the graph."
    if model.card.network is None:
        raise ModelError(f"{model.folder / CARD_FILE}: the card names no network for PyTorch to build. {remedy}")
    try:
        network = build_network(model.card.network)
    except ValueError as error:
        raise ModelError(f"{model.folder / CARD_FILE}: network: {explain(error)}. {remedy}") from error
    try:
        _fill(network, load_graph(model))
    except (DecodeError, OSError, RuntimeError, ValueError) as error:
        raise ModelError(f"{model.graph_path}: does not fit the card's network: {explain(error)}. {remedy}") from error
    return network.eval().requires_grad_(False)


def _fill(network: Network, graph: onnx.ModelProto) -> None:
    stored = {tensor.name: tensor for tensor in graph.graph.initializer}
    unused = {entry.key: entry.value for entry in graph.metadata_props}.get(UNUSED_WEIGHTS, "[]")
    weights = network.state_dict()
    for name in weights.keys() - set(json.loads(unused)):
        if name not in stored:
            raise ValueError(f"it holds no weight named {name}")
        weights[name] = torch.from_numpy(numpy_helper.to_array(stored[name]).copy())
    network.load_state_dict(weights)
