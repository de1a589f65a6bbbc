"""How far two forms of one model are apart."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsi_engine.model.card import Card

_MIN_SCALE = 1e-3
"""An output that is nearly zero on every tile is not held to many digits."""


def largest_difference(card: Card, found: NDArray[Any], expected: NDArray[Any]) -> float:
    """Compare two results of shape (tiles, *card.output_shape). A result that is not finite counts as 1.

    Probabilities are compared as they are. Values have units, so each is compared with the largest that it reaches
    on these tiles. Embeddings are compared as vectors: the distance between two, over the expected one's length.
    """
    if found.shape != expected.shape:
        return 1.0
    errors = np.abs(found - expected)
    if card.output == "values":
        errors /= np.maximum(np.abs(expected).max(axis=0), _MIN_SCALE)
    elif card.output == "features":
        errors = np.linalg.norm(errors, axis=1) / np.maximum(np.linalg.norm(expected, axis=1), _MIN_SCALE)
    return float(np.nan_to_num(errors, nan=1, posinf=1).max())
