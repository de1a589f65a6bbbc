"""Whether tissue looks like H&E, the only stain that the methods and the bundled models know."""

import numpy as np

from wsi_engine.common.arrays import Pixels, Rgb
from wsi_engine.stain.sample import MAX_SAMPLE, Doubles, density, stained_pixels

LEAST_PINK_SHARE = 0.12
"""Even a field packed with nuclei has more eosin-tinted pixels than this; a haematoxylin counterstain has fewer."""
_MOST_FOREIGN_SHARE = 0.5
_MIN_DENSITY = 0.15


def looks_like_he(pixels: Pixels, glass_rgb: Rgb) -> bool:
    """Judge N x 3 pixels of tissue by hue: enough pink or purple, and not much brown, yellow, green or cyan."""
    densities = density(stained_pixels(pixels, glass_rgb, _MIN_DENSITY), glass_rgb)
    if not len(densities):
        return False
    eosin, brown, foreign = _shares(densities)
    is_faint = np.median(densities[:, 1]) < 0.25  # compression takes the pink out of what has little colour
    is_pink = pink_share(densities) >= LEAST_PINK_SHARE and bool(eosin >= 0.02 or is_faint)
    return is_pink and foreign <= _MOST_FOREIGN_SHARE and brown <= min(0.25, eosin / 4)


def other_stain(pixels: Pixels, glass_rgb: Rgb) -> str | None:
    """Why N x 3 pixels of tissue are plainly not H&E, or None. A lack of eosin alone may be fading."""
    densities = density(stained_pixels(pixels, glass_rgb, _MIN_DENSITY), glass_rgb)
    if len(densities) < max(100, 0.05 * min(len(pixels), MAX_SAMPLE)):
        return None
    eosin, brown, foreign = _shares(densities)
    if eosin >= LEAST_PINK_SHARE:
        return None
    if brown >= 0.02 and brown > foreign / 5:
        return "it has brown and no eosin, like immunohistochemistry"
    return "its tissue is yellow, green or cyan" if foreign > _MOST_FOREIGN_SHARE else None


def pink_share(densities: Doubles) -> float:
    """The share of pixels that absorb clearly more green than red or blue, as eosin makes them."""
    red, green, blue = densities.T
    return float(np.mean(green > 1.1 * np.maximum(red, blue)))


def _shares(densities: Doubles) -> tuple[float, float, float]:
    """Of the pixels that are pinker than any haematoxylin; that are brown as DAB is; and that neither dye explains."""
    red, green, blue = densities.T
    eosin = (green > 1.3 * red) & (green > 1.1 * blue)
    brown = (blue > np.maximum(1.1 * green, 0.3)) & (green > red)
    foreign = (blue > 1.1 * green) | (red > 1.4 * green)
    return float(eosin.mean()), float(brown.mean()), float(foreign.mean())
