"""From what the engine said of each example to the figures of each task."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import get_args

import numpy as np

from wsi_engine.common.arrays import Floats, Indices, top_class
from wsi_engine.options import Fusion
from wsi_engine.summary import ModelSummary
from wsi_training.data.labels import CARCINOMA, NON_CARCINOMA, Vocabulary
from wsi_training.evaluation.metrics import score_answers, score_ranking
from wsi_training.evaluation.results import ImageResult, Ranking, Scores, Task, TaskResult


@dataclass(frozen=True)
class Outcome:
    """One example after the engine has run on it."""

    image: ImageResult
    tile_truths: list[str]
    """The label of each tile whose label is known."""
    tile_probabilities: Floats
    """A row for each of those tiles."""


@dataclass(frozen=True)
class _Question:
    """A task, as a partition of the model's classes."""

    task: Task
    names: Sequence[str]
    of_class: Indices
    """For each of the model's classes, its index in `names`."""
    of_label: dict[str, int]
    """The same for each label that settles the question; `carcinoma` does not say which class."""

    def truths(self, labels: Sequence[str | None]) -> Indices:
        return np.array([self.of_label.get(label or "", -1) for label in labels], np.int64)

    def rankings(self, truth: Indices, probabilities: Floats, groups: Indices) -> dict[str, Ranking]:
        found = {
            name: score_ranking(truth == index, probabilities[:, self.of_class == index].sum(axis=1), groups)
            for index, name in enumerate(self.names)
            if self.task == "classes" or index == 1
        }
        return {name: ranking for name, ranking in found.items() if ranking}


def judge(outcomes: Sequence[Outcome], model: ModelSummary) -> list[TaskResult]:
    """Every comparison that the labels allow, images before tiles."""
    groups = np.unique([outcome.image.group for outcome in outcomes], return_inverse=True)[1]
    images = [outcome.image for outcome in outcomes]
    questions = list(_questions(model))
    results = [_judge_images(question, images, groups, model) for question in questions]
    results += [_judge_tiles(question, outcomes, groups) for question in questions]
    return [result for result in results if result]


def _questions(model: ModelSummary) -> Iterator[_Question]:
    classes = model.labels
    partitions: dict[Task, tuple[Sequence[str], Indices]] = {"classes": (classes, np.arange(len(classes)))}
    alarming = np.array([name in model.alarming for name in classes], np.int64)
    if model.carcinoma_classes:
        partitions["carcinoma"] = (NON_CARCINOMA, CARCINOMA), alarming
    if model.head:
        partitions["positive"] = [" or ".join(compress(classes, alarming == side)) for side in (0, 1)], alarming
    meanings = Vocabulary(classes, model.carcinoma_classes).meanings
    for task, (names, of_class) in partitions.items():
        allowed = {label: {int(of_class[classes.index(c)]) for c in some} for label, some in meanings.items()}
        yield _Question(task, names, of_class, {label: min(some) for label, some in allowed.items() if len(some) == 1})


def _judge_images(
    question: _Question, images: Sequence[ImageResult], groups: Indices, model: ModelSummary
) -> TaskResult | None:
    truth = question.truths([image.truth for image in images])
    known = truth >= 0
    if not any(image.status == "ok" for image in compress(images, known)):
        return None
    images, truth, groups = list(compress(images, known)), truth[known], groups[known]

    def scores(labels: Sequence[str | None]) -> Scores:
        answers = question.truths(labels)
        return score_answers(truth, np.where(answers < 0, len(question.names), answers), groups, question.names)

    votes = get_args(Fusion) if any(image.votes for image in images) else ()
    by_vote = {vote: scores([image.votes.get(vote) for image in images]) for vote in votes}
    answered = np.array([image.status == "ok" for image in images])
    rows = np.array([[image.probabilities[name] for name in model.labels] for image in compress(images, answered)])
    if model.output == "map" and question.task == "carcinoma":
        # A map's probabilities are those of its lesion cells, however few. Its score also weighs how many there are.
        rows = np.zeros_like(rows)
        rows[:, -1] = [image.score for image in compress(images, answered)]
    rankings = question.rankings(truth[answered], rows, groups[answered])
    own = scores([image.label for image in images])
    return TaskResult(level="image", task=question.task, scores=own, by_vote=by_vote, rankings=rankings)


def _judge_tiles(question: _Question, outcomes: Sequence[Outcome], groups: Indices) -> TaskResult | None:
    truth = question.truths([label for outcome in outcomes for label in outcome.tile_truths])
    known = truth >= 0
    if not known.any():
        return None
    truth, groups = truth[known], np.repeat(groups, [len(outcome.tile_truths) for outcome in outcomes])[known]
    probabilities = np.concatenate([outcome.tile_probabilities for outcome in outcomes if outcome.tile_truths])[known]
    answers = question.of_class[top_class(probabilities)]
    return TaskResult(
        level="tile",
        task=question.task,
        scores=score_answers(truth, answers, groups, question.names),
        by_vote={},
        rankings=question.rankings(truth, probabilities, groups),
    )
