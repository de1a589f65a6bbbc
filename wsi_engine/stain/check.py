"""Whether tissue looks like H&E, the only stain that the methods and the bundled models know."""

import numpy as np

from wsi_engine.arrays import Pixels, Rgb
from wsi_engine.stain.sample import density, stained_pixels, unit


def looks_like_he(pixels: Pixels, glass_rgb: Rgb) -> bool:
    """Judge N x 3 pixels of tissue by their hues."""
    red, green, blue = unit(density(stained_pixels(pixels, glass_rgb, 0.2), glass_rgb)).T
    return bool(len(red) and np.mean((green > 1.1 * red) & (green > 1.1 * blue)) > 0.5)
