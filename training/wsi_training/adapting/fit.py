"""Fitting the last layer to corrections, while all else stays as the parent had it.

Three things hold it back, none of which needs the parent's training data: a penalty on any change of the weights, the
parent's own answers on the tissue that nobody corrected, and its answers on made-up features of every class.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax

from wsi_engine.analysis.evidence import MUCH
from wsi_engine.analysis.fusion import vote
from wsi_engine.analysis.regions import lesion_groups
from wsi_engine.common.arrays import Floats, Indices
from wsi_engine.model import Card
from wsi_engine.options import Options
from wsi_training.adapting.head import Weights, predict
from wsi_training.adapting.samples import Sample

_PENALTY = {True: 0.01, False: 0.002}
"""What an image adds to the penalty, and what any other lesson does. Telling two regions apart takes a light one."""
_OUTLINE_WEIGHT = 20
"""Against 1 for an image's label, which does not say which of its tissue is meant."""
_UNCORRECTED_WEIGHT = 25
"""Of each class on a slide. With much less than an outline's, dismissing one region erases its whole class."""
_MADE_UP_WEIGHT = 2
"""For each lesson. At a fraction of this, images that contradict the parent can turn its answers round everywhere."""
_BIAS_INPUT = 0.3
_MOST_ROWS = 96
_LESION_SHARE = {True: 0.25, False: 0.5}
"""Of a map's cells, the share that takes a lesion's label: in an image, and in an outline."""
_LEAST_OUTLINE_SHARE = 0.2


@dataclass(frozen=True)
class Lesson:
    """What one sample asks of the layer."""

    case: str
    id: str
    features: Floats
    targets: Floats
    weights: Floats
    penalty: float


def lesson(sample: Sample, parent: Weights, card: Card) -> Lesson:
    """Among the classes that a label allows, the target keeps the parent's proportions."""
    order = np.random.default_rng(0).permutation(len(sample.features))
    features = sample.features[order]
    targets = predict(features, parent) + 1e-12
    if sample.allowed is None:
        classes = targets.argmax(axis=1)
        kept = [np.flatnonzero(classes == each)[: 4 * _MOST_ROWS] for each in np.unique(classes)]
        weights = np.concatenate([np.full(len(each), _UNCORRECTED_WEIGHT / len(each)) for each in kept])
        features, targets = features[np.concatenate(kept)], targets[np.concatenate(kept)]
    else:
        features, given = features[:_MOST_ROWS], targets[:_MOST_ROWS]
        scores = given[:, sample.allowed].sum(axis=1)
        targets, is_sure = given * sample.allowed / scores[:, None], np.ones(len(given), bool)
        if card.cell_px and not sample.allowed[: card.first_lesion].any():
            # The less likely cells may be stroma, so they stay as healthy as they were.
            is_sure = scores >= np.quantile(scores, 1 - _LESION_SHARE[sample.is_image])
            healthy = given[~is_sure, : card.first_lesion]
            targets[~is_sure] *= 1 - healthy.sum(axis=1, keepdims=True)
            targets[~is_sure, : card.first_lesion] = healthy
        # In an outline they weigh little, lest they hold back their like, which are to become lesion.
        weights = (np.ones(len(given)) if sample.is_image else np.where(is_sure, 1, 0.2) * _OUTLINE_WEIGHT) / len(given)
    return Lesson(
        sample.case,
        sample.id,
        features,
        targets.astype(np.float32),
        weights.astype(np.float32),
        _PENALTY[sample.is_image],
    )


def fit(lessons: Sequence[Lesson], parent: Weights) -> Weights:
    features, targets, weights = (
        np.concatenate([getattr(each, name) for each in lessons]) for name in ("features", "targets", "weights")
    )
    scale = float(np.sqrt(np.square(features).sum(axis=1).mean())) or 1
    penalty = sum(each.penalty for each in lessons)
    drawn = np.random.default_rng(0).permutation(len(features))[:256]
    made_up, sources = _of_every_class(features[drawn], parent)
    kept = predict(made_up, parent)
    # A row that did not have to move may be the very tissue that a correction takes from its class.
    is_contested = (made_up == features[drawn][sources]).all(axis=1) & (
        (kept * targets[drawn][sources]).sum(axis=1) < 0.5
    )
    shares = np.where(is_contested, 0.2, 1) / len(made_up)
    features, targets = np.vstack([features, made_up]), np.vstack([targets, kept])
    weights = np.append(weights, _MADE_UP_WEIGHT * len(lessons) * shares)[:, None]

    # Features have a length of about one here, so that one penalty suits every network.
    inputs = np.column_stack([features / scale, np.full(len(features), _BIAS_INPUT)])
    logits = features @ parent[:-1] + parent[-1]

    def loss(flat: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        logs = log_softmax(logits + inputs @ flat.reshape(parent.shape), axis=1)
        slope = inputs.T @ (weights * (np.exp(logs) - targets))
        return -(weights * targets * logs).sum() + penalty / 2 * flat @ flat, slope.ravel() + penalty * flat

    change = minimize(loss, np.zeros(parent.size), jac=True, method="L-BFGS-B", options={"maxiter": 200}).x
    return np.asarray(
        parent + change.reshape(parent.shape) * np.append(np.full(len(parent) - 1, 1 / scale), _BIAS_INPUT)[:, None]
    )


def _of_every_class(features: Floats, parent: Weights) -> tuple[Floats, Indices]:
    """These features, each moved until the parent is sure of one class, for every class in turn; and their rows."""
    classes = parent.shape[1]
    labels = np.arange(min(len(features) * classes, max(1024, classes))) % classes
    moved, rows = features[np.arange(len(labels)) // classes].astype(float), np.arange(len(labels))
    for _ in range(100):
        probabilities = predict(moved, parent)
        is_unsure = probabilities[rows, labels] < 0.8
        probabilities[rows, labels] = -1
        steps = (parent[:-1, labels] - parent[:-1, probabilities.argmax(axis=1)]).T
        moved += is_unsure[:, None] * 0.5 * steps / (np.square(steps).sum(axis=1, keepdims=True) + 1e-12)
    return np.asarray(moved, np.float32), rows // classes


def is_right(sample: Sample, weights: Weights, card: Card) -> bool:
    """Whether the sample's vote gives a class that its correction allows. A map's lesion cells vote as in an image."""
    assert sample.allowed is not None
    probabilities, groups = predict(sample.features, weights), lesion_groups(card)
    if not card.cell_px:
        return bool(sample.allowed[vote(probabilities.astype(np.float32), Options.fusion)])
    chosen = range(len(card.classes))
    if groups:
        ordered = [range(card.first_lesion), *reversed(groups)]
        cells = np.add.reduceat(probabilities, [group.start for group in ordered], axis=1).argmax(axis=1)
        shares = np.bincount(cells, minlength=len(ordered)) / len(cells)
        least = card.region_limits.min_image_share if sample.is_image else _LEAST_OUTLINE_SHARE
        is_worst = shares[-1] >= min(shares[1:-1].sum(), MUCH)
        chosen = ordered[0 if 1 - shares[0] < least else -1 if is_worst else 1]
    return bool(sample.allowed[chosen.start + probabilities[:, chosen].sum(axis=0).argmax()])
