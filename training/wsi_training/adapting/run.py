"""From corrections to a new model folder: read, measure on held-out corrections, fit, and write."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from wsi_engine.common.files import UNREADABLE
from wsi_engine.common.names import OWNER_FILE, RESULTS_MARK
from wsi_engine.errors import ModelError, UsageError, explain
from wsi_engine.model import Card, Model, load_model
from wsi_engine.model.folder import bundled_names, new_folder
from wsi_engine.options import Options
from wsi_engine.outputs.words import class_name
from wsi_engine.slide.fingerprint import fingerprint
from wsi_engine.slide.sources import find_one
from wsi_engine.storage.output_folder import check_results
from wsi_engine.summary import Summary
from wsi_training.adapting.corrections import Case, Names, from_labels, from_results, reviewed
from wsi_training.adapting.fit import Lesson, fit, is_right, lesson
from wsi_training.adapting.head import Head, Weights, predict
from wsi_training.adapting.samples import Sample, read_samples
from wsi_training.progress import stage

LESSONS_FILE = "corrections.npz"
"""In an adapted model's folder: the features of all that it was taught, from which the next round goes on."""
MAX_CORRECTIONS = 5000
_MODELS = Path("models")
_FOLDS = 5


@dataclass(frozen=True)
class HeldOut:
    """How many corrections the parent gets right, and how many a layer does that was fitted without them."""

    count: int
    before: int
    after: int
    changed: int
    """How many went from wrong to right, or back."""
    by_group: bool


def adapt(
    source: Path, model: str | None, output: Path | None, mapped: Mapping[str, str], mpp: float | None
) -> tuple[Path, list[str]]:
    """Give the new model's folder, and sentences on how it did."""
    is_results = any((source / mark).exists() for mark in (RESULTS_MARK, OWNER_FILE)) or any(
        source.glob(f"*/{RESULTS_MARK}")
    )
    summaries = reviewed(check_results(source)) if is_results else []
    parent = load_model(model) if model else _model_of(summaries)
    card = parent.card
    if not card.classes:
        raise ModelError(f"{card.name}: gives {card.output}, not classes. Give --model a classifier or a map.")
    names = Names(card, mapped)
    cases = list(from_results(summaries, names) if is_results else from_labels(source, names, mpp))
    given = sum(bool(each.classes) for case in cases for each in case.corrections)
    if given > MAX_CORRECTIONS:
        raise UsageError(
            f"{source}: holds over {MAX_CORRECTIONS:,} corrections. For so many, use `wsi-engine train adapt`."
        )
    name = f"{Path(card.name).name.partition('-adapted')[0]}-adapted"
    output = output or next(path for number in count(1) if not (path := _MODELS / f"{name}-{number}").exists())

    with new_folder(output) as trial, tempfile.TemporaryDirectory() as scratch:
        head, earlier = Head(parent, Path(scratch)), _load_lessons(parent)
        samples = _read(cases, head, card)
        corrected = [each for each in samples if each.allowed is not None]
        if not corrected:
            raise UsageError(f"{source}: holds no correction that lies on tissue. Make some with `wsi-engine view`.")
        # A case's present corrections replace its earlier ones, so one that was undone is no longer taught.
        renewed, known = {each.case for each in samples}, {each.id for each in earlier}
        kept = [each for each in earlier if each.case not in renewed]
        lessons = {each.id: lesson(each, head.weights, card) for each in samples}
        held_out = _hold_out(
            [each for each in corrected if each.id not in known], [*kept, *lessons.values()], head.weights, card
        )
        weights = fit([*kept, *lessons.values()], head.weights)
        total = sum(each.id != each.case for each in kept) + len(corrected)
        checksums = tuple(sorted({*card.training_checksums, *filter(None, map(_checksum, cases))}))
        trained = card.model_copy(update={"training_checksums": checksums})
        head.save(weights, _card(trained, output.resolve().name, total, held_out), trial)
        _save_lessons([*kept, *lessons.values()], trial / LESSONS_FILE)

    before, after = (sum(is_right(each, layer, card) for each in corrected) for layer in (head.weights, weights))
    lines = [f"Corrections: {len(corrected)}, and {total - len(corrected)} of earlier rounds."]
    if given > len(corrected):
        lines.append(f"Left out, since they hold no tissue of their own: {given - len(corrected)}.")
    lines.append(f"Right on those it was fitted to: {before} before, {after} after, of {len(corrected)}.")
    lines += _side_effects([each for each in samples if each.allowed is None], head.weights, weights, card)
    return output, [*lines, *_verdict(held_out, corrected)]


def _model_of(summaries: Sequence[Summary]) -> Model:
    """The one that made these results, if it is bundled or lies in `models/`. Without results, the default one."""
    if not summaries:
        return load_model(str(Options.model))
    made = {each.model.sha256: each.model.name for each in summaries}
    name = summaries[0].model.name
    for place in (name if name in bundled_names() else None, _MODELS / name):
        if place and (isinstance(place, str) or place.is_dir()) and [(model := load_model(place)).sha256] == list(made):
            return model
    raise UsageError(f"These results are of {', '.join(made.values())}. Give --model the folder of the model to adapt.")


