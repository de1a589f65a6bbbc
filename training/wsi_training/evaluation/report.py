"""`evaluation.json`, and one page that needs no other file."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from wsi_engine.common.arrays import Floats, Pixels
from wsi_engine.common.files import write_text
from wsi_engine.errors import UsageError, explain
from wsi_engine.outputs.pages.rendering import render
from wsi_training.data.labels import CARCINOMA, NON_CARCINOMA
from wsi_training.evaluation import figures
from wsi_training.evaluation.metrics import FEWEST_GROUPS
from wsi_training.evaluation.results import Evaluation, TaskResult

JSON_FILE = "evaluation.json"
PAGE_FILE = "report.html"

_MAX_LISTED = 200
_FEWEST_POINTS, _MOST_POINTS = 5, 1000
_SERIES_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#56b4e9", "#e69f00", "#000000")
_PARTIAL_COLOURS = {CARCINOMA: "#8c2d04", NON_CARCINOMA: "#7a8794"}


@dataclass(frozen=True)
class Curves:
    """What was measured while training."""

    step: Sequence[float]
    panels: Mapping[str, Mapping[str, Sequence[float]]]
    """By title, then by the name of each line: a value for each step, NaN where none was measured."""
    step_name: str = "epoch"


@dataclass(frozen=True)
class Features:
    """What the network's last hidden layer makes of some tiles: a row and a label for each."""

    values: Floats
    labels: Sequence[str]


@dataclass(frozen=True)
class Activations:
    """One tile, and the first layer's response as channels x height x width."""

    tile: Pixels
    maps: Floats


@dataclass(frozen=True)
class _Panel:
    title: str
    legend: Mapping[str, str]
    picture: str


def prepare_folder(folder: Path) -> None:
    """Make sure, before the work, that a report can be written here and would replace only an earlier one."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / PAGE_FILE).exists() and not (folder / JSON_FILE).exists():
            raise UsageError(f"{folder / PAGE_FILE}: is not an evaluation's. Choose another folder with --output.")
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"{folder}: {explain(error)}. Choose another folder with --output.") from error


def write_report(
    folder: Path,
    evaluation: Evaluation,
    curves: Curves | None = None,
    features: Features | None = None,
    activations: Activations | None = None,
) -> Path:
    """Write both files, and give the page's path. Training adds the last three arguments."""
    prepare_folder(folder)
    write_text(folder / JSON_FILE, evaluation.to_json(indent=1) + "\n")
    joined = {name: _PARTIAL_COLOURS[CARCINOMA] for result in evaluation.results for name in result.rankings}
    colours = joined | _PARTIAL_COLOURS | evaluation.colours
    # With two classes, the positive one against the rest is the same comparison again.
    results = [each for each in evaluation.results if each.task != "positive" or len(evaluation.classes) > 2]
    mistakes = [image for image in evaluation.images if image.label and image.correct is False]
    context = {
        "evaluation": evaluation,
        "colours": colours,
        "sections": [_section(result, colours) for result in results],
        "mistakes": sorted(mistakes, key=lambda image: -image.probabilities[str(image.label)]),
        "panels": curves and [_line_panel(curves, title) for title in curves.panels],
        "step_name": curves and curves.step_name,
        "tsne": features and _tsne_panel(features, colours),
        "tile": activations and figures.picture(activations.tile, 300),
        "maps": activations and figures.activation_pictures(activations.maps),
        # Not commonpath, which refuses images on two drives.
        "shared_path": os.path.commonprefix([image.path for image in evaluation.images]).rfind(os.sep) + 1,  # noqa: RUF071
        "fewest_groups": FEWEST_GROUPS,
        "max_listed": _MAX_LISTED,
    }
    write_text(folder / PAGE_FILE, render("page", context, __package__))
    return folder / PAGE_FILE


def _section(result: TaskResult, colours: Mapping[str, str]) -> dict[str, object]:
    rankings, lines = result.rankings.values(), [colours[name] for name in result.rankings]
    return {
        "result": result,
        "roc": lines and figures.roc_plot([each.roc for each in rankings], lines),
        "precision_recall": lines
        and figures.precision_recall_plot([each.precision_recall for each in rankings], lines),
    }


def _line_panel(curves: Curves, title: str) -> _Panel:
    lines = curves.panels[title]
    # A line keeps its colour from panel to panel.
    names = dict.fromkeys(name for panel in curves.panels.values() for name in panel)
    colours = dict(zip(names, cycle(_SERIES_COLOURS)))
    legend = {name: colours[name] for name in lines}
    return _Panel(title, legend, figures.line_plot(curves.step, list(lines.values()), list(legend.values())))


def _tsne_panel(features: Features, colours: Mapping[str, str]) -> _Panel | None:
    """None where there are too few tiles, or too little difference between them, to lay out."""
    usable = np.flatnonzero(np.isfinite(features.values).all(axis=1))
    chosen = np.random.default_rng(0).permutation(usable)[:_MOST_POINTS]
    if len(np.unique(features.values[chosen], axis=0)) < _FEWEST_POINTS:
        return None
    labels = [features.labels[index] for index in chosen]
    legend = {name: colour for name, colour in colours.items() if name in labels}
    picture = figures.tsne_plot(features.values[chosen], [legend[label] for label in labels])
    return _Panel(f"t-SNE of the features of {len(chosen)} tiles", legend, picture)
