"""The three rules by which tiles vote (Araújo et al., 2017). Classes run from least to most severe."""

import numpy as np

from wsi_engine.common.arrays import Floats, Indices, Mask
from wsi_engine.options import Fusion


def top_class(scores: Floats | Indices) -> Indices:
    """The best class along the last axis; a tie goes to the more severe."""
    return np.asarray(scores.shape[-1] - 1 - np.argmax(scores[..., ::-1], axis=-1))


def too_close(probabilities: Floats, margin: float) -> Mask:
    """The tiles, of (tiles, classes), whose two likeliest classes differ by less than the margin."""
    second, first = np.sort(probabilities, axis=1)[:, -2:].T
    return np.asarray(first - second < margin)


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
