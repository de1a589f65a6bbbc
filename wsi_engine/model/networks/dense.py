"""A fully convolutional network on a timm backbone, which gives probabilities for every cell of a window."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from wsi_engine.model.networks.base import Network, Standardise
from wsi_engine.model.networks.timm_based import TimmArguments, create_backbone


class DenseArguments(TimmArguments):
    taps: Annotated[tuple[int, ...], Field(min_length=1)] = (-2, -1)
    """Indices of timm's feature levels, finest first. The stride of the first is the side of a cell."""
    width: int = Field(default=128, ge=1, le=4096)
    dropout: float = Field(default=0.1, ge=0, lt=1)
    smooth: bool = True
    """Average each cell with its eight neighbours, which removes lone false cells."""
    context_cells: int = Field(default=0, ge=0, le=32)
    """A cell's share of lesion is its own, but which lesion it is gets averaged over this many cells on each side."""


class Dense(Network):
    """Several levels of a backbone, brought to one width and added. The first class is the one without a lesion."""

    arguments: DenseArguments
    head: nn.Linear

    def __init__(self, arguments: DenseArguments, backbone: nn.Module | None = None) -> None:
        """`backbone` is the result of `create_backbone`, where that was given pretrained weights."""
        super().__init__()
        self.arguments = arguments
        self.standardise = Standardise(arguments.mean, arguments.std)
        self.backbone = create_backbone(arguments, arguments.taps) if backbone is None else backbone
        self.necks = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm2d(channels), nn.Dropout(arguments.dropout), nn.Conv2d(channels, arguments.width, 1)
            )
            for channels in self.backbone.feature_info.channels()  # type: ignore[operator,union-attr]
        )
        self.head = nn.Linear(arguments.width, arguments.classes)

    def embed(self, tiles: Tensor) -> Tensor:
        """One feature vector a cell, as (batch, rows, columns, width)."""
        levels = self.backbone(self.standardise(tiles))
        total, *coarser = (neck(level) for neck, level in zip(self.necks, levels, strict=True))
        for level in coarser:
            total = total + functional.interpolate(level, size=total.shape[2:], mode="bilinear")
        features: Tensor = total.relu().permute(0, 2, 3, 1)
        return features

    def forward(self, tiles: Tensor) -> Tensor:
        probabilities = super().forward(tiles).permute(0, 3, 1, 2)
        if self.arguments.smooth:
            probabilities = functional.avg_pool2d(probabilities, 3, 1, 1, count_include_pad=False)
        if reach := self.arguments.context_cells:
            normal, lesions = probabilities[:, :1], probabilities[:, 1:]
            # The floor keeps the shares defined where no cell nearby has any lesion.
            nearby = functional.avg_pool2d(lesions, 2 * reach + 1, 1, reach) + 1e-6
            shares = nearby / nearby.sum(dim=1, keepdim=True)
            probabilities = torch.cat([normal, lesions.sum(dim=1, keepdim=True) * shares], dim=1)
        return probabilities.permute(0, 2, 3, 1)
