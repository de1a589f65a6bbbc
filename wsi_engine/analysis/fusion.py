"""The three rules by which tiles vote (Araújo et al., 2017). Classes run from least to most severe."""

import numpy as np

from wsi_engine.common.arrays import Floats, Indices, top_class
from wsi_engine.options import Fusion


def tile_counts(probabilities: Floats) -> Indices:
    """How many of the tiles put each class first."""
    return np.bincount(top_class(probabilities), minlength=probabilities.shape[1])


def vote(probabilities: Floats, rule: Fusion) -> int:
    """The class that these tiles, as (tiles, classes), elect."""
    match rule:
        case "majority":
            return int(top_class(tile_counts(probabilities)))
        case "max":
            return int(top_class(probabilities.max(axis=0)))
        case "sum":
            return int(top_class(probabilities.sum(axis=0, dtype=np.float64)))
