"""What a model's card says about stain: the method, its parameters and the look that it aims for."""

import math
from typing import Annotated, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat

from wsi_engine.common.records import Strict
from wsi_engine.options import StainMethod


def _has_length(vector: tuple[float, float, float]) -> tuple[float, float, float]:
    if not math.hypot(*vector):
        raise ValueError("a stain must absorb some light")
    return vector


Triple = tuple[float, float, float]
Absorbance = Annotated[tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat], AfterValidator(_has_length)]
"""A stain's direction in the optical densities of red, green and blue."""

HAEMATOXYLIN: Triple = (0.65, 0.70, 0.29)
EOSIN: Triple = (0.07, 0.99, 0.11)
"""Ruifrok and Johnston's measurements of the pure dyes."""


class Stains(Strict):
    """The two dyes' colours, and how much of each the most stained pixels hold."""

    haematoxylin: Absorbance
    eosin: Absorbance
    strengths: tuple[PositiveFloat, PositiveFloat]


class LabStatistics(Strict):
    """Mean and standard deviation of tissue in CIELAB."""

    mean: Triple
    deviation: tuple[PositiveFloat, PositiveFloat, PositiveFloat]


class StainTargets(Strict):
    """The same reference tissue as each method measures it. The defaults are medians over BACH's breast images."""

    reinhard: LabStatistics = LabStatistics(mean=(63.7, 23.0, -26.0), deviation=(11.9, 7.9, 9.4))
    ruifrok: Stains = Stains(haematoxylin=HAEMATOXYLIN, eosin=EOSIN, strengths=(1.60, 0.56))
    macenko: Stains = Stains(haematoxylin=(0.66, 0.69, 0.27), eosin=(0.29, 0.92, 0.24), strengths=(1.49, 0.85))
    vahadane: Stains = Stains(haematoxylin=(0.58, 0.76, 0.28), eosin=(0.41, 0.87, 0.29), strengths=(1.90, 1.05))


class StainSpec(Strict):
    """How a model's tiles are normalised."""

    method: StainMethod = "none"
    glass_level: int = Field(default=245, ge=128, le=255)
    """The grey that glass of any shade becomes."""
    min_density: float = Field(default=0.25, gt=0, le=2)
    """Pixels whose optical density (natural logarithm, length over RGB) is less are too pale to show a dye's colour."""
    angle_percentile: float = Field(default=1, ge=0, lt=50)
    """Macenko: the dyes lie at this percentile of hue, from either end."""
    sparsity: float = Field(default=0.1, ge=0, le=1)
    """Vahadane: the weight of the L1 penalty on concentrations."""
    strength_percentile: float = Field(default=99, ge=50, le=100)
    """The percentile of each dye's concentration that is matched to the target's."""
    max_gain: float = Field(default=2, ge=1, le=100)
    """No dye or CIELAB axis is scaled up or down by more, so that what is absent stays absent."""
    stretch_percentile: float | None = Field(default=None, ge=50, le=100)
    """Brighten the result until this percentile of its values is white. Araújo et al. use 90."""
    targets: StainTargets = StainTargets()

    def using(self, method: StainMethod | None) -> Self:
        """The same parameters and targets under another method. None keeps the method."""
        return self.model_validate({**dict(self), "method": method or self.method})
