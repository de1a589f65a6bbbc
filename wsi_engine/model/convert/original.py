"""A model as its makers run it. What an import writes is checked against this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from PIL import Image

from wsi_engine.common.arrays import Pixels
from wsi_engine.model.convert.facts import SCALINGS, Facts, Scores, Triple


@dataclass(frozen=True)
class Preprocessing:
    """How a tile becomes a network's input. Sizes are width and height."""

    tile_px: tuple[int, int]
    input_px: tuple[int, int]
    mean: Triple
    std: Triple
    """Both on a scale of 0 to 1, in the network's order of channels."""
    bgr: bool

    @classmethod
    def of(cls, facts: Facts) -> "Preprocessing":
        mean, std = SCALINGS[facts.scaling] if facts.scaling else (facts.mean, facts.std)
        assert facts.tile and mean and std
        return cls(facts.tile, facts.resize or facts.tile, mean, std, facts.bgr)

    def apply(self, tile: Pixels) -> NDArray[np.float64]:
        """As torchvision's Resize, ToTensor and Normalize treat a Pillow image: (3, height, width)."""
        pixels = np.asarray(Image.fromarray(tile).resize(self.input_px, Image.Resampling.BILINEAR))
        scaled: NDArray[np.float64] = (pixels[..., :: -1 if self.bgr else 1] / 255 - self.mean) / self.std
        return scaled.transpose(2, 0, 1)


@dataclass(frozen=True)
class Original:
    name: str
    """What the check was against, in words."""
    score: Callable[[Pixels], NDArray[Any]]
    """The network's own output for one tile, as a batch of one."""
    graph: Callable[[], onnx.ModelProto]
    """The network alone, with one input and one output."""
    scores: Callable[[], Scores | None]
    """What its last layer gives; None where that does not tell."""
