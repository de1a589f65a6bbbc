"""Drawing labelled tiles from fields."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.random import Generator

from wsi_engine.common.arrays import Floats, Indices, Mask, Pixels
from wsi_engine.model import Card
from wsi_engine.slide.mosaic import filled
from wsi_training.data import augment
from wsi_training.data.fields import Field
from wsi_training.data.labels import Vocabulary
from wsi_training.recipe import Augmentation, Source

_VISIBLE = (0.1, 0.45)
"""As the share of a tile that shows its own field rises between these, its label goes from normal to the field's."""


@dataclass(frozen=True)
class Batch:
    tiles: Pixels
    fields: list[Field]
    allowed: Mask
    """(tiles, classes): the classes that each label allows; `carcinoma` allows several."""
    weights: Floats
    """How far each tile has its label. The rest goes to the first class, which is normal."""

    def part(self, which: slice) -> Self:
        return type(self)(**{name: value[which] for name, value in vars(self).items()})


class Sampler:
    def __init__(self, sources: Sequence[tuple[Source, Sequence[Field]]], card: Card, how: Augmentation) -> None:
        self._card, self._how = card, how
        self.fields = [field for _, fields in sources for field in fields]
        self._chances = np.concatenate([_chances(source, fields) for source, fields in sources if fields])
        self._chances /= self._chances.sum()
        self._normal_chances = self._chances * [field.label == card.classes[0] for field in self.fields]
        meanings = Vocabulary(card.classes, card.carcinoma_classes).meanings
        self._allowed = {label: [name in some for name in card.classes] for label, some in meanings.items()}

    @property
    def tiles_held(self) -> int:
        """How many tiles the fields hold: on the grid and in each orientation, or else side by side."""
        tile = np.array([self._card.tile_width_px, self._card.tile_height_px])
        if self._how.place == "grid":
            grids = (augment.grid_starts(field.pixels, tile * field.step) for field in self.fields)
            return sum(len(across) * len(down) for across, down in grids) * (8 if self._how.flips else 1)
        return sum(max(1, round(field.pixels.size / 3 / (tile * field.step).prod())) for field in self.fields)

    def draw(self, count: int, seed: Sequence[int]) -> Batch:
        """The same seed gives the same tiles, so a resumed run sees what an unbroken one would."""
        rng = np.random.default_rng(seed)
        return self._batch(rng.choice(len(self.fields), count, p=self._chances), rng)

    def draw_evenly(self, count: int) -> Batch:
        """A tile from every field in turn, whatever its label."""
        rng = np.random.default_rng(0)
        return self._batch(np.resize(rng.permutation(len(self.fields)), count), rng)

    def _batch(self, indices: Indices, rng: Generator) -> Batch:
        fields = [self.fields[index] for index in indices]
        tiles, visible = zip(*(self._tile(field, rng) for field in fields), strict=True)
        return Batch(
            np.stack(tiles),
            fields,
            np.array([self._allowed[field.label] for field in fields]),
            np.interp(visible, _VISIBLE, (0, 1)).astype(np.float32),
        )

    def _tile(self, field: Field, rng: Generator) -> tuple[Pixels, float]:
        """A tile, and the share of it that shows the field."""
        how = self._how
        fit = field.stain_fit.jitter(rng, how.stain_fit) if how.stain_fit else field.stain_fit
        tile, covered, chance = fit.apply(self._cut(field, rng)), 0.0, rng.random()
        if chance < how.glass:
            covered = min(rng.uniform(0.1, 1.05), 1)
            glass = fit.apply(filled(1, 1, field.glass_rgb))[0, 0] * rng.uniform(0.9, 1)
            tile = augment.cover(tile, filled(tile.shape[1], tile.shape[0], tuple(glass)), covered, rng)
        elif chance < how.glass + how.mix and self._normal_chances.any():
            covered = rng.uniform(0.1, 0.7)
            other = self.fields[self._choose_normal(rng)]
            tile = augment.cover(tile, other.stain_fit.apply(self._cut(other, rng)), covered, rng)
        return self._vary(tile, rng), 1 - covered

    def _choose_normal(self, rng: Generator) -> int:
        return int(rng.choice(len(self.fields), p=self._normal_chances / self._normal_chances.sum()))

    def _vary(self, tile: Pixels, rng: Generator) -> Pixels:
        """The changes that leave every label alone."""
        how = self._how
        if rng.random() < how.ink:
            tile = augment.add_ink(tile, rng)
        if how.colour:
            tile = augment.recolour(tile, how.colour, rng)
        if how.contrast and rng.random() < how.contrast:
            tile = augment.deepen(tile, rng)
        return augment.degrade(tile, how, rng)

    def _cut(self, field: Field, rng: Generator) -> Pixels:
        card = self._card
        return augment.cut(field.pixels, card.tile_width_px, card.tile_height_px, field.step, self._how, rng)


def _chances(source: Source, fields: Sequence[Field]) -> np.ndarray:
    chances = np.ones(len(fields))
    if source.balance == "patients":
        images = Counter(field.group for field in fields)
        chances /= [images[field.group] for field in fields]
    if source.balance == "groups":
        sizes = Counter((field.group, field.label) for field in fields)
        chances /= np.sqrt([sizes[field.group, field.label] for field in fields])
    if source.balance in ("classes", "groups"):
        labels = np.unique([field.label for field in fields], return_inverse=True)[1]
        chances /= np.bincount(labels, chances)[labels]
    return np.asarray(chances * source.share / chances.sum())
