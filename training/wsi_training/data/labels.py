"""Labelled examples, from class folders or a CSV file, checked in full before any work starts."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from wsi_engine.common.remote.address import without_secrets
from wsi_engine.common.tables import Row, group_key, read_table
from wsi_engine.errors import UsageError
from wsi_engine.slide.sources import find_sources

CARCINOMA = "carcinoma"
NON_CARCINOMA = "non_carcinoma"
SCALE_REMEDY = "Give its scale in the column mpp of a CSV, or with --mpp if all the images have the same."

_MAX_LISTED = 50
_NOT_IMAGES = {".csv", ".db", ".geojson", ".ini", ".json", ".md", ".txt", ".xml"}


@dataclass(frozen=True)
class Example:
    """An image with a label, or a slide with annotations."""

    path: Path
    label: str | None
    """A class, `carcinoma` or `non_carcinoma`, spelled as the model does. None for an annotated slide."""
    classes: frozenset[str]
    """The classes that the label allows: one, several for a partial label, none for an annotated slide."""
    group: str
    """What a split keeps together, such as a patient. The path, where no group is given."""
    mpp: float | None = None
    annotations: Path | None = None
    """A QuPath GeoJSON file."""

    @property
    def has_group(self) -> bool:
        return self.group != str(self.path)


class Vocabulary:
    """The labels that a model's classes allow, in any spelling: `In situ`, `in-situ` and `InSitu` are `in_situ`."""

    def __init__(self, classes: Sequence[str], carcinoma_classes: Sequence[str] = ()) -> None:
        self.meanings = {name: frozenset([name]) for name in classes}
        if carcinoma_classes:
            taken = {_plain(name) for name in classes}
            partial = {CARCINOMA: set(carcinoma_classes), NON_CARCINOMA: set(classes) - set(carcinoma_classes)}
            self.meanings |= {name: frozenset(some) for name, some in partial.items() if _plain(name) not in taken}

    def find(self, text: str) -> str | None:
        """The label that a text spells, unless it spells none or several."""
        if text in self.meanings:
            return text
        matches = [name for name in self.meanings if _plain(name) == _plain(text)]
        return matches[0] if len(matches) == 1 else None


def read_labels(source: Path, classes: Sequence[str], carcinoma_classes: Sequence[str] = ()) -> list[Example]:
    """Read a folder with a subfolder for each label, or a CSV of `path,label[,group,mpp,annotations]`."""
    vocabulary = Vocabulary(classes, carcinoma_classes)
    if (source / "labels.csv").is_file():  # it knows the groups and the scale, which the folders beside it do not
        source /= "labels.csv"
    return _from_folders(source, vocabulary) if source.is_dir() else _from_table(source, vocabulary)


def _from_folders(root: Path, vocabulary: Vocabulary) -> list[Example]:
    examples, unknown = [], set()
    for source in find_sources([root]):
        folder, *below = parts = source.path.relative_to(root.resolve()).parts or (root.name,)
        if source.path.suffix.lower() in _NOT_IMAGES or any(part.startswith(".") for part in parts):
            continue
        if label := below and vocabulary.find(folder):
            examples.append(Example(source.path, label, vocabulary.meanings[label], group=str(source.path)))
        else:
            unknown.add(repr(folder))
    if unknown or not examples:
        cause = f"not the folder of a label: {_listing(sorted(unknown))}" if unknown else "there are no images"
        raise UsageError(
            f"{root}: {cause}. Put every image in a subfolder named one of {', '.join(vocabulary.meanings)}, "
            "or give a CSV of path,label."
        )
    return examples


def _from_table(file: Path, vocabulary: Vocabulary) -> list[Example]:
    rows = read_table(file, required=["path"], optional=["label", "group", "mpp", "annotations"])
    if not any(row.cells["label"] or row.cells["annotations"] for row in rows):
        raise UsageError(f"{file}: no row has a label. Add a column named label (or annotations), and fill it in.")
    examples = [_example(row, vocabulary) for row in rows]
    problems: dict[str, list[str]] = defaultdict(list)
    unknown: dict[str, list[int]] = defaultdict(list)
    first_lines: dict[str, int] = {}
    for row, example in zip(rows, examples, strict=True):
        where = f"line {row.line}"
        for column, path in (("path", example.path), ("annotations", example.annotations)):
            if path and not os.path.exists(path):  # noqa: PTH110  (Path.exists raises on a name that is too long)
                problems[f"Not found, from {file.absolute().parent} (correct the path)"].append(
                    f"{without_secrets(row.cells[column])!r} ({where})"
                )
        if (first := first_lines.setdefault(os.path.realpath(example.path), row.line)) != row.line:
            problems["Listed twice (keep one row)"].append(
                f"{without_secrets(row.cells['path'])!r} (lines {first} and {row.line})"
            )
        if bool(row.cells["label"]) == bool(example.annotations):
            problems["Needs either a label or an annotations file"].append(where)
        elif not example.annotations and example.label is None:
            unknown[without_secrets(row.cells["label"])].append(row.line)
    for text, lines in unknown.items():
        others = f" and {len(lines) - 1} more" if len(lines) > 1 else ""
        problems[f"Unknown label (use {', '.join(vocabulary.meanings)})"].append(f"{text!r} (line {lines[0]}{others})")
    if problems:
        raise UsageError(f"{file}: " + " ".join(f"{kind}: {_listing(items)}." for kind, items in problems.items()))
    return examples


def _example(row: Row, vocabulary: Vocabulary) -> Example:
    path, label = row.path(), vocabulary.find(row.cells["label"])
    return Example(
        path=path,
        label=label,
        classes=vocabulary.meanings[label] if label else frozenset(),
        # Two spellings of one patient would put them on both sides of a split.
        group=group_key(row.cells["group"]) or str(path),
        mpp=row.mpp(),
        annotations=row.path("annotations") if row.cells["annotations"] else None,
    )


def _plain(text: str) -> str:
    """Text without case, spaces, underscores or the hyphens between its words."""
    text = unicodedata.normalize("NFKC", text).casefold().strip()
    return "".join(c for c in text[:-1] if not c.isspace() and unicodedata.category(c) not in ("Pc", "Pd")) + text[-1:]


def _listing(items: Sequence[str]) -> str:
    more = f", and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return ", ".join(items[:_MAX_LISTED]) + more