def _read(cases: Sequence[Case], head: Head, card: Card) -> list[Sample]:
    samples: list[Sample] = []
    others = int(np.clip(24 // max(len(cases), 1), 1, 8))  # so that many slides take little longer than a few
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads, stage("Reading") as report:
        for done, found in enumerate(threads.map(lambda case: read_samples(case, head, card, others), cases), start=1):
            samples += found
            report(done, len(cases), "")
    return samples


def _hold_out(new: Sequence[Sample], lessons: Sequence[Lesson], parent: Weights, card: Card) -> HeldOut | None:
    """Cross-validation over the corrections that the parent never saw: by slide or patient, if there are several."""
    by_group = len({each.group for each in new}) > 1
    keys = np.unique([each.group if by_group else each.id for each in new], return_inverse=True)[1]
    if len(set(keys)) < 2:
        return None
    before, after = np.array([is_right(each, parent, card) for each in new]), np.zeros(len(new), bool)
    for fold in np.unique(keys % _FOLDS):
        held = [each for each, key in zip(new, keys, strict=True) if key % _FOLDS == fold]
        unseen = {each.id for each in held} | {each.case for each in held if by_group}
        weights = fit([each for each in lessons if each.id not in unseen], parent)
        after[keys % _FOLDS == fold] = [is_right(each, weights, card) for each in held]
    return HeldOut(len(new), int(before.sum()), int(after.sum()), int((before != after).sum()), by_group)


def _side_effects(uncorrected: Sequence[Sample], parent: Weights, weights: Weights, card: Card) -> list[str]:
    """A sentence for each class that loses much of the tissue that nobody corrected."""
    if not uncorrected:
        return []
    features = np.concatenate([each.features for each in uncorrected])
    before, after = (predict(features, layer).argmax(axis=1) for layer in (parent, weights))
    lost = {card.classes[at]: (after[before == at] != at).mean() for at in np.unique(before)}
    return [
        f"Of the uncorrected tissue that was read, {share:.0%} of what was {class_name(name)} no longer is."
        for name, share in lost.items()
        if share > 0.1
    ]


def _verdict(held_out: HeldOut | None, corrected: Sequence[Sample]) -> list[str]:
    if held_out is None:
        return ["Whether the new model is better is not known: that takes two or more corrections that are new to it."]
    before, after = held_out.before, held_out.after
    lines = [f"Right on held-out corrections: {before} before, {after} after, of {held_out.count}."]
    if after <= before:
        lines.append(
            f"The new model is {'worse' if after < before else 'no better'} on them. Add corrections, or keep the old."
        )
    elif (after - before) ** 2 < 3 * held_out.changed:  # McNemar's test, at about 5% on one side
        lines.append("A gain as small as that may be chance. Add corrections before you rely on the new model.")
    if not held_out.by_group:
        lines.append("All are of one slide or patient, so they say little about others.")
    if len({np.asarray(each.allowed).tobytes() for each in corrected}) == 1:
        lines.append("All have one label, so they cannot show what was lost on other classes. Add some of those.")
    return lines


def _checksum(case: Case) -> str | None:
    if case.summary:
        return case.summary.file.fingerprint if case.summary.file else None
    return fingerprint(find_one(case.path).files())


def _card(parent: Card, name: str, corrections: int, held_out: HeldOut | None) -> Card:
    """The parent's accuracy is left out, since it was measured on another model."""
    accuracy = {}
    if held_out:
        test = f"Corrections, held out {'by slide or patient' if held_out.by_group else 'on one slide or patient'}"
        accuracy = {
            f"{test}: right before adapting, of {held_out.count}": held_out.before,
            f"{test}: right after adapting, of {held_out.count}": held_out.after,
        }
    rounds = " Then its last layer was fitted to "
    data = f"{parent.training_data.partition(rounds)[0]}{rounds}{corrections} corrections."
    return parent.model_copy(
        update={"name": name, "training_data": data, "accuracy": {key: float(value) for key, value in accuracy.items()}}
    )


def _save_lessons(lessons: Sequence[Lesson], path: Path) -> None:
    rows = {
        name: np.concatenate([getattr(each, name) for each in lessons]) for name in ("features", "targets", "weights")
    }
    names = [(each.case, each.id) for each in lessons]
    rows["penalties"] = np.array([each.penalty for each in lessons])
    np.savez_compressed(path, allow_pickle=False, names=names, sizes=[len(each.weights) for each in lessons], **rows)


def _load_lessons(model: Model) -> list[Lesson]:
    path = model.folder / LESSONS_FILE
    if not path.exists():
        return []
    try:
        with np.load(path) as saved:
            rows = (np.split(saved[name], saved["sizes"].cumsum()[:-1]) for name in ("features", "targets", "weights"))
            return [
                Lesson(*names, *arrays)
                for names, *arrays in zip(saved["names"].tolist(), *rows, saved["penalties"], strict=True)
            ]
    except UNREADABLE as error:
        raise ModelError(f"{path}: cannot be read ({explain(error)}). Copy the whole model folder again.") from error
