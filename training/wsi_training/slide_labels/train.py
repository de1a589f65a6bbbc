"""From a table of slide labels to a model folder: check, embed, fit on folds, measure, write."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import torch

from wsi_engine.common.arrays import Floats, Indices
from wsi_engine.common.tables import read_table
from wsi_engine.errors import UsageError
from wsi_engine.model import Card, Model
from wsi_engine.model.card import Head
from wsi_engine.model.embedding import Embedding
from wsi_engine.model.encoders.cache import DEFAULT_MPP, find_cached, load_encoder
from wsi_engine.model.folder import link_graph, new_folder, write_card
from wsi_engine.model.head import HeadWeights
from wsi_engine.options import Options, StainMethod
from wsi_engine.storage.feature_files import FeatureFile, is_feature_file
from wsi_training.data.labels import Example, Vocabulary, read_labels
from wsi_training.data.split import make_folds
from wsi_training.evaluation.results import Evaluation
from wsi_training.progress import say, stage
from wsi_training.slide_labels.bags import Bags, common_embedding, embed_slides
from wsi_training.slide_labels.fit import baseline, fit_head, for_raw_features
from wsi_training.slide_labels.measure import OutOfFold

_MAX_CLASSES = 100


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The flags of `wsi-engine train slide-labels`."""

    encoder: str | None = None
    tile_px: int | None = None
    tile_mpp: float | None = None
    features: Path | None = None
    mpp: float | None = None
    positive: Sequence[str] = ()
    sensitivity: float | None = None
    folds: int = 10
    """The model is the folds' heads, and with ten each has learnt from nine tenths of the patients."""
    epochs: int | None = None


def train_slide_labels(table: Path, output: Path, choices: Choices, device: torch.device) -> tuple[Model, Evaluation]:
    """The model is the mean of the folds' heads, so each of them has been measured on patients that it never saw."""
    if choices.sensitivity is not None and not 0 < choices.sensitivity <= 1:
        raise UsageError(f"--sensitivity {choices.sensitivity:g} is out of range. Give a share, such as 0.95.")
    table = table / "labels.csv" if table.is_dir() else table
    rows = read_table(table, required=["path", "label"], optional=["group"])
    classes, positive = _classes(table, [row.cells["label"] for row in rows], choices.positive)
    examples = read_labels(table, classes)
    folds = _folds(table, examples, classes, choices.folds)
    truth = np.array([classes.index(str(example.label)) for example in examples])
    with new_folder(output) as trial:
        files, embedding, encoder = _features(examples, choices, output)
        bags = Bags.of(files, trial / "tiles")
        weights, predicted, linear = _cross_validate(bags, truth, folds, device, choices.epochs)
        del bags
        (trial / "tiles").unlink()
        head = Head(classes=classes, positive=positive, embedding=embedding, has_encoder=encoder is not None)
        measured = OutOfFold(examples, folds, predicted, linear)
        if choices.sensitivity:
            head = head.model_copy(update={"threshold": measured.threshold(head, choices.sensitivity)})
        card = _card(output.resolve().name, head, encoder, examples, files)
        evaluation = measured.evaluation(card, choices.sensitivity)
        if encoder:
            link_graph(encoder, trial)
        weights.save(trial)
        model = write_card(trial, card.model_copy(update={"accuracy": measured.figures(evaluation)}))
        evaluation = evaluation.model_copy(update={"model_sha256": model.sha256})
        measured.write(trial, rows, evaluation)
    return replace(model, folder=output.resolve()), evaluation


