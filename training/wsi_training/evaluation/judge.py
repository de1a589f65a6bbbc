"""From what the engine said of each example to the figures of each task."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import get_args

import numpy as np

from wsi_engine.common.arrays import Floats, Indices, top_class
from wsi_engine.model import Card
from wsi_engine.options import Fusion
from wsi_training.data.labels import CARCINOMA, NON_CARCINOMA, Vocabulary
from wsi_training.evaluation.metrics import score_answers, score_ranking
from wsi_training.evaluation.results import ImageResult, Ranking, Task, TaskResult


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
            if self.task == "classes" or name == CARCINOMA
        }
        return {name: ranking for name, ranking in found.items() if ranking}


def judge(outcomes: Sequence[Outcome], card: Card, fusion: Fusion) -> list[TaskResult]:
    """Every comparison that the labels allow, images before tiles."""
    groups = np.unique([outcome.image.group for outcome in outcomes], return_inverse=True)[1]
    images = [outcome.image for outcome in outcomes]
    questions = list(_questions(card))
    results = [_judge_images(question, images, groups, card, fusion) for question in questions]
    results += [_judge_tiles(question, outcomes, groups) for question in questions]
    return [result for result in results if result]


def _questions(card: Card) -> Iterator[_Question]:
    indices = np.arange(len(card.classes))
    partitions: dict[Task, tuple[Sequence[str], Indices]] = {"classes": (card.classes, indices)}
    if card.carcinoma_classes:
        partitions["carcinoma"] = (NON_CARCINOMA, CARCINOMA), (indices >= card.first_carcinoma).astype(np.int64)
    meanings = Vocabulary(card.classes, card.carcinoma_classes).meanings
    for task, (names, of_class) in partitions.items():
        allowed = {label: {int(of_class[card.classes.index(c)]) for c in some} for label, some in meanings.items()}
        yield _Question(task, names, of_class, {label: min(some) for label, some in allowed.items() if len(some) == 1})


def _judge_images(
    question: _Question, images: Sequence[ImageResult], groups: Indices, card: Card, fusion: Fusion
) -> TaskResult | None:
    truth = question.truths([image.truth for image in images])
    known = truth >= 0
    if not any(image.status == "ok" for image in compress(images, known)):
        return None
    images, truth, groups = list(compress(images, known)), truth[known], groups[known]
    by_vote = {}
    for vote in get_args(Fusion):
        answers = question.truths([image.votes.get(vote) for image in images])
        answers[answers < 0] = len(question.names)
        by_vote[vote] = score_answers(truth, answers, groups, question.names)
    answered = np.array([image.status == "ok" for image in images])
    rows = np.array([[image.probabilities[name] for name in card.classes] for image in compress(images, answered)])
    if card.output == "map" and question.task == "carcinoma":
        # A map's probabilities are those of its lesion cells, however few. Its score also weighs how many there are.
        rows = np.zeros_like(rows)
        rows[:, -1] = [image.score for image in compress(images, answered)]
    rankings = question.rankings(truth[answered], rows, groups[answered])
    return TaskResult(level="image", task=question.task, scores=by_vote[fusion], by_vote=by_vote, rankings=rankings)


def _judge_tiles(question: _Question, outcomes: Sequence[Outcome], groups: Indices) -> TaskResult | None:
    truth = question.truths([label for outcome in outcomes for label in outcome.tile_truths])
    known = truth >= 0
    if not known.any():
        return None
    truth, groups = truth[known], np.repeat(groups, [len(outcome.tile_truths) for outcome in outcomes])[known]
    probabilities = np.concatenate([outcome.tile_probabilities for outcome in outcomes])[known]
    answers = question.of_class[top_class(probabilities)]
    return TaskResult(
        level="tile",
        task=question.task,
        scores=score_answers(truth, answers, groups, question.names),
        by_vote={},
        rankings=question.rankings(truth, probabilities, groups),
    )
