"""Names for the arrays that pass between stages, and small functions of them."""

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


def top_class(scores: Floats | Indices) -> Indices:
    """The best class along the last axis; a tie goes to the more severe."""
    return np.asarray(scores.shape[-1] - 1 - np.argmax(scores[..., ::-1], axis=-1))


def too_close(probabilities: Floats, margin: float) -> Mask:
    """The tiles, of (tiles, classes), whose two likeliest classes differ by less than the margin."""
    second, first = np.sort(probabilities, axis=1)[:, -2:].T
    return np.asarray(first - second < margin)


def group_by(places: Indices) -> list[Indices]:
    """For each distinct (row, column) pair, row by row, the positions at which it stands in `places`."""
    if not len(places):
        return []
    keys = places[:, 0] * (places[:, 1].max() + 1) + places[:, 1]
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
