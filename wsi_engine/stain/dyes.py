"""The three methods that separate haematoxylin from eosin. They differ only in how they find the dyes' colours.

Colours are a 2 x 3 matrix of unit rows, haematoxylin first; densities and concentrations have one row a pixel.
"""

import numpy as np

from wsi_engine.stain.sample import Doubles, degrees_between, ramp, unit
from wsi_engine.stain.spec import EOSIN, HAEMATOXYLIN, Stains, StainSpec

_VAHADANE_PIXELS = 8_000
_VAHADANE_ROUNDS = 200
_LEAST_STRENGTH = 0.01


def _macenko(densities: Doubles, spec: StainSpec) -> Doubles:
    """The extreme hues within the plane in which the densities vary most."""
    plane = np.linalg.eigh(np.cov(densities.T))[1][:, 1:].T
    # Hues count from the mean colour, so that they never wrap around.
    x, y = plane @ densities.mean(axis=0)
    along, across = unit(np.array([[x, y], [-y, x]]) @ plane)
    hues = np.arctan2(densities @ across, densities @ along)
    ends = np.percentile(hues, [spec.angle_percentile, 100 - spec.angle_percentile])
    return _in_order(np.outer(np.cos(ends), along) + np.outer(np.sin(ends), across))


def _vahadane(densities: Doubles, spec: StainSpec) -> Doubles:
    """Sparse non-negative factorisation, by exact alternating steps from Macenko's answer."""
    colours = _macenko(densities, spec)
    densities = densities[:: len(densities) // _VAHADANE_PIXELS + 1]
    for _ in range(_VAHADANE_ROUNDS):
        amounts = _lasso(densities, colours, spec.sparsity)
        products, weighted = amounts.T @ amounts, amounts.T @ densities
        before = colours.copy()
        for dye, other in ((0, 1), (1, 0)):
            best = np.maximum(weighted[dye] - products[dye, other] * colours[other], 0)
            if best.any():
                colours[dye] = unit(best)
        if np.abs(colours - before).max() < 1e-5:
            break
    return _in_order(colours)


def _lasso(densities: Doubles, colours: Doubles, sparsity: float) -> Doubles:
    """Non-negative, L1-penalised concentrations. For two dyes a pixel holds both or just the nearer one."""
    alone = np.maximum(colours @ densities.T - sparsity, 0)
    overlap = colours[0] @ colours[1]
    both = (alone - overlap * alone[::-1]) / max(1 - overlap**2, 1e-9)
    return np.asarray(np.clip(both, 0, alone).T)


def _in_order(colours: Doubles) -> Doubles:
    """No dye gives off light, and haematoxylin is the one that absorbs more red."""
    colours = unit(np.maximum(colours, 1e-6))
    return colours[np.argsort(-colours[:, 0])]


def measure_stains(densities: Doubles, spec: StainSpec) -> Stains:
    """The dyes of a sample, by the spec's method."""
    if spec.method == "ruifrok":  # the colours of the pure dyes, whatever the slide
        colours = unit(np.array([HAEMATOXYLIN, EOSIN]))
    else:
        colours = _macenko(densities, spec) if spec.method == "macenko" else _vahadane(densities, spec)
    amounts = np.linalg.pinv(colours).T @ densities.T
    strengths = np.maximum(np.percentile(amounts, spec.strength_percentile, axis=1), _LEAST_STRENGTH)
    return Stains(haematoxylin=colours[0].tolist(), eosin=colours[1].tolist(), strengths=strengths.tolist())


def colours_of(stains: Stains) -> Doubles:
    return unit(np.array([stains.haematoxylin, stains.eosin]))


def restaining(source: Stains, target: Stains, max_gain: float) -> Doubles:
    """The matrix that takes a column of densities apart into the source's dyes and remakes it of the target's."""
    gains = np.clip(np.divide(target.strengths, source.strengths), 1 / max_gain, max_gain)
    return np.asarray((np.linalg.pinv(colours_of(source)) * gains @ colours_of(target)).T)


def distinctness(stains: Stains) -> float:
    """How surely, from 0 to 1, these are two dyes. Taking one colour apart into two would only amplify noise."""
    return ramp(degrees_between(*colours_of(stains)), 3, 8)


def plausibility(stains: Stains) -> float:
    """How surely, from 0 to 1, these are two dyes and one of them is haematoxylin.

    In bare stroma or fat the bluest pixels are still pink. Taken for haematoxylin, they would be drawn as nuclei.
    """
    return distinctness(stains) * ramp(degrees_between(colours_of(stains)[0], np.array(HAEMATOXYLIN)), 27, 20)
