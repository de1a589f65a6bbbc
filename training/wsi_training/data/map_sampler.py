"""Drawing crops with a label for each cell, to train a map."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from wsi_engine.common.arrays import Indices, Mask, Pixels
from wsi_engine.model import Card
from wsi_training.data import artefacts, augment
from wsi_training.data.cells import REDUCTION, Role, label_cells
from wsi_training.data.fields import Field
from wsi_training.data.sampler import Batch, Sampler
from wsi_training.recipe import Augmentation, Cells, Source


@dataclass(frozen=True)
class MapBatch(Batch):
    """`allowed` is (crops, rows, columns, classes). `weights` is the share of each crop's LIKELY cells to label."""

    roles: Pixels
    """(crops, rows, columns)"""


class MapSampler(Sampler):
    """`card` has the size of a crop."""

    def __init__(
        self,
        sources: Sequence[tuple[Source, Sequence[Field]]],
        card: Card,
        how: Augmentation,
        cells: Cells,
        foci: float,
    ) -> None:
        super().__init__(sources, card, how)
        self._cells, self._foci = cells, foci
        self._labels = [label_cells(field, card, source.exact) for source, fields in sources for field in fields]
        self._palettes = [augment.palette(field.pixels, field.glass_rgb) for field in self.fields]
        self._allowed_by_index = np.array(list(self._allowed.values()))

    def _batch(self, indices: Indices, rng: Generator) -> MapBatch:
        fields = [self.fields[index] for index in indices]
        crops, labels, roles = map(np.stack, zip(*(self._crop(index, rng) for index in indices), strict=True))
        shares = np.array([self._cells.share(field.label) for field in fields], np.float32)
        return MapBatch(crops, fields, self._allowed_by_index[labels], shares, roles)

    def _crop(self, index: int, rng: Generator) -> tuple[Pixels, Pixels, Pixels]:
        """Pixels, and the label and the role of each cell."""
        how, side = self._how, self._card.tile_width_px
        look = int(rng.choice(len(self.fields), p=self._chances)) if rng.random() < how.restain else index
        pixels, labels, roles = self._cut_with_cells(index, look, rng)
        glass_rgb, chance = self.fields[look].glass_rgb, rng.random()
        # Normal tissue is scattered too, so that the cuts themselves tell nothing.
        may_scatter = self.fields[index].label in (self._card.classes[0], self._card.classes[-1])
        if may_scatter and rng.random() < how.scatter and self._normal_chances.any():
            ground, ground_labels, ground_roles = self._cut_with_cells(self._choose_normal(rng), look, rng)
            pixels = artefacts.interleave(pixels, ground, rng.uniform(-0.3, 0.6), rng)
            # Pieces of a lobule look like carcinoma, so only plain stroma and fat keep their label.
            roles[(roles == Role.HARD) | (ground_labels > 0) | (ground_roles != Role.SURE)] = Role.IGNORED
        if rng.random() < how.tears:
            pixels = artefacts.interleave(pixels, np.full_like(pixels, glass_rgb), rng.uniform(0.7, 1.5), rng)
        other, other_roles = None, np.full_like(roles, Role.SURE)
        if self._foci and rng.random() < self._foci and self._normal_chances.any():
            pixels = self._as_foci(pixels, labels, roles, look, rng)
        elif chance < how.glass:
            other = artefacts.glass(side, glass_rgb, rng)
        elif chance < how.glass + how.mix and self._normal_chances.any():
            other, other_labels, other_roles = self._cut_with_cells(self._choose_normal(rng), look, rng)
            other_roles[other_labels > 0] = Role.IGNORED
        elif chance < how.glass + how.mix + how.blood:
            other = artefacts.blood(side, glass_rgb, rng)
        if other is not None:
            covered = artefacts.blob(side, rng.uniform(0.1, 0.8), rng)
            pixels = np.where(covered[..., None], other, pixels)
            if chance < how.glass and rng.random() < how.ink * 4:
                pixels = artefacts.ink_edge(pixels, covered, rng)
            centres = self._at_cells(covered)
            labels[centres], roles[centres] = 0, other_roles[centres]
        if rng.random() < how.dirt:
            pixels = artefacts.dirty(pixels, 0.7, rng)
        if rng.random() < how.folds and self._normal_chances.any():
            pixels = artefacts.fold(pixels, self._cut_with_cells(self._choose_normal(rng), look, rng)[0], rng)
        return self._vary(pixels, rng), labels, roles

    def _as_foci(self, pixels: Pixels, labels: Pixels, roles: Pixels, look: int, rng: Generator) -> Pixels:
        """Keep a few islands of a crop, in normal tissue, and change its `labels` and `roles` to match.

        Photographs of carcinoma show large lesions, so a network would otherwise take every small one for a lobule.
        """
        index = self._choose_normal(rng)
        ground, ground_labels, ground_roles = self._cut_with_cells(index, look if rng.random() < 0.7 else index, rng)
        interest = (labels > 0) * (1 + 9 * (roles != Role.POSSIBLE)) + 10 * (roles == Role.HARD) + 0.01
        chosen = rng.choice(interest.size, rng.integers(1, 4), p=(interest / interest.sum()).ravel())
        centres = (np.column_stack(np.unravel_index(chosen, interest.shape)) + 0.5) * (self._card.cell_px or 1)
        kept = artefacts.islands(len(pixels), centres, rng)
        outside = ~self._at_cells(kept)
        labels[outside], roles[outside] = 0, np.where(ground_labels > 0, Role.IGNORED, ground_roles)[outside]
        return np.where(kept[..., None], pixels, ground)

    def _at_cells(self, mask: Mask) -> Mask:
        cell = self._card.cell_px or 1
        return mask[cell // 2 :: cell, cell // 2 :: cell]

    def _cut_with_cells(self, index: int, look: int, rng: Generator) -> tuple[Pixels, Pixels, Pixels]:
        """A crop of the field at `index`, in the colours of the field at `look` if both have enough tissue to tell."""
        field, known = self.fields[index], self._labels[index]
        side, cell = self._card.tile_width_px, self._card.cell_px or 1
        to_field = augment.place(field.pixels, side, side, field.step, self._how, rng)
        pixels = augment.warp(field.pixels, to_field, side, side)
        if rng.random() < self._how.dark_nuclei and self._palettes[index].size:
            pixels = augment.condense(pixels, self._palettes[index], rng)
        if self._how.restain and self._palettes[index].size and self._palettes[look].size:
            pixels = augment.restain(pixels, self._palettes[index], self._palettes[look])
        pixels = field.stain_fit.apply(pixels)
        to_labels = _scaling(1 / REDUCTION)[:2] @ np.vstack([to_field, (0, 0, 1)]) @ _scaling(cell)
        labels, roles = (
            augment.warp(plane, to_labels, side // cell, side // cell, cv2.INTER_NEAREST)
            for plane in (known.labels, known.roles)
        )
        return pixels, labels, roles


def _scaling(factor: float) -> np.ndarray:
    """From the pixel centres of one image to those of the same image with `factor` times as many a side."""
    return np.array([[factor, 0, (factor - 1) / 2], [0, factor, (factor - 1) / 2], [0, 0, 1]])
