"""From what a model said of each example, however that was had, to an evaluation."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from wsi_engine.common.version import __version__
from wsi_engine.outputs.colours import class_colours, to_hex
from wsi_engine.summary import ModelSummary, Summary
from wsi_training.data.labels import Example
from wsi_training.evaluation.judge import Outcome, judge
from wsi_training.evaluation.metrics import difference
from wsi_training.evaluation.results import (
    Comparison,
    Evaluation,
    ImageResult,
    Pair,
    Settings,
    main_figures,
    not_a_test,
)


@dataclass(frozen=True)
class Answers:
    model: ModelSummary
    training_data: str
    settings: Settings
    examples: Sequence[Example]
    outcomes: Sequence[Outcome]
    """One for each example, in their order."""

    def evaluation(self, against: "Answers | None" = None) -> Evaluation:
        """`against` is another model's answers on the same examples."""
        images = [outcome.image for outcome in self.outcomes]
        caveats = list(_caveats(self.examples, images, self.model.labels))
        if against and (known := sum(outcome.image.in_training_data for outcome in against.outcomes)):
            caveats.append(f"The other model, {against.model.name}, was trained on {known} of these images.")
        return Evaluation(
            engine_version=__version__,
            model=self.model.name,
            model_sha256=self.model.sha256,
            training_data=self.training_data,
            classes=self.model.labels,
            colours={name: to_hex(rgb) for name, rgb in class_colours(self.model.head or self.model).items()},
            settings=self.settings,
            caveats=caveats,
            results=judge(self.outcomes, self.model),
            comparison=_compare(self, against) if against else None,
            images=images,
        )


def outcome_of(example: Example, **answer: object) -> Outcome:
    """Of an example whose tiles are not judged. `answer` has fields of `ImageResult`; without any, it has failed."""
    correct = answer.get("label") in example.classes if example.label else None
    image = ImageResult(
        path=str(example.path), group=example.group, truth=example.label, status="failed", correct=correct
    )
    return Outcome(image.model_copy(update=answer), [], np.empty((0, 0), np.float32))


def outcome_of_summary(example: Example, summary: Summary) -> Outcome:
    answer = {name: getattr(summary, name) for name in ("status", "error", "label", "score", "in_training_data")}
    return outcome_of(example, **answer, probabilities=summary.probabilities or {})


def _compare(own: Answers, other: Answers) -> Comparison:
    """On the images that both answered, so that each resample holds the same ones for both."""
    both = [
        index
        for index, pair in enumerate(zip(own.outcomes, other.outcomes, strict=True))
        if all(outcome.image.status == "ok" for outcome in pair)
    ]
    same_classes = set(own.model.labels) == set(other.model.labels)
    ours, theirs = (
        main_figures(
            result
            for result in (judge([each.outcomes[index] for index in both], each.model) if both else ())
            if result.level == "image" and (same_classes or result.task == "carcinoma")
        )
        for each in (own, other)
    )
    figures = {
        name: Pair(own=ours[name], other=theirs[name], difference=difference(ours[name], theirs[name]))
        for name in ours
        if name in theirs
    }
    return Comparison(model=other.model.name, model_sha256=other.model.sha256, count=len(both), figures=figures)


def _caveats(examples: Sequence[Example], images: Sequence[ImageResult], classes: Sequence[str]) -> Iterator[str]:
    if warning := not_a_test(list(images)):
        yield warning
    if statuses := Counter(image.status for image in images if image.status != "ok"):
        causes = ", ".join(f"{count} {status.replace('_', ' ')}" for status, count in statuses.items())
        yield (
            f"{statuses.total()} of {len(images)} images got no answer ({causes}). Those with a label count as wrong "
            "in the image figures. None is in the curves or the tile figures."
        )
    if unused := sum(image.status == "ok" and not image.truth and not image.tiles_judged for image in images):
        yield f"{unused} annotated slides add nothing: none of their tiles lies mostly inside an annotation."
    if ungrouped := sum(not example.has_group for example in examples):
        yield (
            f"{ungrouped} of {len(examples)} images have no group and are taken as independent. "
            "If some share a patient, the intervals are too narrow."
        )
    counts = Counter(image.truth for image in images)
    present = [name for name in classes if counts[name]]
    if 0 < len(present) < len(classes):
        yield f"Only {', '.join(present)} occur among the images' classes, so balanced accuracy is over those alone."
