"""The content of `evaluation.json`."""

import json
from collections.abc import Iterable
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PrivateAttr

from wsi_engine.common.records import Strict
from wsi_engine.options import Fusion, StainMethod
from wsi_engine.summary import Status, Text

Level = Literal["image", "tile"]
Task = Literal["classes", "carcinoma", "positive"]
"""The model's own classes; or carcinoma, or a slide-level model's positive classes, against everything else."""


class Estimate(Strict):
    value: float | None
    """None where the data leave it undefined, as for the sensitivity of a class with no examples."""
    interval: tuple[float, float] | None = None
    """95%, by resampling whole groups."""
    _resampled: NDArray[np.float64] = PrivateAttr(default_factory=lambda: np.empty(0))
    """The figure in each resample, which a paired comparison needs. It is not written."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Estimate) and dict(self) == dict(other)


class Ranking(Strict):
    """How well one class's probability sets it apart from the rest. Each curve is its x values and its y values."""

    roc_auc: Estimate
    average_precision: Estimate
    roc: tuple[list[float], list[float]]
    precision_recall: tuple[list[float], list[float]]


class ClassScores(Strict):
    count: int
    sensitivity: Estimate
    specificity: Estimate
    precision: Estimate
    f1: Estimate


class Scores(Strict):
    """One way of answering, against the truth."""

    count: int
    groups: int
    accuracy: Estimate
    balanced_accuracy: Estimate
    kappa: Estimate
    classes: dict[str, ClassScores]
    confusion: list[list[int]]
    """A row for each true class; a column for each answer, and a last one for no answer."""


class TaskResult(Strict):
    level: Level
    task: Task
    scores: Scores
    """For images, under the evaluation's own vote; for tiles, by the most probable class."""
    by_vote: dict[Fusion, Scores]
    """Empty for tiles, for stored results, and for a model whose tiles do not vote."""
    rankings: dict[str, Ranking]


class ImageResult(Strict):
    path: Text
    group: Text
    truth: str | None
    """None for an annotated slide, which is judged by its tiles."""
    status: Status
    error: Text | None = None
    label: str | None = None
    correct: bool | None
    votes: dict[Fusion, str] = Field(default_factory=dict)
    probabilities: dict[str, float] = Field(default_factory=dict)
    score: float | None = None
    tiles_judged: int = 0
    in_training_data: bool = False


class Settings(Strict):
    stain: StainMethod
    overlap: float
    fusion: Fusion


class Pair(Strict):
    own: Estimate
    other: Estimate
    difference: Estimate
    """The first less the second. Both see the same resamples, so its interval is a paired one."""


class Comparison(Strict):
    """With another model, on the `count` images that both answered."""

    model: str
    model_sha256: str
    count: int
    figures: dict[str, Pair]


class Threshold(Strict):
    """The score from which a slide is called positive, if a sensitivity is `wanted`, and what that gives."""

    wanted: float
    score: float
    sensitivity: Estimate
    specificity: Estimate


class Evaluation(Strict):
    format_version: Literal[1] = 1
    engine_version: str
    model: str
    model_sha256: str
    training_data: str
    classes: tuple[str, ...]
    colours: dict[str, str]
    """Of each class, as in a run's outputs."""
    settings: Settings
    caveats: list[str]
    """What a reader must know before quoting a figure."""
    results: list[TaskResult]
    comparison: Comparison | None = None
    thresholds: list[Threshold] = Field(default_factory=list)
    images: list[ImageResult]

    @property
    def not_a_test(self) -> str | None:
        """What must stand before every figure, if the model has seen some of the images."""
        return not_a_test(self.images)

    @property
    def unanswered(self) -> list[ImageResult]:
        return [image for image in self.images if image.status != "ok"]

    def to_json(self, indent: int | None = None) -> str:
        return json.dumps(self.model_dump(), indent=indent, allow_nan=False)

    def find(self, level: Level, task: Task) -> TaskResult | None:
        """None where the labels or the model's classes allow no such comparison."""
        return next((result for result in self.results if (result.level, result.task) == (level, task)), None)

    def estimates(self) -> dict[str, Estimate]:
        return main_figures(self.results)

    def headline(self) -> dict[str, float]:
        """The main figures as a model's card holds them."""
        return {name: round(figure.value, 4) for name, figure in self.estimates().items() if figure.value is not None}


def not_a_test(images: list[ImageResult]) -> str | None:
    if not (known := sum(image.in_training_data for image in images)):
        return None
    return (
        f"This is not a test: the model was trained on {known} of these {len(images)} images. "
        "Figures on its own training data say nothing of how it does on new patients."
    )


def main_figures(results: Iterable[TaskResult]) -> dict[str, Estimate]:
    """Under names that say what they are."""
    found: dict[str, Estimate] = {}
    for result in results:
        if result.task == "classes":
            figures = {"accuracy": result.scores.accuracy, "balanced accuracy": result.scores.balanced_accuracy}
        else:
            name, sought = list(result.scores.classes.items())[1]
            figures = {"two-class accuracy": result.scores.accuracy} if result.task == "carcinoma" else {}
            figures |= {f"{name} sensitivity": sought.sensitivity, f"{name} specificity": sought.specificity}
            if name in result.rankings:
                figures[f"{name} AUC"] = result.rankings[name].roc_auc
        found |= {f"{result.level} {name}": figure for name, figure in figures.items() if figure.value is not None}
    return found
