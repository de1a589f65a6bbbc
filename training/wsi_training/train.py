"""From a recipe to a model folder: check, read, fit, export, measure."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from wsi_engine.backends import compile_if_possible
from wsi_engine.errors import UsageError
from wsi_engine.model import Card, Model
from wsi_engine.model.convert.export import export_model
from wsi_engine.model.known_encoders import find_known
from wsi_engine.model.networks.multiscale import MultiscaleCnn
from wsi_engine.slide.fingerprint import fingerprint
from wsi_engine.slide.sources import find_one
from wsi_training.data.dataset import read_datasets
from wsi_training.data.fields import read_fields
from wsi_training.data.labels import Example, Vocabulary
from wsi_training.data.outlines import labelled_areas
from wsi_training.evaluation.report import prepare_folder
from wsi_training.fitting.finish import finish_network
from wsi_training.fitting.run import Run, cross_validate, second_round
from wsi_training.fitting.start import base_model, start_network
from wsi_training.fitting.svm import FOLDS as SVM_FOLDS
from wsi_training.measure import measure
from wsi_training.progress import say, stage
from wsi_training.recipe import Recipe
from wsi_training.workspace import open_checkpoints, replacing_model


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
    card, chosen_device = recipe.card, choose_device(device)
    if data and output.resolve().is_relative_to(data.resolve()) and not any(data.rglob("labels.csv")):
        raise UsageError(f"{output}: lies among the class folders, and would pass for one. Give -o a folder elsewhere.")
    datasets = read_datasets(recipe, recipe_folder, data, mpp)
    training = [example for dataset in datasets for example in dataset.training]
    held_out = [example for dataset in datasets for example in dataset.held_out]
    groups = {example.group for example in training}
    commonest = max(Counter(example.label for example in training).values(), default=0)
    if recipe.fit.folds and min(len(groups), commonest) < recipe.fit.folds:
        raise UsageError(
            f"There are too few groups or images for {recipe.fit.folds} folds. Add some, or lower `folds`."
        )
    _check_every_class(list(_labels(training, card)), recipe)
    torch.manual_seed(recipe.fit.seed)
    networks = [start_network(each, card) for each in recipe.network]
    if recipe.finish.svm_tiles and not (isinstance(networks[0], MultiscaleCnn) and len(groups) >= SVM_FOLDS):
        raise UsageError(
            f"An SVM needs the multi-scale CNN and {SVM_FOLDS} groups. Remove `svm_tiles` from the recipe."
        )
    say(f"Training on {len(training)} examples in {len(groups)} groups ({chosen_device}); {len(held_out)} held out.")
    if not all(example.has_group for example in held_out):
        say("Images without a group are split one by one. If some share a patient, the figures will be too good.")

    with open_checkpoints(output, recipe, datasets, restart) as checkpoints:
        prepare_folder(output)
        with stage("Reading") as report:
            fields = read_fields(
                training + held_out, recipe.training_card, min(recipe.augment.scale), checkpoints, report
            )
        found = [field for example in training for field in fields[example]]
        _check_every_class((label for field in found for label in field.outlines or [field.label]), recipe)
        run = Run(recipe, datasets, fields, chosen_device, checkpoints)
        epochs, figures = cross_validate(run, networks[0], training) if recipe.fit.folds else (recipe.fit.epochs, {})
        validation = run.validation({example.group for example in held_out})
        histories = []
        for index, network in enumerate(networks):
            name = f"Network {index + 1}" if len(networks) > 1 else "Training"
            histories.append(run.fit(name, network, recipe.schedule(index, epochs), groups, validation))
        if recipe.second_round:
            histories[0] += second_round(run, networks[0], recipe.second_round, groups, validation)
        network = finish_network(run, networks, groups)
        card = card.model_copy(update={"accuracy": card.accuracy | figures, **_provenance(recipe, training)})
        with replacing_model(output):
            model = export_model(network, card, output, recipe.finish.half_storage)
            if validation:
                model = measure(model, network, run, histories, validation)
            else:
                say("Nothing was held out, so there is no report. Measure the model with `wsi-engine evaluate`.")
    compile_if_possible(model)
    return model


def choose_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise UsageError(f"--device {name!r} is unknown. Choose one of: auto, cpu, cuda.")
    if name == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda: PyTorch sees no GPU. Check the driver, or use --device cpu.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def _check_every_class(labels: Iterable[str], recipe: Recipe) -> None:
    """A model that already tells classes apart needs only a partial label to keep them."""
    card, adapting = recipe.card, bool(base_model(recipe.network[0]))
    meanings = Vocabulary(card.classes, card.carcinoma_classes).meanings
    seen = {name for label in labels if adapting or len(meanings[label]) == 1 for name in meanings[label]}
    if missing := [name for name in card.classes if name not in seen]:
        remedy = "label them only carcinoma or non_carcinoma" if adapting else "take the class off the recipe's card"
        raise UsageError(
            f"Nothing to train on is labelled {', '.join(missing)}, so the model would learn never to say so. "
            f"Add such examples, hold fewer out, or {remedy}."
        )


def _labels(examples: Sequence[Example], card: Card) -> Iterator[str]:
    for example in examples:
        yield from labelled_areas(example.annotations, card) if example.annotations else [str(example.label)]


def _provenance(recipe: Recipe, training: Sequence[Example]) -> dict[str, object]:
    """What the recipe leaves unsaid. An adapted model is bound by the licence of the one it started from."""
    data = f"{len(training)} images or slides in {len({each.group for each in training})} groups."
    checksums = {fingerprint(find_one(example.path).files()) for example in training}
    found: dict[str, object] = {"training_data": data}
    if recipe.network[0].name == "encoder" and (known := find_known(Path(recipe.network[0].backbone or "").name)):
        found["licence"] = f"Of the encoder: {known.licence}"
    if base := base_model(recipe.network[0]):
        found["training_data"] = f"{data} Adapted from {base.card.name}: {base.card.training_data}"
        found |= {key: getattr(base.card, key) for key in ("licence", "description", "known_failures")}
        checksums.update(base.card.training_checksums)
    found["training_checksums"] = tuple(sorted(checksums))
    return {key: text for key, text in found.items() if key not in recipe.card.model_fields_set}
