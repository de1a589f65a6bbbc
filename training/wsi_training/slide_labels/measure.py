"""What the folds' predictions say: the evaluation, thresholds for a sensitivity, and `predictions.csv`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wsi_engine.common.arrays import Floats, Indices
from wsi_engine.common.tables import Row, cell_of
from wsi_engine.model import Card
from wsi_engine.model.card import Head
from wsi_engine.outputs.slides_csv import write_table
from wsi_engine.summary import ModelSummary
from wsi_training.data.labels import Example
from wsi_training.evaluation.answers import Answers, outcome_of
from wsi_training.evaluation.judge import judge
from wsi_training.evaluation.report import write_report
from wsi_training.evaluation.results import Evaluation, Settings, Threshold

PREDICTIONS_FILE = "predictions.csv"
_BASELINE = "logistic regression on mean embeddings"
_SENSITIVITIES = (0.8, 0.9, 0.95)


@dataclass(frozen=True)
class OutOfFold:
    examples: Sequence[Example]
    folds: Indices
    predicted: Floats
    """(examples, classes), by attention."""
    linear: Floats
    """The same by the baseline."""

    def threshold(self, head: Head, sensitivity: float) -> float:
        """It keeps this share of the positive slides, and lies halfway between the last of them and the next slide."""
        scores = np.array([head.decide(row)[1] for row in _rows(head, self.predicted)])
        positives = np.sort(scores[[example.label in head.positive for example in self.examples]])
        last = positives[-max(1, math.ceil(sensitivity * len(positives) - 1e-9))]
        return max(1e-7, round(float(last + scores[scores < last].max(initial=0)) / 2, 7))

    def evaluation(self, card: Card, sensitivity: float | None) -> Evaluation:
        head = card.head
        assert head
        theirs = head.model_copy(update={"threshold": None})
        if sensitivity:  # so that the two are compared at one sensitivity
            swapped = OutOfFold(self.examples, self.folds, self.linear, self.predicted)
            theirs = head.model_copy(update={"threshold": swapped.threshold(head, sensitivity)})
        baseline = self._answers(card.model_copy(update={"name": _BASELINE}), theirs, self.linear)
        evaluation = self._answers(card, head, self.predicted).evaluation(against=baseline)
        caveats = [
            f"The figures are out of fold: each slide was scored by a head that never saw its group, in "
            f"{self.folds.max() + 1} folds. Expect less on another laboratory's slides.",
            *evaluation.caveats,
        ]
        if not all(example.has_group for example in self.examples):
            caveats.append(
                "Slides without a group were split one by one. If some share a patient, the figures are too good."
            )
        if sensitivity:
            caveats.append(
                "The threshold was chosen on these same slides, so new ones may fall short of its sensitivity."
            )
        thresholds = [self._operating_point(card, head, each) for each in sorted({*_SENSITIVITIES, sensitivity or 0.9})]
        return evaluation.model_copy(update={"caveats": caveats, "thresholds": thresholds})

    def figures(self, evaluation: Evaluation) -> dict[str, float]:
        """For the card."""
        test = f"out of fold, {len(self.examples)} slides"
        found = {f"{test}: {name.removeprefix('image ')}": value for name, value in evaluation.headline().items()}
        for name, pair in evaluation.comparison.figures.items() if evaluation.comparison else ():
            if name.endswith("AUC") and pair.other.value is not None:
                found[f"{test}: {name.removeprefix('image ')} of {_BASELINE}"] = round(pair.other.value, 4)
        return found

    def write(self, folder: Path, rows: Sequence[Row], evaluation: Evaluation) -> None:
        """`rows` are those of the table, whose paths and groups are given back as they were written."""
        lines: list[dict[str, object]] = [
            {
                "path": cell_of(row.as_written(), "path"),
                "label": image.truth,
                "group": row.cells["group"],
                "fold": int(fold),
            }
            | {f"prob_{name}": value for name, value in image.probabilities.items()}
            for row, image, fold in zip(rows, evaluation.images, self.folds, strict=True)
        ]
        write_table(folder / PREDICTIONS_FILE, list(lines[0]), lines)
        write_report(folder, evaluation)

    def _answers(self, card: Card, head: Head, probabilities: Floats) -> Answers:
        outcomes = []
        for example, row in zip(self.examples, _rows(head, probabilities), strict=True):
            label, score = head.decide(row)
            outcomes.append(outcome_of(example, status="ok", label=label, score=score, probabilities=row))
        settings = Settings(stain=card.stain.method, overlap=card.overlap, fusion="majority")
        return Answers(ModelSummary.of(card, ""), card.training_data, settings, self.examples, outcomes)

    def _operating_point(self, card: Card, head: Head, sensitivity: float) -> Threshold:
        threshold = self.threshold(head, sensitivity)
        answers = self._answers(card, head.model_copy(update={"threshold": threshold}), self.predicted)
        result = next(each for each in judge(answers.outcomes, answers.model) if each.task == "positive")
        _, found = result.scores.classes.values()
        return Threshold(
            wanted=sensitivity, score=threshold, sensitivity=found.sensitivity, specificity=found.specificity
        )


def _rows(head: Head, probabilities: Floats) -> list[dict[str, float]]:
    return [
        {name: round(each, 6) for name, each in zip(head.classes, row, strict=True)} for row in probabilities.tolist()
    ]
