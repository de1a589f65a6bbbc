"""The result of a fit: a map from each colour of a slide to the colour that the model expects."""

from typing import Self, cast

import cv2
import numpy as np

from wsi_engine.common.arrays import Pixels, Rgb
from wsi_engine.common.records import Strict
from wsi_engine.options import StainMethod
from wsi_engine.stain.sample import Doubles, density, unit
from wsi_engine.stain.spec import EOSIN, HAEMATOXYLIN, Triple

_STRIP_PIXELS = 16_384
"""Two strips of floats stay in a core's own cache. Whole tiles of them cost more in page faults than in arithmetic."""
_MAX_DARKENING = 3
"""Under Reinhard no pixel ends more than this many times as far below glass as it began."""


class StainFit(Strict):
    """One slide's normalisation. The default changes nothing."""

    method: StainMethod = "none"
    glass_rgb: Rgb = (255, 255, 255)
    white: float = 255
    """The level that `glass_rgb` becomes. Above 255 after a histogram stretch."""
    matrix: tuple[Triple, Triple, Triple] = ((1, 0, 0), (0, 1, 0), (0, 0, 1))
    """Maps a pixel's optical densities; under Reinhard, the shares of light that it absorbs."""
    offset: Triple = (0, 0, 0)
    """Reinhard only: added to those shares."""
    confidence: float = 1
    """Below 1 where the sample showed too little of the dyes: the map then went only that far from doing nothing."""

    def apply(self, rgb: Pixels) -> Pixels:
        """Normalise an image of height x width x 3, which is not changed. Each pixel is mapped by its colour alone."""
        if self.method == "none" or not rgb.size:
            return rgb
        return self._transfer(rgb) if self.method == "reinhard" else self._restain(rgb)

    def jitter(self, rng: np.random.Generator, amount: float = 0.2) -> Self:
        """The fit as another sample of the slide might have given it, for training. "none" stays as it is.

        `amount` is the deviation of the logarithm of each dye's gain; hues move by a quarter of it, in radians.
        """
        dyes = unit(np.array([HAEMATOXYLIN, EOSIN]))
        moved = unit(dyes + rng.normal(0, amount / 4, (2, 3))) * np.exp(rng.normal(0, amount, (2, 1)))
        change = np.eye(3) + (np.linalg.pinv(dyes) @ (moved - dyes)).T
        moved_fields = {"matrix": (change @ self.matrix).tolist(), "offset": (change @ self.offset).tolist()}
        return self.model_validate({**dict(self), **moved_fields})

    def _restain(self, rgb: Pixels) -> Pixels:
        levels = np.arange(256, dtype=np.uint8).reshape(1, 256, 1)
        table = density(levels, self.glass_rgb).astype(np.float32)
        to_logarithm = np.column_stack([np.negative(self.matrix), np.full(3, np.log(self.white))])
        height, width = rgb.shape[:2]
        rows = min(max(_STRIP_PIXELS // width, 1), height)
        result = np.empty((height, width, 3), np.uint8)
        buffers = np.empty((2, rows, width, 3), np.float32)
        for top in range(0, height, rows):
            first, second = buffers[:, : min(rows, height - top)]
            cv2.LUT(rgb[top : top + rows], table, first)
            cv2.transform(first, to_logarithm, second)
            cv2.exp(second, first)
            cv2.convertScaleAbs(first, result[top : top + rows])
        return result

    def _transfer(self, rgb: Pixels) -> Pixels:
        result = cv2.transform(rgb, self._on_levels(np.array(self.matrix), np.array(self.offset)))
        # An offset would tint glass, so pale pixels are held between white and a grey that falls steeply from it.
        floor = cv2.transform(rgb, self._on_levels(np.full((3, 3), _MAX_DARKENING / 3), np.zeros(3)))
        cv2.max(result, floor, result)
        return cast(Pixels, cv2.threshold(result, round(self.white), 0, cv2.THRESH_TRUNC, result)[1])

    def _on_levels(self, matrix: Doubles, offset: Doubles) -> Doubles:
        """Restate an affine map of absorbed shares, 1 - level / glass, as one of levels."""
        return self.white * np.column_stack([matrix / np.maximum(self.glass_rgb, 1), 1 - matrix.sum(axis=1) - offset])
