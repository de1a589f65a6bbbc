"""Figures of merit, each with an interval from resampling whole groups.

Tiles of one image, and images of one patient, succeed and fail together. Resampling them singly would claim a
precision that the data do not have.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score, roc_curve

from wsi_engine.common.arrays import Floats, Indices, Mask
from wsi_training.evaluation.results import ClassScores, Estimate, Ranking, Scores

Doubles = NDArray[np.float64]

RESAMPLES = 1000
FEWEST_GROUPS = 5
_SCORE_BINS = 1000
_CURVE_POINTS = 400


def score_answers(truth: Indices, answers: Indices, groups: Indices, names: Sequence[str]) -> Scores:
    """Compare indices into `names`. The answer `len(names)` stands for none, and is always wrong."""
    size = len(names)
    cells = truth * (size + 1) + answers
    confusion = np.bincount(cells, minlength=size * (size + 1)).reshape(size, size + 1)
    # Along the first axis: the data themselves, then each resample.
    matrices = np.vstack([confusion.ravel(), _resample(cells, groups, confusion.size)]).reshape(-1, size, size + 1)
    right = np.diagonal(matrices, axis1=1, axis2=2)
    actual, answered = matrices.sum(axis=2), matrices.sum(axis=1)
    called, total = answered[:, :size], actual.sum(axis=1)
    accuracy = right.sum(axis=1) / total
    by_chance = (actual * called).sum(axis=1) / total**2
    sensitivity = _ratio(right, actual)
    others = total[:, None] - actual
    others_unanswered = answered[:, size:] - matrices[:, :, size]
    specificity = _ratio(others - (called - right) - others_unanswered, others)
    precision, f1 = _ratio(right, called), _ratio(2 * right, actual + called)
    return Scores(
        count=len(truth),
        groups=len(np.unique(groups)),
        accuracy=_estimate(accuracy),
        balanced_accuracy=_estimate(sensitivity[:, actual[0] > 0].mean(axis=1)),
        kappa=_estimate(_ratio(accuracy - by_chance, 1 - by_chance)),
        classes={
            name: ClassScores(
                count=int(actual[0, index]),
                sensitivity=_estimate(sensitivity[:, index]),
                specificity=_estimate(specificity[:, index]),
                precision=_estimate(precision[:, index]),
                f1=_estimate(f1[:, index]),
            )
            for index, name in enumerate(names)
        },
        confusion=confusion.tolist(),
    )


def score_ranking(positive: Mask, probability: Floats, groups: Indices) -> Ranking | None:
    """ROC and precision-recall curves with their areas. None unless there are both positives and negatives."""
    if positive.all() or not positive.any():
        return None
    # Only the intervals use bins, so that a million tiles can be resampled a thousand times.
    distinct, ranks = np.unique(-probability, return_inverse=True)
    bins = min(len(distinct), _SCORE_BINS)
    counts = _resample(ranks * bins // len(distinct) * 2 + positive, groups, 2 * bins).reshape(-1, bins, 2)
    wrong, right = counts[..., 0], counts[..., 1]
    found = right.cumsum(axis=1)
    roc_areas = _ratio((wrong * (found - right / 2)).sum(axis=1), found[:, -1] * wrong.sum(axis=1))
    precisions = found / np.maximum(found + wrong.cumsum(axis=1), 1)
    mean_precisions = _ratio((right * precisions).sum(axis=1), found[:, -1])
    false_rate, true_rate, _ = roc_curve(positive, probability)
    precision, recall, _ = precision_recall_curve(positive, probability)
    return Ranking(
        roc_auc=_estimate(np.append(roc_auc_score(positive, probability), roc_areas)),
        average_precision=_estimate(np.append(average_precision_score(positive, probability), mean_precisions)),
        roc=(_thin(false_rate), _thin(true_rate)),
        precision_recall=(_thin(recall), _thin(precision)),
    )


def difference(one: Estimate, other: Estimate) -> Estimate:
    """Of two figures on the same items. The draws depend only on the groups, so both had the same resamples."""
    assert one.value is not None and other.value is not None
    return _estimate(np.append(one.value - other.value, one._resampled - other._resampled))


def _resample(cells: Indices, groups: Indices, size: int) -> Doubles:
    """How many items fall in each of `size` cells, a row for each seeded draw of groups with replacement."""
    distinct, groups = np.unique(groups, return_inverse=True)
    if len(distinct) < FEWEST_GROUPS:
        return np.empty((0, size))
    pairs, counts = np.unique(groups * size + cells, return_counts=True)
    groups, cells = np.divmod(pairs, size)
    rng = np.random.default_rng(0)
    rows = np.empty((RESAMPLES, size))
    for row in rows:
        times_drawn = np.bincount(rng.integers(len(distinct), size=len(distinct)), minlength=len(distinct))
        row[:] = np.bincount(cells, counts * times_drawn[groups], minlength=size)
    return rows


def _estimate(values: Doubles) -> Estimate:
    """The first value, within the middle 95% of the others.

    Where every resample agrees, as when nothing was wrong, the method has no interval to give: it is not certainty.
    """
    if np.isnan(values[0]):
        return Estimate(value=None)
    resampled = values[1:][~np.isnan(values[1:])]
    low, high = np.percentile(resampled, [2.5, 97.5]).tolist() if len(resampled) >= RESAMPLES // 2 else (0, 0)
    estimate = Estimate(value=float(values[0]), interval=(low, high) if high - low > 1e-9 else None)
    estimate._resampled = values[1:]
    return estimate


def _ratio(top: Doubles, bottom: Doubles) -> Doubles:
    return np.asarray(np.divide(top, bottom, out=np.full(top.shape, np.nan), where=bottom != 0))


def _thin(values: Doubles) -> list[float]:
    kept = np.linspace(0, len(values) - 1, min(len(values), _CURVE_POINTS)).round().astype(int)
    return [round(float(value), 5) for value in values[kept]]
