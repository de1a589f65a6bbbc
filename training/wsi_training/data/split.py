"""Splits that keep each group, such as a patient, on one side."""

import hashlib
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from sklearn.model_selection import StratifiedGroupKFold

from wsi_training.data.labels import Example


def hold_out(examples: Sequence[Example], share: float, seed: int) -> set[str]:
    """Groups that hold about this share of each label's examples, but never all of them."""
    totals = Counter(example.label for example in examples)
    taken: Counter[str | None] = Counter()
    held = set()
    for group, counts in _shuffled_groups(examples, seed):
        leaves_some = all(taken[label] + count < totals[label] for label, count in counts.items())
        wanted = any(
            share > 0 and (not taken[label] or taken[label] + count / 2 <= share * totals[label])
            for label, count in counts.items()
        )
        if leaves_some and wanted:
            held.add(group)
            taken += counts
    return held


def make_folds(examples: Sequence[Example], folds: int, seed: int) -> list[set[str]]:
    """Sets of groups with about the same mix of labels."""
    groups, labels = [example.group for example in examples], [str(example.label) for example in examples]
    splits = StratifiedGroupKFold(folds, shuffle=True, random_state=seed).split(groups, labels, groups)
    with warnings.catch_warnings(action="ignore"):  # a rare label need not be in every fold
        return [{groups[index] for index in fold} for _, fold in splits]


def _shuffled_groups(examples: Sequence[Example], seed: int) -> list[tuple[str, Counter[str | None]]]:
    groups: dict[str, Counter[str | None]] = defaultdict(Counter)
    for example in examples:
        groups[example.group][example.label] += 1
    return [(name, groups[name]) for name in sorted(groups, key=lambda name: (_lot(name, seed), name))]


def _lot(group: str, seed: int) -> bytes:
    """Each group draws its own, so that a split mostly survives added groups, and a move of the images' folder."""
    return hashlib.sha256(os.fsencode(f"{seed} {PurePath(group).name}")).digest()
