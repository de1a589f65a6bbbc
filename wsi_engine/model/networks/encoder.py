"""A pretrained encoder of timm or transformers: one embedding a tile or, with a last layer, its classes."""

import warnings
from contextlib import nullcontext
from typing import Any, Literal, Self

import numpy as np
import timm
import torch
from PIL import Image
from pydantic import Field, JsonValue, model_validator
from timm.layers.mlp import SwiGLUPacked
from torch import Tensor, nn

from wsi_engine.common.records import Strict
from wsi_engine.errors import needs_extra
from wsi_engine.model.card import MAX_CLASSES
from wsi_engine.model.networks.base import Arguments, Network, Spread, Standardise
from wsi_engine.model.networks.timm_based import Options

_WITH_CLASS_TOKEN = ("vit", "deit", "dinov2", "dinov2_with_registers")
_MODEL_TYPES = (*_WITH_CLASS_TOKEN, "resnet", "convnext", "convnextv2")
"""Of transformers. Some of its other models fetch a backbone that their config names."""


class TimmBackbone(Strict):
    architecture: str = Field(pattern=r"^[a-z0-9_]+$")
    options: Options = Field(default_factory=dict)
    swiglu: bool = False
    """A packed SwiGLU layer in each block. timm takes it as Python classes, which no config can name."""


class EncoderArguments(Arguments):
    classes: int = Field(default=0, ge=0, le=MAX_CLASSES)
    timm: TimmBackbone | None = None
    transformers: dict[str, JsonValue] | None = None
    """Its config."""
    pooling: Literal["own", "class+mean"] = "own"
    mean: tuple[float, float, float]
    std: tuple[Spread, Spread, Spread]
    tile_px: int = Field(ge=16, le=4096)
    input_px: int = Field(ge=16, le=4096)
    """What a tile is resized to."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.timm is None) == (self.transformers is None):
            raise ValueError("give either timm or transformers")
        return self


class Encoder(Network):
    arguments: EncoderArguments
    resizing: Tensor

    def __init__(self, arguments: EncoderArguments, transformers_weights: dict[str, Tensor] | None = None) -> None:
        super().__init__()
        self.arguments = arguments
        self.standardise = Standardise(arguments.mean, arguments.std)
        self.register_buffer("resizing", _resizing(arguments), persistent=False)
        if arguments.timm:
            self.backbone = _timm_backbone(arguments.timm)
        else:
            self.backbone = _transformers_backbone(arguments.transformers or {}, transformers_weights)
        with torch.no_grad():
            self.features = self.eval().pool(torch.zeros(1, arguments.tile_px, arguments.tile_px, 3)).shape[1]
        self.train()
        self.dense = nn.BatchNorm1d(self.features, affine=False) if arguments.classes else nn.Identity()
        self.head = nn.Linear(self.features, arguments.classes) if arguments.classes else nn.Identity()

    def pool(self, tiles: Tensor) -> Tensor:
        """The pretrained network's embedding."""
        arguments, backbone = self.arguments, self.backbone
        pixels = self.standardise(tiles if arguments.input_px == arguments.tile_px else self._resized(tiles))
        tokens: Tensor
        if arguments.transformers:
            output = backbone(pixel_values=pixels)
            has_token = arguments.transformers["model_type"] in _WITH_CLASS_TOKEN
            tokens = output.last_hidden_state if has_token else output.pooler_output.flatten(1)
            first_patch = 1 + getattr(backbone.config, "num_register_tokens", 0)
        else:
            tokens = backbone(pixels) if arguments.pooling == "own" else backbone.forward_features(pixels)
            first_patch = getattr(backbone, "num_prefix_tokens", 0)
        if arguments.pooling == "class+mean":
            return torch.cat([tokens[:, 0].float(), tokens[:, first_patch:].float().mean(dim=1)], dim=1)
        if tokens.ndim > 2 and not (tokens.ndim == 3 and first_patch):
            raise ValueError("it gives neither one vector a tile nor a class token")
        embedding: Tensor = tokens if tokens.ndim == 2 else tokens[:, 0]
        return embedding.float()

    def _resized(self, tiles: Tensor) -> Tensor:
        """Across and then down, rounding each time, as Pillow does. Real networks notice a missing rounding."""
        device = tiles.device.type
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
            tiles = tiles.float().permute(0, 3, 2, 1)
            tiles = (self.resizing @ tiles + 0.5).floor().clamp(0, 255).transpose(2, 3)
            return (self.resizing @ tiles + 0.5).floor().clamp(0, 255).permute(0, 2, 3, 1)

    def embed(self, tiles: Tensor) -> Tensor:
        features: Tensor = self.dense(self.pool(tiles))
        return features

    def for_inference(self) -> Network:
        """For the export: TensorRT fails on the guard against NaN in the graph of the default attention."""
        if self.arguments.transformers:
            self.backbone.set_attn_implementation("eager")
        return self.eval()

    def forward(self, tiles: Tensor) -> Tensor:
        return super().forward(tiles) if self.arguments.classes else self.embed(tiles)


def transformers_config(stated: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A config object, and the keys that it was made from: only those that shape this kind of network.

    The keys that all configs share are left out, since some of them name code on the hub.
    """
    kind = stated.get("model_type")
    if kind not in _MODEL_TYPES:
        raise ValueError(f"its model_type is {kind}, not one of {', '.join(_MODEL_TYPES)}")
    with needs_extra("gpu", "An encoder of transformers"):
        import transformers
    own = transformers.AutoConfig.for_model(kind).to_dict().keys() - transformers.PretrainedConfig().to_dict().keys()
    kept = {key: value for key, value in stated.items() if key in own and not key.startswith(("_", "out_", "stage_"))}
    return transformers.AutoConfig.for_model(kind, **kept), kept | {"model_type": kind}


def _transformers_backbone(stated: dict[str, Any], weights: dict[str, Tensor] | None) -> Any:
    config, _ = transformers_config(stated)
    import transformers

    kind: Any = transformers.MODEL_MAPPING[type(config)]
    extras = {"add_pooling_layer": False} if config.model_type in ("vit", "deit") else {}
    if weights is None:
        return kind(config, **extras)
    transformers.logging.set_verbosity_error()  # it warns of the classifier that we leave out
    transformers.logging.disable_progress_bar()
    with warnings.catch_warnings(action="ignore"):
        model, report = kind.from_pretrained(
            None, config=config, state_dict=weights, output_loading_info=True, **extras
        )
    if missing := sorted(report["missing_keys"]):  # transformers gives those random values
        raise ValueError(f"there is no {missing[0]}")
    return model.float()


def _timm_backbone(spec: TimmBackbone) -> Any:
    options: dict[Any, Any] = dict(spec.options)
    if spec.swiglu:
        options |= {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
    return timm.create_model(spec.architecture, num_classes=0, **options)


def _resizing(arguments: EncoderArguments) -> Tensor:
    """Pillow's antialiased filter as a matrix, which every backend can apply: its effect on an identity matrix."""
    identity = Image.fromarray(np.eye(arguments.tile_px, dtype=np.float32))
    method = Image.Resampling[arguments.interpolation.upper()]
    weights = np.asarray(identity.resize((arguments.tile_px, arguments.input_px), method))
    # With 15 bits every sum is exact in FP32, so that all backends round each pixel the same way.
    weights = np.round(weights * 2**15) / 2**15
    weights[np.arange(len(weights)), weights.argmax(axis=1)] += 1 - weights.sum(axis=1)
    return torch.tensor(weights)
