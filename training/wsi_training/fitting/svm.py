"""CNN+SVM: fit scikit-learn's RBF machine on the CNN's features, and write it into a network."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold
from sklearn.svm import SVC

from wsi_engine.common.arrays import Floats, Indices
from wsi_engine.errors import UsageError
from wsi_engine.model.networks.multiscale import MultiscaleCnn, MultiscaleSvm, SvmArguments

FOLDS = 3
_GRID = {"C": [0.1, 1, 10, 100], "gamma": [0.01, 0.1, 1, 10]}
"""For features scaled to a mean squared length of one."""


def add_svm(cnn: MultiscaleCnn, features: Floats, classes: Indices, groups: Sequence[str]) -> tuple[MultiscaleSvm, SVC]:
    """The CNN with an SVM in place of its last layer. The grid search keeps each group in one fold."""
    count = cnn.arguments.classes
    if len(set(classes)) < count or len(set(groups)) < FOLDS or np.bincount(classes).min() < FOLDS:
        raise UsageError(
            f"The SVM needs tiles of every class, from {FOLDS} groups or more. Add images, or raise `svm_tiles`."
        )
    centre = features.mean(axis=0)
    scale = 1 / max(float(np.sqrt(features.var(axis=0).sum())), 1e-6)
    search = GridSearchCV(
        SVC(decision_function_shape="ovo"), _GRID, cv=StratifiedGroupKFold(FOLDS), error_score="raise"
    )
    try:
        machine = search.fit((features - centre) * scale, classes, groups=groups).best_estimator_
    except ValueError as error:
        raise UsageError(f"The SVM's {FOLDS} folds must each hold two classes. Add images from more groups.") from error

    # scikit-learn keeps a vector's coefficient against each other class; here each pair of classes gets a column.
    owner = np.repeat(np.arange(count), machine.n_support_)
    weights = np.column_stack(
        [
            (owner == first) * machine.dual_coef_[second - 1] + (owner == second) * machine.dual_coef_[first]
            for first, second in combinations(range(count), 2)
        ]
    )
    sign = -1 if count == 2 else 1  # with two classes it counts a margin towards the second
    root = np.sqrt(machine.gamma)
    head = {
        "centre": centre,
        "scale": np.full_like(centre, scale * root),
        "vectors": machine.support_vectors_.T * root,
        "weights": sign * weights,
        "intercepts": sign * machine.intercept_,
    }
    network = MultiscaleSvm(SvmArguments(**dict(cnn.arguments), support_vectors=len(owner)))
    body = {name: value for name, value in cnn.state_dict().items() if not name.startswith("head.")}
    network.load_state_dict(network.state_dict() | body | {f"head.{k}": torch.tensor(v) for k, v in head.items()})
    return network.eval(), machine
