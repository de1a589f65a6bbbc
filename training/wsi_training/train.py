"""From a recipe to a model folder: check, read, fit, export, measure."""

import copy
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
import torch

from wsi_engine.backends import compile_if_possible
from wsi_engine.errors import UsageError
from wsi_engine.model import Card, Model
from wsi_engine.model.networks import Network
from wsi_engine.model.networks.export import export_model
from wsi_engine.model.networks.multiscale import MultiscaleCnn
from wsi_training.augment import Augmentation
from wsi_training.dataset import Dataset, read_datasets
from wsi_training.evaluation.report import prepare_folder
from wsi_training.fields import Field, read_fields
from wsi_training.fit import Epoch, Fit, infer
from wsi_training.labels import Example, Vocabulary
from wsi_training.measure import measure
from wsi_training.progress import say, stage
from wsi_training.recipe import Recipe, Schedule
from wsi_training.sampler import Batch, Sampler
from wsi_training.split import make_folds
from wsi_training.start import base_model, start_network
from wsi_training.svm import add_svm
from wsi_training.workspace import open_checkpoints

_VALIDATION_TILES = 192
_SVM_BATCH = 64


@dataclass(frozen=True)
class Run:
    """All that a fit draws on."""

    recipe: Recipe
    datasets: list[Dataset]
    fields: dict[Example, list[Field]]
    device: torch.device
    checkpoints: Path

    def sampler(self, groups: Collection[str], how: Augmentation) -> Sampler:
        sources = [
            (each.source, [f for e in each.training + each.held_out if e.group in groups for f in self.fields[e]])
            for each in self.datasets
        ]
        return Sampler(sources, self.recipe.card, how)

    @property
    def plain(self) -> Augmentation:
        """Tiles as a run would see them."""
        return Augmentation(place=self.recipe.augment.place)

    def validation(self, groups: Collection[str]) -> Batch | None:
        if not groups:
            return None
        sampler = self.sampler(groups, self.plain)
        return sampler.draw(min(_VALIDATION_TILES, sampler.tiles_held), [self.recipe.fit.seed])

    def fit(
        self, name: str, network: Network, schedule: Schedule, on: set[str], validation: Batch | None
    ) -> list[Epoch]:
        checkpoint = self.checkpoints / f"{name.lower().replace(' ', '-')}.pt"
        if checkpoint.exists():
            say(f"Resuming from {checkpoint}")
        with stage(name) as report:
            fit = Fit(network, schedule, self.device, checkpoint)
            return fit.run(self.sampler(on, self.recipe.augment), validation, report)


def train(
    recipe: Recipe,
    output: Path,
    *,
    recipe_folder: Path = Path(),
    data: Path | None = None,
    mpp: float | None = None,
    device: str = "auto",
    restart: bool = False,
) -> Model:
    """Train by a recipe into the model folder `output`, or go on from where such a run stopped."""
    card, chosen_device = recipe.card, _choose_device(device)
    datasets = read_datasets(recipe, recipe_folder, data, mpp)
    training = [example for dataset in datasets for example in dataset.training]
    held_out = [example for dataset in datasets for example in dataset.held_out]
    groups = {example.group for example in training}
    if recipe.fit.folds and len(groups) < recipe.fit.folds:
        raise UsageError(
            f"{len(groups)} groups are too few for {recipe.fit.folds} folds. Add images, or lower `folds`."
        )
    torch.manual_seed(recipe.fit.seed)
    networks = [start_network(each, card) for each in recipe.network]
    if recipe.finish.svm_tiles and not isinstance(networks[0], MultiscaleCnn):
        raise UsageError("An SVM can follow only the multi-scale CNN. Remove `svm_tiles` from the recipe.")
    say(f"Training on {len(training)} examples in {len(groups)} groups ({chosen_device}); {len(held_out)} held out.")
    if not all(example.has_group for example in held_out):
        say("Images without a group are split one by one. If some share a patient, the figures will be too good.")

    with open_checkpoints(output, recipe, datasets, restart) as checkpoints:
        prepare_folder(output)
        with stage("Reading") as report:
            fields = read_fields(training + held_out, card, min(recipe.augment.scale), checkpoints, report)
        _check_every_class([field for example in training for field in fields[example]], card)
        run = Run(recipe, datasets, fields, chosen_device, checkpoints)
        epochs, figures = _cross_validate(run, networks[0], training) if recipe.fit.folds else (recipe.fit.epochs, {})
        validation = run.validation({example.group for example in held_out})
        histories = []
        for index, network in enumerate(networks):
            name = f"Network {index + 1}" if len(networks) > 1 else "Training"
            histories.append(run.fit(name, network, recipe.schedule(index, epochs), groups, validation))
        network = _finish(run, networks, groups)
        card = card.model_copy(update={"accuracy": card.accuracy | figures, **_provenance(recipe, training)})
        model = export_model(network, card, output, recipe.finish.half_storage)
        if validation:
            model = measure(model, network, datasets, histories, validation)
        else:
            say("Nothing was held out, so there is no report. Measure the model with `wsi-engine evaluate`.")
    compile_if_possible(model)
    return model


