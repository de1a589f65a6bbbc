"""A recipe's examples, checked and split before any pixel is read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wsi_engine.errors import UsageError
from wsi_training.data.labels import Example, read_labels
from wsi_training.data.split import hold_out
from wsi_training.recipe import Recipe, Source


@dataclass(frozen=True)
class Dataset:
    """One of a recipe's sources."""

    source: Source
    training: list[Example]
    held_out: list[Example]


def read_datasets(recipe: Recipe, recipe_folder: Path, data: Path | None, mpp: float | None) -> list[Dataset]:
    """A group that is held out of one source is held out of all."""
    lists = [_read(source, recipe, recipe_folder, data) for source in recipe.data]
    lists = [
        [replace(each, mpp=each.mpp or source.mpp or mpp) for each in examples]
        for source, examples in zip(recipe.data, lists, strict=True)
    ]
    held: set[str] = set()
    for source, examples in zip(recipe.data, lists, strict=True):
        held |= _held_groups(source, examples, recipe.fit.seed)
    return [
        Dataset(source, [e for e in examples if e.group not in held], [e for e in examples if e.group in held])
        for source, examples in zip(recipe.data, lists, strict=True)
    ]


def _read(source: Source, recipe: Recipe, recipe_folder: Path, data: Path | None) -> list[Example]:
    if data is None and source.labels == ".":
        raise UsageError("The recipe names no images. Give --data: a folder of class folders, or a CSV of path,label.")
    path = ((data or recipe_folder) / Path(source.labels).expanduser()).absolute()
    if not path.exists():
        raise UsageError(f"{path}: no such file or folder. Check --data, from which the recipe's `labels` paths start.")
    if source.annotations:
        annotations = recipe_folder / source.annotations
        if data and not annotations.exists():
            annotations = data / source.annotations
        return [Example(path, None, frozenset(), str(path), annotations=annotations)]
    return read_labels(path, recipe.card.classes, recipe.card.carcinoma_classes)


def _held_groups(source: Source, examples: Sequence[Example], seed: int) -> set[str]:
    if not isinstance(source.hold_out, tuple):
        return hold_out(examples, source.hold_out, seed)
    named = {name.casefold() for name in source.hold_out}
    if unknown := named - {example.group for example in examples}:
        raise UsageError(f"{source.labels}: has no group named {', '.join(sorted(unknown))}. Correct `hold_out`.")
    return named
