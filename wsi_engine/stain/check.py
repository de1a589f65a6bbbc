"""Whether tissue looks like H&E, the only stain that the methods and the bundled models know."""

import numpy as np

from wsi_engine.common.arrays import Pixels, Rgb
from wsi_engine.stain.sample import Doubles, density, stained_pixels

LEAST_PINK_SHARE = 0.12
"""Even a field packed with nuclei has more eosin-tinted pixels than this; a haematoxylin counterstain has fewer."""
_MOST_FOREIGN_SHARE = 0.5
_MIN_DENSITY = 0.15


def looks_like_he(pixels: Pixels, glass_rgb: Rgb) -> bool:
    """Judge N x 3 pixels of tissue by hue: enough pink or purple, and not much brown, yellow, green or cyan."""
    densities = density(stained_pixels(pixels, glass_rgb, _MIN_DENSITY), glass_rgb)
    if not len(densities):
        return False
    red, green, blue = densities.T
    foreign_share = float(np.mean((blue > 1.1 * green) | (red > 1.4 * green)))
    return pink_share(densities) >= LEAST_PINK_SHARE and foreign_share <= _MOST_FOREIGN_SHARE


def pink_share(densities: Doubles) -> float:
    """The share of pixels that absorb clearly more green than red or blue, as eosin makes them."""
    red, green, blue = densities.T
    return float(np.mean(green > 1.1 * np.maximum(red, blue)))
