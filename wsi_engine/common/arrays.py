"""Names for the arrays that pass between stages."""

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""RGB, channels last."""
Mask = NDArray[np.bool_]
Floats = NDArray[np.float32]
Indices = NDArray[np.int64]
Rgb = tuple[int, int, int]


def divide_or_nan(sums: Floats, weights: Floats) -> Floats:
    """A weighted mean from its sums; NaN where nothing had any weight."""
    return np.asarray(sums / np.where(weights > 0, weights, np.float32("nan")), np.float32)
