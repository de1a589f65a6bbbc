"""The fits of one training run: its folds, and its final networks."""

import copy
import statistics
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from wsi_engine.model.networks import Network
from wsi_training.data.dataset import Dataset
from wsi_training.data.fields import Field
from wsi_training.data.labels import Example
from wsi_training.data.map_sampler import MapSampler
from wsi_training.data.sampler import Batch, Sampler
from wsi_training.data.split import make_folds
from wsi_training.fitting.fit import Epoch, Fit
from wsi_training.progress import say, stage
from wsi_training.recipe import Augmentation, Recipe, Schedule, SecondRound

_VALIDATION_TILES = (192, 1000)
"""One from each field, but at least the first number where the fields hold as many, and at most the second."""


@dataclass(frozen=True)
class Run:
    """All that a fit draws on."""

    recipe: Recipe
    datasets: list[Dataset]
    fields: dict[Example, list[Field]]
    device: torch.device
    checkpoints: Path

    def sampler(self, groups: Collection[str], how: Augmentation, foci: float = 0) -> Sampler:
        sources = []
        for each in self.datasets:
            fields = [f for e in each.training + each.held_out if e.group in groups for f in self.fields[e]]
            relabel = each.source.relabel
            sources.append((each.source, [replace(f, label=relabel.get(f.label, f.label)) for f in fields]))
        if self.recipe.card.output == "map":
            return MapSampler(sources, self.recipe.training_card, how, self.recipe.cells, foci)
        return Sampler(sources, self.recipe.card, how)

    @property
    def plain(self) -> Augmentation:
        """Tiles as a run would see them."""
        return Augmentation(place=self.recipe.augment.place, flips=False)

    def validation(self, groups: Collection[str]) -> Batch | None:
        if not groups:
            return None
        sampler = self.sampler(groups, self.plain)
        return sampler.draw_evenly(
            min(max(len(sampler.fields), min(sampler.tiles_held, _VALIDATION_TILES[0])), _VALIDATION_TILES[1])
        )

    def fit(
        self, name: str, network: Network, schedule: Schedule, on: set[str], validation: Batch | None, foci: float = 0
    ) -> list[Epoch]:
        checkpoint = self.checkpoints / f"{name.lower().replace(' ', '-')}.pt"
        if checkpoint.exists():
            say(f"Resuming from {checkpoint}")
        with stage(name) as report:
            fit = Fit(network, schedule, self.device, checkpoint)
            return fit.run(self.sampler(on, self.recipe.augment, foci), validation, report)


def second_round(run: Run, network: Network, how: SecondRound, on: set[str], validation: Batch | None) -> list[Epoch]:
    """Its checkpoint is named after its settings, so that other settings start again from the first round's end."""
    first = run.recipe.fit
    schedule = first.model_copy(
        update={"epochs": how.epochs, "learning_rate": how.learning_rate, "seed": first.seed + 1}
    )
    name = f"Second round {zlib.crc32(how.model_dump_json().encode()):08x}"
    return run.fit(name, network, schedule, on, validation, how.foci)


def cross_validate(run: Run, network: Network, training: Sequence[Example]) -> tuple[int, dict[str, float]]:
    """The median of the epochs at which the folds' validation loss was least."""
    schedule, groups = run.recipe.schedule(0, run.recipe.fit.epochs), {example.group for example in training}
    assert schedule.folds
    best_epochs, accuracies = [], []
    for number, fold in enumerate(make_folds(training, schedule.folds, schedule.seed), start=1):
        history = run.fit(f"Fold {number}", copy.deepcopy(network), schedule, groups - fold, run.validation(fold))
        best = int(np.argmin([epoch.validation_loss for epoch in history]))
        best_epochs.append(best + 1)
        accuracies.append(history[best].validation_accuracy)
    name = f"{schedule.folds}-fold cross-validation, tile accuracy at each fold's best epoch"
    figures = {f"{name}: mean": statistics.mean(accuracies), f"{name}: deviation": statistics.stdev(accuracies)}
    return statistics.median_high(best_epochs), {key: round(value, 4) for key, value in figures.items()}
