"""The content of `evaluation.json`."""

import json
from typing import Literal

from pydantic import Field

from wsi_engine.common.records import Strict
from wsi_engine.options import Fusion, StainMethod
from wsi_engine.summary import Status, Text

Level = Literal["image", "tile"]
Task = Literal["classes", "carcinoma"]
"""The model's own classes, or carcinoma against everything else."""


class Estimate(Strict):
    value: float | None
    """None where the data leave it undefined, as for the sensitivity of a class with no examples."""
    interval: tuple[float, float] | None = None
    """95%, by resampling whole groups."""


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
    """Empty for tiles."""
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


class Settings(Strict):
    stain: StainMethod
    overlap: float
    fusion: Fusion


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
    images: list[ImageResult]

    @property
    def unanswered(self) -> list[ImageResult]:
        return [image for image in self.images if image.status != "ok"]

    def to_json(self, indent: int | None = None) -> str:
        return json.dumps(self.model_dump(), indent=indent, allow_nan=False)

    def find(self, level: Level, task: Task) -> TaskResult | None:
        """None where the labels or the model's classes allow no such comparison."""
        return next((result for result in self.results if (result.level, result.task) == (level, task)), None)

    def estimates(self) -> dict[str, Estimate]:
        """The main figures, under names that say what they are."""
        found: dict[str, Estimate] = {}
        for result in self.results:
            if result.task == "classes":
                figures = {"accuracy": result.scores.accuracy, "balanced accuracy": result.scores.balanced_accuracy}
            else:
                name, carcinoma = list(result.scores.classes.items())[1]
                figures = {
                    "two-class accuracy": result.scores.accuracy,
                    "carcinoma sensitivity": carcinoma.sensitivity,
                    "carcinoma specificity": carcinoma.specificity,
                }
                if name in result.rankings:
                    figures["carcinoma AUC"] = result.rankings[name].roc_auc
            found |= {f"{result.level} {name}": figure for name, figure in figures.items() if figure.value is not None}
        return found

    def headline(self) -> dict[str, float]:
        """The main figures as a model's card holds them."""
        return {name: round(figure.value, 4) for name, figure in self.estimates().items() if figure.value is not None}
