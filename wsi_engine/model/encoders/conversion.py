"""From a timm or transformers repository to our `encoder` network, and on to a model folder. Only data is read."""

import json
from pathlib import Path
from typing import Any

import timm

from wsi_engine.errors import ModelError
from wsi_engine.model.card import Card
from wsi_engine.model.convert.configs import NO_OPTION
from wsi_engine.model.convert.export import export_model
from wsi_engine.model.convert.from_torch import read_weights
from wsi_engine.model.encoders.origin import Origin
from wsi_engine.model.folder import Model
from wsi_engine.model.known_encoders import INPUT_PX
from wsi_engine.model.networks.encoder import Encoder, EncoderArguments, transformers_config
from wsi_engine.model.session import foreign_errors

_PROCESSOR_FILE = "preprocessor_config.json"
_PILLOW_BICUBIC = 3
_OTHER_WAY = "Check that it is an image model of timm or transformers, or export it to ONNX and give that file."


def convert_encoder(origin: Origin, tile_px: int | None, mpp: float, folder: Path) -> Model:
    network, known = pretrained_encoder(origin, tile_px), origin.known
    if known and network.features != known.features:
        raise ModelError(
            f"{origin.config.parent}: gives {network.features} features, but {known.name} gives {known.features}. "
            "If it is another encoder, give its folder another name."
        )
    card = Card(
        name=origin.name,
        description=f"Converted from {origin.pinned_name or 'a folder'}.",
        output="features",
        features=network.features,
        tile_width_px=network.arguments.tile_px,
        tile_height_px=network.arguments.tile_px,
        mpp=mpp,
        licence=known.licence if known else "not stated",
    )
    return export_model(network, card, folder)


def pretrained_encoder(origin: Origin, tile_px: int | None, classes: int = 0) -> Encoder:
    """With every weight of its backbone from the origin, and with a new last layer if there are `classes`."""
    with foreign_errors(f"{origin.config}: describes no encoder that can be built", _OTHER_WAY):
        arguments = encoder_arguments(origin, tile_px, classes)
    path = origin.weights()
    weights = dict(read_weights(path))
    with foreign_errors(f"{path}: does not fit its config", _OTHER_WAY):
        if arguments.timm:
            network = Encoder(arguments)
            layers = timm.get_pretrained_cfg_value(arguments.timm.architecture, "classifier") or "head"
            classifier = tuple(f"{layer}." for layer in ([layers] if isinstance(layers, str) else layers))
            own = network.backbone.state_dict()
            kept = {name: value for name, value in weights.items() if name in own or not name.startswith(classifier)}
            network.backbone.load_state_dict(kept)
            return network
        return Encoder(arguments, weights)


def encoder_arguments(origin: Origin, tile_px: int | None, classes: int = 0) -> EncoderArguments:
    config, known = json.loads(origin.config.read_bytes()), origin.known
    found = _of_transformers(origin, config) if "architecture" not in config else _of_timm(origin, config)
    if known:
        found |= {"mean": known.scaling[0], "std": known.scaling[1]}
        found |= {"pooling": known.pooling, "interpolation": known.interpolation}
    own_px, is_fixed = found.pop("size")
    tile_px = tile_px or own_px
    sizes = {"tile_px": tile_px, "input_px": own_px if is_fixed else tile_px}
    return EncoderArguments.model_validate(found | sizes | {"classes": classes})


def _of_timm(origin: Origin, config: dict[str, Any]) -> dict[str, Any]:
    known, pretraining = origin.known, config.get("pretrained_cfg", config)
    options = {name: value for name, value in config.get("model_args", {}).items() if not NO_OPTION.search(name)}
    if known:
        options |= known.options | {"img_size": INPUT_PX}
    elif pretraining.get("fixed_input_size"):
        options.setdefault("img_size", pretraining["input_size"][-1])
    size = options.get("img_size") or pretraining["input_size"]
    architecture = config["architecture"].partition(".")[0]
    return {
        "timm": {"architecture": architecture, "options": options, "swiglu": bool(known and known.swiglu)},
        "size": (size if isinstance(size, int) else size[-1], "img_size" in options),
        "mean": pretraining.get("mean"),
        "std": pretraining.get("std"),
        "interpolation": "bicubic" if pretraining.get("interpolation") == "bicubic" else "bilinear",
    }


def _of_transformers(origin: Origin, config: dict[str, Any]) -> dict[str, Any]:
    if "auto_map" in config:
        raise ValueError("it needs its makers' own code, which is never run")
    found = {"transformers": transformers_config(config)[1], "size": (INPUT_PX, True)}
    if origin.known:
        return found
    if not (path := origin.find(_PROCESSOR_FILE)):
        raise ValueError(f"there is no {_PROCESSOR_FILE}, which says how its pixels are scaled")
    steps = json.loads(path.read_bytes())
    if not steps.get("do_rescale", True) or abs(255 * steps.get("rescale_factor", 1 / 255) - 1) > 1e-4:
        raise ValueError(f"its {_PROCESSOR_FILE} does not scale pixels to 0..1")
    size = steps["crop_size"] if steps.get("do_center_crop") and "crop_size" in steps else steps["size"]
    side_px = size if isinstance(size, int) else size.get("height") or size["shortest_edge"]
    normalises = steps.get("do_normalize", True)
    return found | {
        "size": (side_px, "hidden_sizes" not in config),  # only convolutional networks have several
        "mean": steps["image_mean"] if normalises else (0, 0, 0),
        "std": steps["image_std"] if normalises else (1, 1, 1),
        "interpolation": "bicubic" if steps.get("resample") == _PILLOW_BICUBIC else "bilinear",
    }
