"""What every network has in common: uint8 tiles in, probabilities out."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from wsi_engine.common.records import Strict
from wsi_engine.model.card import MAX_CLASSES

Spread = Annotated[float, Field(gt=0)]


class Arguments(Strict):
    """All that is needed to build a network again, but for its weights. A card holds them."""

    classes: int = Field(ge=2, le=MAX_CLASSES)


class Network(nn.Module):
    """A classifier of tiles, or of their cells. Tiles are uint8 RGB of shape (batch, height, width, 3)."""

    arguments: Arguments
    head: nn.Module

    def embed(self, tiles: Tensor) -> Tensor:
        """One feature vector a tile: what the last layer sees."""
        raise NotImplementedError

    def classify(self, features: Tensor) -> Tensor:
        """Logits from the result of `embed`."""
        logits: Tensor = self.head(features)
        return logits

    def first_maps(self, tiles: Tensor) -> Tensor:
        """The response of the first convolution, for people to look at."""
        maps: list[Tensor] = []
        first = next(module for module in self.modules() if isinstance(module, nn.Conv2d))
        with first.register_forward_hook(lambda _module, _input, output: maps.append(output.clone())):
            self.embed(tiles)
        return maps[0]

    def for_inference(self) -> "Network":
        """A network with the same results that is as cheap as can be to serve, and need not be trainable."""
        return self.eval()

    def forward(self, tiles: Tensor) -> Tensor:
        return self.classify(self.embed(tiles)).float().softmax(dim=-1)


def channels_first(tiles: Tensor) -> Tensor:
    """The cast comes first, since TensorRT takes uint8 only as the input of a cast."""
    return tiles.float().permute(0, 3, 1, 2)


class Standardise(nn.Module):
    """Tiles as timm's networks take them. `mean` and `std` are by channel, on a scale of 0 to 1."""

    scale: Tensor
    shift: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        centre, spread = (torch.tensor(values, dtype=torch.float32).view(1, 3, 1, 1) for values in (mean, std))
        self.register_buffer("scale", 1 / (255 * spread))
        self.register_buffer("shift", -centre / spread)

    def forward(self, tiles: Tensor) -> Tensor:
        return channels_first(tiles) * self.scale + self.shift
