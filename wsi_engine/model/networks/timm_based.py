"""Networks on a timm architecture: the multilevel head of Hameed et al. (2022), and a plain classifier."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Literal, Self

import timm
import torch
from pydantic import Field, field_validator, model_validator
from torch import Tensor, nn

from wsi_engine.model.networks.base import Arguments, Network, Spread, Standardise

Option = Literal[
    "class_token",
    "depth",
    "drop_path_rate",
    "dynamic_img_size",
    "embed_dim",
    "global_pool",
    "img_size",
    "init_values",
    "mlp_ratio",
    "no_embed_class",
    "num_heads",
    "patch_size",
    "reg_tokens",
]
"""The options of `timm.create_model` that a card may set. They shape a network; none names a file or an address."""
Options = dict[Option, bool | int | float | tuple[int, int] | Literal["", "avg", "token"] | None]


class TimmArguments(Arguments):
    architecture: str = Field(pattern=r"^[a-z0-9_]+$")
    """A name in timm's own list. Names on a hub are refused: building from a card fetches nothing."""
    options: Options = Field(default_factory=dict)
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[Spread, Spread, Spread] = (0.229, 0.224, 0.225)

    @field_validator("architecture")
    @classmethod
    def _known(cls, name: str) -> str:
        if not timm.is_model(name):
            raise ValueError(f"timm {timm.__version__} has no architecture named {name}")
        return name


class ClassifierArguments(TimmArguments):
    order: tuple[int, ...] | None = None
    """For each class of the card, which of the architecture's outputs it is."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.order is not None and sorted(self.order) != list(range(self.classes)):
            raise ValueError("order must name each output once")
        return self


class TimmClassifier(Network):
    """A timm model as it is, for weights trained elsewhere. They go into `backbone`."""

    arguments: ClassifierArguments

    def __init__(self, arguments: ClassifierArguments) -> None:
        super().__init__()
        self.arguments = arguments
        self.standardise = Standardise(arguments.mean, arguments.std)
        self.backbone = _create(arguments, {"num_classes": arguments.classes})

    def embed(self, tiles: Tensor) -> Tensor:
        logits: Tensor = self.backbone(self.standardise(tiles))
        return logits

    def classify(self, features: Tensor) -> Tensor:
        order = self.arguments.order
        return features if order is None else features.index_select(1, torch.tensor(order, device=features.device))


class MultilevelArguments(TimmArguments):
    taps: Annotated[tuple[int, ...] | tuple[str, ...], Field(min_length=1)] = (-3, -2, -1)
    """Indices of timm's feature levels; or names of top-level modules, in an architecture that runs them in order.
    Whatever follows the last tap is left out."""
    hidden: Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(max_length=8)] = (512, 512)
    dropout: float = Field(default=0.1, ge=0, lt=1)
    standardise_features: bool = False
    """Bring the pooled features to one scale. Backbones with layer norm (ConvNeXt, transformers) need it."""


class Multilevel(Network):
    """Global averages of several levels of a backbone, joined and fed to dense layers."""

    arguments: MultilevelArguments
    head: nn.Linear

    def __init__(self, arguments: MultilevelArguments, backbone: nn.Module | None = None) -> None:
        """`backbone` is the result of `create_backbone`, where that was given pretrained weights."""
        super().__init__()
        self.arguments = arguments
        self.standardise = Standardise(arguments.mean, arguments.std)
        self.backbone = create_backbone(arguments, arguments.taps) if backbone is None else backbone
        self.features = sum(_channels(self.backbone))
        widths = (self.features, *arguments.hidden)
        self.dense = nn.Sequential()
        if arguments.standardise_features:
            self.dense.append(nn.BatchNorm1d(self.features, affine=False))
        self.dense.append(nn.Dropout(arguments.dropout))
        for before, after in pairwise(widths):
            self.dense.extend([nn.Linear(before, after), nn.ReLU(), nn.Dropout(arguments.dropout)])
        self.head = nn.Linear(widths[-1], arguments.classes)

    def embed(self, tiles: Tensor) -> Tensor:
        axes = (1, 2) if getattr(self.backbone, "output_fmt", "NCHW") == "NHWC" else (2, 3)
        pooled = [level.float().mean(dim=axes) for level in self.backbone(self.standardise(tiles))]
        features: Tensor = self.dense(torch.cat(pooled, dim=1))
        return features


class _NamedTaps(nn.ModuleDict):
    def __init__(self, model: nn.Module, taps: list[str]) -> None:
        children = list(model.named_children())
        names = [name for name, _ in children]
        if unknown := set(taps) - set(names):
            raise ValueError(f"no module named {', '.join(sorted(unknown))}; there are: {', '.join(names)}")
        super().__init__(OrderedDict(children[: max(map(names.index, taps)) + 1]))
        self.taps = taps

    def forward(self, maps: Tensor) -> list[Tensor]:
        levels = []
        for name, module in self.items():
            maps = module(maps)
            if name in self.taps:
                levels.append(maps)
        return levels


def create_backbone(
    arguments: TimmArguments, taps: Sequence[int | str], weights: dict[str, object] | None = None
) -> nn.Module:
    """The part of an architecture up to its last tap. `weights` is timm's `pretrained_cfg`; only training gives it."""
    loading = {} if weights is None else {"pretrained": True, "pretrained_cfg": weights}
    if names := [tap for tap in taps if isinstance(tap, str)]:
        return _NamedTaps(_create(arguments, {**loading, "num_classes": 0}), names)
    return _create(arguments, {**loading, "features_only": True, "out_indices": taps})


def _create(arguments: TimmArguments, settings: dict[str, object]) -> nn.Module:
    model: nn.Module = timm.create_model(arguments.architecture, **arguments.options, **settings)  # type: ignore[arg-type]
    return model


def _channels(backbone: nn.Module) -> list[int]:
    if isinstance(backbone, _NamedTaps):
        with torch.no_grad():
            channels = [level.shape[1] for level in backbone.eval()(torch.zeros(1, 3, 96, 96))]
        backbone.train()
        return channels
    return list(backbone.feature_info.channels())  # type: ignore[operator,union-attr]
