"""Fitting a slide's stain to a model's targets, and measuring those targets."""

import numpy as np

from wsi_engine.common.arrays import Pixels, Rgb
from wsi_engine.errors import UsageError
from wsi_engine.stain.check import LEAST_PINK_SHARE, pink_share
from wsi_engine.stain.dyes import distinctness, measure_stains, plausibility, restaining
from wsi_engine.stain.reinhard import colour_transfer, measure_lab
from wsi_engine.stain.sample import Doubles, density, ramp, stained_pixels
from wsi_engine.stain.spec import StainSpec, StainTargets
from wsi_engine.stain.transform import StainFit

_FEWEST_PIXELS = 50
_ENOUGH_PIXELS = 500
_MAX_STRETCH = 1.5


def fit_stain(pixels: Pixels, spec: StainSpec, glass_rgb: Rgb) -> StainFit:
    """Fit the spec's method to N x 3 pixels of tissue, among which there may be glass.

    The less that the sample shows of both dyes, the closer the fit stays to correcting only the shade of the glass.
    """
    if spec.method == "none":
        return StainFit()
    fit = StainFit(method=spec.method, glass_rgb=glass_rgb, white=spec.glass_level, confidence=0)
    stained = stained_pixels(pixels, glass_rgb, spec.min_density)
    if len(stained) <= _FEWEST_PIXELS:
        return fit
    densities = density(stained, glass_rgb)
    # Macenko's hues judge the sample for every method, since Reinhard and Ruifrok have no way to notice a missing dye.
    seen = measure_stains(densities, spec.using("macenko"))
    confidence = ramp(len(stained), _FEWEST_PIXELS, _ENOUGH_PIXELS) * plausibility(seen)
    confidence *= ramp(pink_share(densities), LEAST_PINK_SHARE / 3, LEAST_PINK_SHARE)
    if spec.method == "reinhard":
        matrix, offset = _fit_reinhard(_balanced(stained, glass_rgb, spec), spec)
    else:
        source = seen if spec.method == "macenko" else measure_stains(densities, spec)
        confidence = min(confidence, distinctness(source))
        matrix, offset = restaining(source, getattr(spec.targets, spec.method), spec.max_gain), np.zeros(3)
    fit = StainFit(
        method=spec.method,
        glass_rgb=glass_rgb,
        white=spec.glass_level,
        matrix=(confidence * matrix + (1 - confidence) * np.eye(3)).tolist(),
        offset=(confidence * offset).tolist(),
        confidence=confidence,
    )
    return fit if spec.stretch_percentile is None else _stretched(fit, pixels, spec.stretch_percentile)


def make_targets(pixels: Pixels, glass_rgb: Rgb, spec: StainSpec | None = None) -> StainTargets:
    """Measure reference tissue, N x 3 pixels, by all four methods under the spec's parameters."""
    spec = spec or StainSpec()
    stained = stained_pixels(pixels, glass_rgb, spec.min_density)
    if len(stained) < _ENOUGH_PIXELS:
        raise UsageError(
            f"The stain reference holds {len(stained)} stained pixels, and {_ENOUGH_PIXELS} are needed. "
            "Give an image of H&E tissue."
        )
    densities = density(stained, glass_rgb)
    return StainTargets(
        reinhard=measure_lab(_balanced(stained, glass_rgb, spec)),
        ruifrok=measure_stains(densities, spec.using("ruifrok")),
        macenko=measure_stains(densities, spec.using("macenko")),
        vahadane=measure_stains(densities, spec.using("vahadane")),
    )


def _balanced(pixels: Pixels, glass_rgb: Rgb, spec: StainSpec) -> Doubles:
    """The pixels as they would be on the target's glass."""
    return np.asarray(np.minimum(pixels * (spec.glass_level / np.maximum(glass_rgb, 1)), 255))


def _fit_reinhard(rgb: Doubles, spec: StainSpec) -> tuple[Doubles, Doubles]:
    """The transfer as a matrix and an offset on the shares of light absorbed."""
    affine = colour_transfer(rgb, measure_lab(rgb), spec.targets.reinhard, spec.max_gain)
    matrix = affine[:, :3]
    return matrix, 1 - matrix.sum(axis=1) - affine[:, 3] / spec.glass_level


def _stretched(fit: StainFit, pixels: Pixels, percentile: float) -> StainFit:
    level = float(np.percentile(fit.apply(pixels.reshape(1, -1, 3)), percentile))
    gain = min(255 / max(level, 1), _MAX_STRETCH)
    return fit.model_copy(update={"white": fit.white * gain})