def _choose_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise UsageError(f"--device {name!r} is unknown. Choose one of: auto, cpu, cuda.")
    if name == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda: PyTorch sees no GPU. Check the driver, or use --device cpu.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def _check_every_class(fields: Sequence[Field], card: Card) -> None:
    meanings = Vocabulary(card.classes, card.carcinoma_classes).meanings
    seen = {name for field in fields if len(meanings[field.label]) == 1 for name in meanings[field.label]}
    if missing := [name for name in card.classes if name not in seen]:
        raise UsageError(
            f"Nothing to train on is labelled {', '.join(missing)}, so the model would never say so. "
            "Add such images, hold fewer out, or take the class off the recipe's card."
        )


def _provenance(recipe: Recipe, training: Sequence[Example]) -> dict[str, str]:
    """What the recipe leaves unsaid. An adapted model is bound by the licence of the one it started from."""
    found = {"training_data": f"{len(training)} images or slides in {len({each.group for each in training})} groups."}
    if base := base_model(recipe.network[0]):
        found["training_data"] += f" Adapted from {base.card.name}: {base.card.training_data}"
        found["licence"] = base.card.licence
    return {key: text for key, text in found.items() if key not in recipe.card.model_fields_set}


def _cross_validate(run: Run, network: Network, training: Sequence[Example]) -> tuple[int, dict[str, float]]:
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


def _finish(run: Run, networks: Sequence[Network], groups: set[str]) -> Network:
    finish, network = run.recipe.finish, networks[0]
    if finish.svm_tiles:
        return _with_svm(run, network, groups)
    if len(networks) > 1:
        from wsi_engine.model.networks.ensemble import Ensemble
        from wsi_engine.model.networks.timm_based import Multilevel

        network = Ensemble.of(cast(list[Multilevel], networks))
    bias = network.get_parameter("head.bias")
    bias.data += bias.new_tensor([finish.odds.get(name, 1) for name in run.recipe.card.classes]).log()
    return network


def _with_svm(run: Run, network: Network, groups: set[str]) -> Network:
    assert isinstance(network, MultiscaleCnn)
    sampler, classes, wanted = run.sampler(groups, run.plain), run.recipe.card.classes, run.recipe.finish.svm_tiles
    features, fields = [], []
    with stage("SVM features") as report:
        for done in range(0, wanted, _SVM_BATCH):
            batch = sampler.draw(min(_SVM_BATCH, wanted - done), [run.recipe.fit.seed, done, 1])
            features.append(infer(network, batch)[0])
            fields += batch.fields
            report(len(fields), wanted, "")
    known = [index for index, field in enumerate(fields) if field.label in classes]
    labels = np.array([classes.index(fields[index].label) for index in known])
    network, machine = add_svm(
        network, np.concatenate(features)[known], labels, [fields[index].group for index in known]
    )
    say(f"SVM: C = {machine.C:g}, gamma = {machine.gamma:g}, {len(machine.support_)} support vectors.")
    return network
