"""The network that training starts from. This is the only place that fetches weights."""

import copy
import logging
import pickle
from pathlib import Path
from typing import Any, cast

import torch

from wsi_engine.errors import UsageError, explain
from wsi_engine.model import Card, Model, NetworkSpec, bundled_names, load_model
from wsi_engine.model.encoders.origin import find_origin
from wsi_engine.model.networks import Network, build_network, load_network
from wsi_engine.model.networks.loading import network_kind
from wsi_training.recipe import PRETRAINED, RANDOM, NetworkRecipe

_OTHER_WEIGHTS = "Give a file of its weights with --weights, or ask for --weights random."


def start_network(recipe: NetworkRecipe, card: Card) -> Network:
    """Weights are random only if the recipe says so, or for the multi-scale CNN, which has no others."""
    weights = recipe.weights or (PRETRAINED if recipe.backbone else RANDOM)
    try:
        if base := base_model(recipe):
            network = _from_model(base, recipe, card)
        elif recipe.backbone and recipe.name == "encoder":
            network = _on_encoder(recipe, recipe.backbone, card)
        elif recipe.backbone:
            network = _on_backbone(recipe, recipe.backbone, weights, len(card.classes))
        elif recipe.name and weights == RANDOM:
            arguments = {**recipe.arguments, "classes": len(card.classes)}
            network = build_network(NetworkSpec(name=recipe.name, arguments=arguments))
        else:
            raise UsageError(f"{weights}: no such model. Give --weights a model folder or a bundled model's name.")
        with torch.no_grad():
            shape = network.eval()(torch.zeros(1, card.tile_height_px, card.tile_width_px, 3, dtype=torch.uint8)).shape
        if shape[1:] != card.output_shape:
            raise ValueError(f"it gives {tuple(shape[1:])}, but the card needs {card.output_shape}")
    except UsageError:
        raise
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(
            f"Cannot build the network for tiles of {card.tile_width_px} x {card.tile_height_px} px: "
            f"{explain(error)[:300]}. Correct the recipe's [network] or its tile size."
        ) from error
    _freeze(network, recipe.frozen)
    return network


def _freeze(network: Network, frozen: bool | tuple[str, ...]) -> None:
    backbones = [part for name, part in network.named_modules() if name.endswith(("backbone", "convolutions"))]
    for name in ("",) * frozen if isinstance(frozen, bool) else frozen:
        parts = [part for backbone in backbones for path, part in backbone.named_modules() if path == name]
        if not parts:
            known = ", ".join(path for backbone in backbones for path, _ in backbone.named_children())
            raise UsageError(f"The backbone has no module named {name}. Give `frozen` some of: {known}.")
        for part in parts:
            part.requires_grad_(False)


def base_model(recipe: NetworkRecipe) -> Model | None:
    """The model that the recipe adapts, if it does."""
    name = recipe.weights
    return load_model(name) if name and (name in bundled_names() or Path(name).expanduser().is_dir()) else None


def _from_model(model: Model, recipe: NetworkRecipe, card: Card) -> Network:
    if recipe.backbone:
        raise UsageError(f"{model.folder}: is a whole model, but the recipe names a backbone. Use the recipe `adapt`.")
    for name in ("output", "classes", "mpp", "stain"):
        if getattr(model.card, name) != getattr(card, name):
            raise UsageError(f"{model.folder}: differs from the recipe in `{name}`. Copy it from this model's card.")
    network = load_network(model).requires_grad_(True)
    if not isinstance(getattr(network, "head", None), torch.nn.Linear):
        raise UsageError(f"{model.folder}: a model that was imported, or ends in an SVM, cannot be trained further.")
    return network


def _on_encoder(recipe: NetworkRecipe, backbone: str, card: Card) -> Network:
    from wsi_engine.model.encoders.conversion import pretrained_encoder

    if recipe.arguments or recipe.weights not in (None, PRETRAINED) or card.tile_width_px != card.tile_height_px:
        raise UsageError(
            f"{backbone}: an encoder needs square tiles, and takes no arguments or weights. Correct the recipe."
        )
    if not (origin := find_origin(backbone)):
        raise UsageError(f"{backbone}: is a model folder. Give the encoder's own name or folder as the backbone.")
    network = pretrained_encoder(origin, card.tile_width_px, len(card.classes))
    torch.nn.init.zeros_(network.get_parameter("head.weight"))
    return network


def _on_backbone(recipe: NetworkRecipe, backbone: str, weights: str, classes: int) -> Network:
    from wsi_engine.model.networks.timm_based import create_backbone

    architecture, options, config = _look_up(backbone)
    known = {"architecture": architecture, "options": options, "mean": config["mean"], "std": config["std"]}
    kind, schema = network_kind(str(recipe.name))
    arguments: Any = schema.model_validate({**known, **recipe.arguments, "classes": classes})
    if weights == RANDOM:
        return cast(Network, kind(arguments))
    if weights != PRETRAINED:
        config = {**config, "state_dict": _read_weights(Path(weights).expanduser()), "custom_load": False}
    fault = f"{backbone}: its pretrained weights cannot be had"
    if weights != PRETRAINED:
        fault = f"{weights}: does not fit {backbone}"
    logging.getLogger("timm").setLevel(logging.ERROR)  # it warns of the classifier that we leave out
    try:
        first, second = (create_backbone(arguments, arguments.taps, copy.deepcopy(config)) for _ in range(2))
    except (OSError, RuntimeError, KeyError) as error:
        raise UsageError(f"{fault} ({explain(error)[:200]}). {_OTHER_WEIGHTS}") from error
    # timm passes over missing weights in silence. Those are the ones in which two copies differ.
    for (name, one), other in zip(first.named_parameters(), second.parameters(), strict=True):
        if not torch.equal(one, other):
            raise UsageError(f"{fault} (there is no {name}). {_OTHER_WEIGHTS}")
    network: Network = kind(arguments, first)
    torch.nn.init.zeros_(network.get_parameter("head.weight"))  # random answers would unsettle the pretrained layers
    return network


def _look_up(backbone: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """A name's architecture, the options that shape it, and where its weights are."""
    import timm

    source, name = timm.models.parse_model_name(backbone)
    if source == "hf-hub":
        try:
            config, architecture, options = timm.models.load_model_config_from_hf(name)
        except (OSError, KeyError, ValueError) as error:
            raise UsageError(
                f"{backbone}: cannot be had as a timm model ({explain(error)[:200]}). Check the name, the network "
                "and, for a gated model, HF_TOKEN; or name its architecture and give --weights a file."
            ) from error
        options.pop("num_classes", None)
        return architecture, options, config
    if source or not timm.is_model(name):
        raise UsageError(f"{backbone}: timm has no such architecture. `timm.list_models()` gives their names.")
    return name.partition(".")[0], {}, (timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()).to_dict()


def _read_weights(path: Path) -> dict[str, torch.Tensor]:
    from safetensors import SafetensorError
    from timm.models import load_state_dict

    try:
        return load_state_dict(str(path.resolve(strict=True)))
    except OSError as error:
        raise UsageError(
            f"{path}: {explain(error)}. Give --weights a file, a model, {PRETRAINED} or {RANDOM}."
        ) from error
    except (AttributeError, EOFError, RuntimeError, pickle.UnpicklingError, SafetensorError) as error:
        raise UsageError(f"{path}: holds no plain tensors. Save the state dict as .safetensors.") from error