def _classes(table: Path, labels: Sequence[str], asked: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The classes, as the table first spells them and with the positive ones last; and those."""
    counts = Counter[str]()
    for text, count in Counter(filter(None, labels)).items():
        if len(text) > 100 or not text.isprintable():
            raise UsageError(f"{table}: the label {text[:40]!r} is too long, or not printable. Shorten it.")
        counts[Vocabulary(list(counts)).find(text) or text] += count
        if len(counts) > _MAX_CLASSES:
            raise UsageError(f"{table}: has more than {_MAX_CLASSES} labels. Give classes, not numbers or names.")
    if len(counts) < 2:
        raise UsageError(f"{table}: has fewer than two different labels. Add slides of another class.")
    vocabulary, positive = Vocabulary(list(counts)), []
    for text in (part for each in asked for part in ([each] if vocabulary.find(each) else each.split(","))):
        if not (name := vocabulary.find(text.strip())):
            raise UsageError(f"--positive {text!r} is not among the labels. Choose from: {', '.join(counts)}.")
        positive.append(name)
    positive = list(dict.fromkeys(positive)) or [min(sorted(counts, reverse=True), key=counts.__getitem__)]
    if len(positive) == len(counts):
        raise UsageError("--positive names every class. Leave out at least one.")
    return (*sorted(counts.keys() - positive), *positive), tuple(positive)


def _folds(table: Path, examples: Sequence[Example], classes: Sequence[str], count: int) -> Indices:
    """Each example's fold, from 0. A patient's slides share one."""
    commonest = max(Counter(example.label for example in examples).values())
    everyone = {example.group for example in examples}
    count = min(count, len(everyone), commonest)
    dealt = [groups for groups in make_folds(examples, count, seed=0) if groups] if count > 1 else [everyone]
    fold_of = {group: fold for fold, groups in enumerate(dealt) for group in groups}
    for name in classes:
        if len({fold_of[example.group] for example in examples if example.label == name}) < 2:
            raise UsageError(
                f"{table}: too few patients are labelled {name} to train on some and measure on others. "
                "Add patients, or merge the class with another."
            )
    return np.array([fold_of[example.group] for example in examples])


def _features(
    examples: Sequence[Example], choices: Choices, output: Path
) -> tuple[list[list[FeatureFile]], Embedding, Model | None]:
    """Each example's files, how they were made, and the encoder that makes more of them, if it can be had."""
    files = {each: [FeatureFile.open(each.path)] for each in examples if is_feature_file(each.path)}
    slides = [each for each in examples if each not in files]
    stated = common_embedding([own[0] for own in files.values()]) if files else None
    name: str | Path | None = choices.encoder
    if not name and stated and stated.encoder_sha256 and (cached := find_cached(stated.encoder_sha256)):
        name = cached.folder
    if not name and (slides or choices.tile_px or choices.tile_mpp):
        cause = f"{slides[0].path}: is no .h5 file of features" if slides else "--tile and --tile-mpp need an encoder"
        raise UsageError(f"{cause}. Name one with --encoder, such as phikon-v2.")
    encoder = None
    if name:
        tile_px, mpp = (stated.tile_px, stated.mpp) if stated else (None, None)
        encoder = load_encoder(name, choices.tile_px or tile_px, choices.tile_mpp or mpp)
        if stated and stated.stain:
            encoder = replace(encoder, card=encoder.card.with_options(Options(stain=cast(StainMethod, stated.stain))))
        made = encoder.card.embedding(encoder.graph_sha256)
        if stated and (differences := list(stated.differences(made))):
            raise UsageError(
                f"The .h5 files were made with {'; '.join(differences)} as --encoder gives. "
                "Name the encoder that made them, leave it out, or embed the slides again."
            )
        if stated and not (stated.encoder and stated.tile_px and stated.mpp):
            say(
                f"The files do not say all of how they were made. They are taken to be of {made.encoder}, "
                f"with tiles of {made.tile_px} px at {made.mpp:g} um/px. If not, give --tile and --tile-mpp."
            )
        stated = made
        if slides:
            folder = choices.features or Path(f"{output.resolve()}-features")
            files |= embed_slides(slides, encoder, folder, choices.mpp)
    assert stated
    if empty := [str(each.path) for each in examples if not any(file.tiles for file in files[each])]:
        raise UsageError(f"{', '.join(empty[:10])}: no tissue was found. Remove such rows from the table.")
    return [files[each] for each in examples], stated, encoder


def _cross_validate(
    bags: Bags, truth: Indices, folds: Indices, device: torch.device, epochs: int | None
) -> tuple[HeadWeights, Floats, Floats]:
    """The heads of all folds; and each slide's probabilities by the head, and the baseline, that never saw it."""
    predicted, linear = np.empty((2, len(truth), truth.max() + 1), np.float32)
    heads, sizes = [], bags.sizes
    with stage("Folds") as report:
        for fold in range(folds.max() + 1):
            chosen, others = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
            head = fit_head(bags, chosen, truth, device, epochs, seed=fold)
            predicted[others] = [head.attend(sizes[bag], partial(bags.read, bag))[0] for bag in others.tolist()]
            linear[others] = baseline(bags, chosen, truth, others)
            heads.append(for_raw_features(head, bags))
            report(fold + 1, folds.max() + 1, "")
    return HeadWeights.joined(heads), predicted, linear


def _card(
    name: str, head: Head, encoder: Model | None, examples: Sequence[Example], files: Sequence[Sequence[FeatureFile]]
) -> Card:
    embedding, groups = head.embedding, len({example.group for example in examples})
    counts = ", ".join(f"{count} {label}" for label, count in Counter(each.label for each in examples).items())
    own = {
        "name": name,
        "description": f"Attention over the features of {embedding.encoder or 'an encoder that was not named'}.",
        "head": head,
        "training_data": f"{len(examples)} slides in {groups} groups, with slide labels only: {counts}.",
        "training_checksums": sorted({file.checksum for bag in files for file in bag}),
    }
    if encoder:
        return Card.model_validate(dict(encoder.card) | own | {"licence": f"Of the encoder: {encoder.card.licence}"})
    side_px = embedding.tile_px or 224  # a card needs a tile, though without an encoder none is ever read
    tile = {"tile_width_px": side_px, "tile_height_px": side_px, "mpp": embedding.mpp or DEFAULT_MPP}
    stain = {"method": embedding.stain or "none"}
    return Card.model_validate(own | tile | {"output": "features", "features": embedding.features, "stain": stain})
