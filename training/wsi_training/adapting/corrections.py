"""What there is to learn from: an output folder's decisions and QuPath exports, or a labels file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from shapely.geometry.base import BaseGeometry

from wsi_engine.common.names import DECISIONS, FROM_QUPATH, SUMMARY_FILE
from wsi_engine.errors import UsageError
from wsi_engine.model import Card
from wsi_engine.outputs.decisions import read_decisions
from wsi_engine.result import load
from wsi_engine.slide.annotations import read_annotations
from wsi_engine.summary import Summary
from wsi_training.data.labels import Vocabulary, read_labels

IGNORE = "ignore"


@dataclass(frozen=True)
class Correction:
    outline: BaseGeometry | None
    """In slide pixels, unless `on_canvas`. None for all of an image."""
    classes: frozenset[str]
    """Those that are right. Empty for an area to leave alone."""
    on_canvas: bool = False


@dataclass(frozen=True)
class Case:
    """One slide or image. Where its corrections overlap, the later one holds."""

    path: Path
    """Of the image, or of the slide's folder of results."""
    group: str
    corrections: list[Correction]
    summary: Summary | None = None
    mpp: float | None = None


class Names:
    """The classes that a label stands for: the model's own in any spelling, and those of `--map`."""

    def __init__(self, card: Card, mapped: Mapping[str, str]) -> None:
        self.card, own = card, Vocabulary(card.classes, card.carcinoma_classes)
        self.meanings = dict(own.meanings)
        self.extra = [name for name in mapped if not own.find(name)]
        for name, target in mapped.items():
            if not (label := own.find(target)) and target != IGNORE:
                raise UsageError(f"--map {name}={target}: no such class. Use {', '.join(own.meanings)} or {IGNORE}.")
            self.meanings[own.find(name) or name] = own.meanings[label] if label else frozenset()
        self._all = Vocabulary(list(self.meanings))

    def classes(self, label: str, source: Path) -> frozenset[str]:
        if found := self._all.find(label):
            return self.meanings[found]
        if label.endswith("*"):  # QuPath's mark of a class to ignore
            return frozenset()
        choices = ", ".join([*self.card.classes, IGNORE])
        raise UsageError(
            f"{source}: the model has no class {label!r}. Add --map '{label}=CLASS', with one of: {choices}."
        )


def reviewed(root: Path) -> list[Summary]:
    """The results in an output folder that have decisions or an export from QuPath."""
    folders = {file.parent for name in (DECISIONS, FROM_QUPATH) for file in root.glob(f"*/{name}")}
    summaries = [load(folder).summary for folder in sorted(folders) if (folder / SUMMARY_FILE).exists()]
    if not summaries:
        raise UsageError(f"{root}: holds no decisions. Make some with `wsi-engine view`, or export them from QuPath.")
    return summaries


def from_results(summaries: list[Summary], names: Names) -> Iterator[Case]:
    healthy = frozenset(names.card.classes[: names.card.first_lesion])
    for summary in summaries:
        folder = Path(summary.output)
        corrections = _from_annotations(folder / FROM_QUPATH, names) if (folder / FROM_QUPATH).exists() else []
        corrections += [
            Correction(
                each.outline, healthy if each.kind == "dismissed" else names.classes(each.label, folder / DECISIONS)
            )
            for each in read_decisions(folder, summary)
        ]
        if corrections:
            yield Case(folder, summary.slide, corrections, summary)


def from_labels(source: Path, names: Names, mpp: float | None) -> Iterator[Case]:
    card = names.card
    for example in read_labels(source, [*card.classes, *names.extra], card.carcinoma_classes):
        if example.annotations:
            corrections = _from_annotations(example.annotations, names)
        else:
            corrections = [Correction(None, names.classes(str(example.label), source))]
        yield Case(example.path, example.group, corrections, mpp=example.mpp or mpp)


def _from_annotations(path: Path, names: Names) -> list[Correction]:
    """The engine's own regions first and then the largest, so that a person's outline, or one within another, holds."""
    annotations = sorted(read_annotations(path), key=lambda each: (not each.by_engine, -each.outline.area))
    return [
        Correction(each.outline, names.classes(each.label, path), each.on_canvas) for each in annotations if each.label
    ]
