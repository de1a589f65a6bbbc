"""Names for the arrays that pass between stages."""

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""RGB, channels last."""
Mask = NDArray[np.bool_]
Floats = NDArray[np.float32]
Indices = NDArray[np.int64]
Rgb = tuple[int, int, int]
