"""Reading a network from a timm checkpoint, which is data, or from TorchScript, which is a program."""

import tempfile
import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import timm
import torch
from numpy.typing import NDArray
from pydantic import ValidationError

from wsi_engine.common.arrays import Pixels
from wsi_engine.errors import ModelError, explain
from wsi_engine.model.card import Card, NetworkSpec
from wsi_engine.model.convert.export import export_model
from wsi_engine.model.convert.facts import Facts, Scores
from wsi_engine.model.convert.from_onnx import last_scores
from wsi_engine.model.convert.original import Original, Preprocessing
from wsi_engine.model.networks import build_network
from wsi_engine.model.networks.timm_based import TimmArguments
from wsi_engine.model.session import foreign_errors

_OPSET = 17
_OTHER_WAYS = (
    "Check --architecture. For a network that timm lacks, import it as ONNX, or as TorchScript with "
    "--trust-torchscript (a program, which then runs with your rights)."
)


def torchscript_original(path: Path, preprocessing: Preprocessing) -> Original:
    """Runs the program in the file."""
    with (
        foreign_errors(f"{path}: PyTorch cannot load it", "Copy it again, or export the model to ONNX."),
        warnings.catch_warnings(action="ignore"),  # TorchScript is deprecated, but it is what WSInfer's models are
    ):
        module = torch.jit.load(path, map_location="cpu").eval()
    return _original("the TorchScript program", path, module, preprocessing)


class TimmCheckpoint:
    """Weights in the timm architecture that they were trained in."""

    def __init__(self, path: Path, facts: Facts, preprocessing: Preprocessing) -> None:
        if facts.kind not in ("classes", "values"):
            raise ModelError(f"{path}: a checkpoint gives classes or values. For {facts.kind}, export it to ONNX.")
        self._preprocessing = preprocessing
        self._arguments = _arguments(path, facts, preprocessing)
        name = self._arguments.architecture
        weights = read_weights(path)
        with foreign_errors(f"{path}: does not fit timm's {name}", _OTHER_WAYS):
            weights, self._outputs = _find_classifier(weights, name)
            options: dict[Any, Any] = self._arguments.options
            self._module = timm.create_model(name, num_classes=self._outputs, **options).eval()
            self._module.load_state_dict(weights)
        self.original = _original(f"timm's {name} with these weights", path, self._module, preprocessing)

    def export(self, card: Card, order: list[int], folder: Path) -> bool:
        """Write a folder that PyTorch can serve too, if our `timm` network can stand for the model."""
        if self._preprocessing.bgr or self._preprocessing.tile_px != self._preprocessing.input_px:
            return False
        arguments = self._arguments.model_dump(mode="json")
        arguments.update(classes=self._outputs, order=order)
        try:
            network = build_network(NetworkSpec(name="timm", arguments=arguments))
        except ValidationError:  # one output, or hundreds
            return False
        network.get_submodule("backbone").load_state_dict(self._module.state_dict())
        export_model(network, card, folder)
        return True


def _arguments(path: Path, facts: Facts, preprocessing: Preprocessing) -> TimmArguments:
    """A config's words reach timm only through the card's closed lists, so they cannot make it fetch anything."""
    name = (facts.architecture or "").partition(".")[0].lower()
    given = {"classes": 2, "architecture": name, "mean": preprocessing.mean, "std": preprocessing.std}
    try:
        TimmArguments.model_validate(given)
        defaults = timm.get_pretrained_cfg(name)
        size = {"img_size": preprocessing.input_px[::-1]} if defaults and defaults.fixed_input_size else {}
        return TimmArguments.model_validate(given | {"options": size | facts.architecture_options})
    except ValidationError as error:
        raise ModelError(f"{path}: {explain(error)[:400]}. {_OTHER_WAYS}") from error


def read_weights(path: Path) -> Mapping[str, Any]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return timm.models.load_state_dict(str(path), weights_only=True)
    except Exception as error:  # safetensors, pickle and zip each fail in their own way
        raise ModelError(
            f"{path}: is damaged, or holds Python objects besides weights, and loading those could run code. "
            "Copy it again, or save only the network's state_dict(), best as .safetensors."
        ) from error


def _find_classifier(weights: Mapping[str, Any], architecture: str) -> tuple[Mapping[str, Any], int]:
    """The weights without the prefix that a wrapper such as Lightning's gave them, and the number of outputs."""
    layers = timm.get_pretrained_cfg_value(architecture, "classifier") or "head"
    key = f"{layers if isinstance(layers, str) else layers[0]}.weight"
    prefixes = [name.removesuffix(key) for name in weights if f".{name}".endswith(f".{key}")]
    if not prefixes:
        raise ValueError(f"it has no {key}, so no classifier")
    prefix = min(prefixes, key=len)
    return {name.removeprefix(prefix): value for name, value in weights.items()}, len(weights[prefix + key])


def _original(name: str, path: Path, module: torch.nn.Module, preprocessing: Preprocessing) -> Original:
    def score(tile: Pixels) -> NDArray[Any]:
        pixels = preprocessing.apply(tile)
        with torch.no_grad():
            return np.asarray(module(torch.from_numpy(np.ascontiguousarray(pixels[None], np.float32))).numpy())

    @cache
    def graph() -> onnx.ModelProto:
        with (
            tempfile.TemporaryDirectory() as folder,  # weights over 2 GB become files beside the graph
            foreign_errors(f"{path}: PyTorch cannot export it to ONNX", "Export it yourself, and import that."),
            warnings.catch_warnings(action="ignore"),
        ):
            torch.onnx.export(
                module,
                (torch.zeros(2, 3, *preprocessing.input_px[::-1]),),
                file := str(Path(folder, "original.onnx")),
                input_names=["input"],
                dynamic_axes={"input": {0: "batch"}},
                opset_version=_OPSET,
                dynamo=False,  # the newer exporter takes no TorchScript
            )
            return onnx.load(file)

    def scores() -> Scores | None:
        return last_scores(graph()) if isinstance(module, torch.jit.ScriptModule) else "logits"

    return Original(name, score, graph, scores)
