"""A slide-level head: from the embeddings of a slide's tiles to its label, by attention-based pooling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np

from wsi_engine.common.arrays import Floats
from wsi_engine.common.files import UNREADABLE
from wsi_engine.errors import ModelError, explain
from wsi_engine.model.folder import HEAD_FILE, Model

_NUMBERS_AT_ONCE = 4_000_000


@dataclass(frozen=True)
class HeadWeights:
    """Several small networks, whose logits are averaged. Each gives a tile one score of attention, and logits.

    A member's logits for the slide are those of its tiles, weighted by the softmax of their scores.
    """

    hidden: Floats
    """(members, features, units)"""
    hidden_bias: Floats
    """(members, 1, units)"""
    score: Floats
    """(members, units, 1)"""
    from_hidden: Floats
    """(members, units, classes)"""
    from_features: Floats
    """(members, features, classes)"""
    bias: Floats
    """(members, 1, classes)"""

    def attend(self, tiles: int, read: Callable[[slice], Floats]) -> tuple[Floats, Floats]:
        """The slide's probabilities, and each tile's attention: its weight, where the mean tile has 1.

        `read` gives the embeddings of some of the tiles. They are read once, and never all held.
        """
        members, features, units = self.hidden.shape
        scores = np.empty((members, tiles, 1), np.float32)
        totals, means = [], []
        step = max(1, _NUMBERS_AT_ONCE // max(features, members * units))
        for part in (slice(start, start + step) for start in range(0, tiles, step)):
            embeddings = read(part)
            hidden = np.maximum(embeddings @ self.hidden + self.hidden_bias, 0)
            scores[:, part] = hidden @ self.score
            logits = hidden @ self.from_hidden + embeddings @ self.from_features + self.bias
            totals.append(np.logaddexp.reduce(scores[:, part].astype(float), axis=1))
            means.append((_softmax(scores[:, part], axis=1) * logits).sum(axis=1))
        logits = (_softmax(np.array(totals), axis=0) * means).sum(axis=0).mean(axis=0)
        return _softmax(logits, axis=0), _softmax(scores[..., 0], axis=1).mean(axis=0) * np.float32(tiles)

    @classmethod
    def joined(cls, heads: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(head, each.name) for head in heads]) for each in fields(cls)))

    def save(self, folder: Path) -> None:
        np.savez(folder / HEAD_FILE, **vars(self))

    @classmethod
    def of(cls, model: Model) -> Self:
        path, card = model.folder / HEAD_FILE, model.card
        assert card.head
        try:
            with np.load(path, allow_pickle=False) as arrays:
                weights = cls(*(arrays[each.name].astype(np.float32) for each in fields(cls)))
            probabilities, _ = weights.attend(1, lambda _: np.zeros((1, card.channels), np.float32))
            if len(probabilities) != len(card.head.classes) or not np.isfinite(probabilities).all():
                raise ValueError("it does not give a probability for each class of the card")
        except UNREADABLE as error:
            raise ModelError(f"{path}: cannot be used ({explain(error)}). Copy the model folder again.") from error
        return weights


def _softmax(values: Floats, axis: int) -> Floats:
    powers = np.exp(values - values.max(axis=axis, keepdims=True))
    shares: Floats = powers / powers.sum(axis=axis, keepdims=True)
    return shares
