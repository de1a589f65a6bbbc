"""Strict splits of the two labelled sets."""

import re
from pathlib import Path

from wsi_engine.model import Card
from wsi_training.data.labels import read_labels


def bach_above_50(data: Path, card: Card) -> tuple[str, ...]:
    """BACH names few patients, but numbers far apart are not of one: hold out the groups that reach past 50."""
    examples = read_labels(data / "bach/labels.csv", card.classes)
    return tuple(sorted({each.group for each in examples if int(re.sub(r"\D", "", each.path.stem)) > 50}))


def half_of_breakhis(data: Path, card: Card) -> tuple[str, ...]:
    """Every second case of each label."""
    examples = read_labels(data / "breakhis/labels.csv", card.classes, card.carcinoma_classes)
    cases = [sorted({each.group for each in examples if each.label == label}) for label in {e.label for e in examples}]
    return tuple(sorted(case for some in cases for case in some[::2]))
