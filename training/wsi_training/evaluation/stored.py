"""The answers that an output folder holds already. Nothing is inferred."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from wsi_engine.common.names import SUMMARY_FILE
from wsi_engine.errors import UsageError
from wsi_engine.pipeline import most_severe
from wsi_engine.result import load
from wsi_engine.slide.fingerprint import fingerprint
from wsi_engine.slide.sources import find_one
from wsi_engine.summary import Summary
from wsi_training.data.labels import Example
from wsi_training.evaluation.answers import Answers, outcome_of, outcome_of_summary
from wsi_training.evaluation.judge import Outcome
from wsi_training.evaluation.results import Settings


class StoredResults:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._by_slide = defaultdict[str, list[Summary]](list)
        for file in sorted(folder.glob(f"*/{SUMMARY_FILE}")):
            summary = load(file).summary.model_copy(update={"regions": ()})
            self._by_slide[summary.slide].append(summary)
        self._by_content = {scenes[0].file.fingerprint: scenes for scenes in self._by_slide.values() if scenes[0].file}
        labelled = [each for scenes in self._by_slide.values() for each in scenes if each.label]
        if not labelled:
            raise UsageError(f"{folder}: holds no result with a label. Give the output folder of one model's run.")
        if len({(each.model.sha256, _settings(each)) for each in labelled}) > 1:
            raise UsageError(f"{folder}: holds results of several models or settings. Run all its slides in one way.")
        self.model, self._settings = labelled[0].model, _settings(labelled[0])

    def answers(self, examples: Sequence[Example]) -> Answers:
        if annotated := next((each for each in examples if each.annotations), None):
            raise UsageError(
                f"{annotated.path}: has annotations, which need a model's tiles. Evaluate the model itself."
            )
        outcomes = [self._outcome(example) for example in examples]
        return Answers(self.model, "see the model's card.", self._settings, examples, outcomes)

    def _outcome(self, example: Example) -> Outcome:
        """A slide that has moved is found by its content. One whose content has changed has no answer."""
        source = find_one(example.path)
        scenes = self._by_slide.get(str(source.path))
        if not scenes or (scenes[0].file and scenes[0].file.stamp != source.stamp()):
            scenes = self._by_content.get(fingerprint(source.files()))
        if not scenes or len(scenes) < scenes[0].scenes:
            return outcome_of(example, error=f"{example.path}: {self._folder} has no result of it as it is. Run it.")
        summary = most_severe(scenes)
        if summary.scope == "roi":
            return outcome_of(example, error=f"{example.path}: its result is of a region only. Run it without --roi.")
        return outcome_of_summary(example, summary)


def _settings(summary: Summary) -> Settings:
    return Settings(stain=summary.settings.stain, overlap=summary.settings.overlap, fusion=summary.settings.fusion)
