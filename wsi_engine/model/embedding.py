"""What a set of features was made with, as far as is known. Features can be mixed only where this agrees."""

import math
from collections.abc import Iterator
from typing import Self

from pydantic import PositiveFloat, PositiveInt

from wsi_engine.common.records import Strict
from wsi_engine.model.known_encoders import same_encoder

_SCALE_TOLERANCE = 0.02


class Embedding(Strict):
    """None stands for not stated."""

    features: PositiveInt
    encoder: str | None = None
    encoder_sha256: str | None = None
    """Of its graph, where wsi-engine made them."""
    tile_px: PositiveInt | None = None
    mpp: PositiveFloat | None = None
    stain: str | None = None

    def differences(self, other: "Embedding") -> Iterator[str]:
        """In words, as "this, not the other's"."""
        is_same_graph = self.encoder_sha256 and self.encoder_sha256 == other.encoder_sha256
        if self.encoder and other.encoder and not (is_same_graph or same_encoder(self.encoder, other.encoder)):
            yield f"the encoder {self.encoder}, not {other.encoder}"
        elif self.encoder_sha256 and other.encoder_sha256 and not is_same_graph:
            yield f"another version or conversion of the encoder {self.encoder}"
        if self.features != other.features:
            yield f"{self.features} features a tile, not {other.features}"
        if self.tile_px and other.tile_px and self.tile_px != other.tile_px:
            yield f"tiles of {self.tile_px} px, not {other.tile_px}"
        if self.mpp and other.mpp and not math.isclose(self.mpp, other.mpp, rel_tol=_SCALE_TOLERANCE):
            yield f"a scale of {self.mpp:.3g} um/px, not {other.mpp:.3g}"
        if self.stain and other.stain and self.stain != other.stain:
            yield f"the stain normalisation {self.stain}, not {other.stain}"

    def completed(self, other: "Embedding") -> Self:
        """With the other's facts where it has none."""
        return self.model_copy(update={name: value for name, value in other if getattr(self, name) is None})
