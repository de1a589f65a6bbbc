"""Running the engine on labelled examples, exactly as `wsi-engine run` would, but keeping no outputs."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np
import shapely

from wsi_engine.analysis.judge import judge as decide
from wsi_engine.analysis.record import Analysis
from wsi_engine.errors import SlideError, UsageError
from wsi_engine.model import load_model
from wsi_engine.options import Fusion, Options
from wsi_engine.pipeline import (
    Job,
    Slide,
    analyse,
    as_slide_error,
    each_scene,
    label_feature_file,
    most_severe,
    run_each,
)
from wsi_engine.slide.sources import Source, find_one
from wsi_engine.storage.feature_files import is_feature_file
from wsi_engine.summary import ModelSummary, Summary
from wsi_training.data.fields import Areas
from wsi_training.data.labels import Example
from wsi_training.data.outlines import labelled_areas
from wsi_training.evaluation.answers import Answers, outcome_of, outcome_of_summary
from wsi_training.evaluation.judge import Outcome
from wsi_training.evaluation.results import Evaluation, Settings
from wsi_training.progress import stage


def evaluate_model(model: str | Path, examples: Sequence[Example], options: Options | None = None) -> Evaluation:
    """Measure a bundled model or a model folder. An example that gets no label is listed, and counted as wrong."""
    return run_model(model, examples, options).evaluation()


def labelling_model(name: str | Path) -> ModelSummary:
    """Raises UsageError for a model that gives no label."""
    loaded = load_model(name)
    if not (model := ModelSummary.of(loaded.card, loaded.sha256)).labels:
        raise UsageError(f"{name}: gives {model.output}, not classes, so it has no labels to evaluate.")
    return model


def run_model(model: str | Path, examples: Sequence[Example], options: Options | None = None) -> Answers:
    options, described = replace(options or Options(), model=model), labelling_model(model)
    card, by_source = load_model(model).card.with_options(options), _by_source(examples)
    for path in dict.fromkeys(each.annotations for each in examples if each.annotations):
        if card.head:
            raise UsageError(f"{path}: {card.name} labels whole slides and no tiles. Give each slide a label instead.")
        labelled_areas(path, card)  # a wrong file ends the evaluation before any slide is run
    work, fail = partial(_run_one, by_source), partial(_failed, by_source)
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch, stage("Evaluating") as report:
        for outcome in run_each(replace(options, output=scratch), list(by_source), work, fail):
            outcomes.append(outcome)
            report(len(outcomes), len(examples), "")
    settings = Settings(stain=card.stain.method, overlap=card.overlap, fusion=options.fusion)
    return Answers(described, card.training_data, settings, examples, outcomes)


def _by_source(examples: Sequence[Example]) -> dict[Source, Example]:
    if not examples:
        raise UsageError("There is nothing to evaluate. Give at least one labelled image.")
    found: dict[Source, Example] = {}
    for example in examples:
        source = replace(find_one(example.path), mpp=example.mpp)
        if (first := found.setdefault(source, example)) is not example:
            raise UsageError(f"{example.path}: is the same slide as {first.path}. List it once.")
    return found


def _run_one(examples: dict[Source, Example], slide: Slide) -> list[Outcome]:
    """A file's label is compared with that of its most severe scene."""
    scenes = each_scene(partial(_run_scene, examples[slide.source]), slide)
    worst = most_severe(summary for summary, _ in scenes)
    return [outcome for summary, outcome in scenes if summary is worst]


def _run_scene(example: Example, slide: Slide) -> list[tuple[Summary, Outcome]]:
    (job,) = slide.jobs
    try:
        if example.annotations and slide.source.scenes > 1:
            raise SlideError(f"{example.path}: has several scenes, and its outlines fit only one. Save that as a file.")
        if job.card.head and is_feature_file(slide.source.path):
            summary = label_feature_file(job)
            return [(summary, outcome_of_summary(example, summary))]
        with slide:
            (analysis,) = analyse(slide, [job], close_ups=False)
    except UsageError:
        raise
    except Exception as error:  # noqa: BLE001 (an image fails alone, as in a run)
        return [(job.blank_summary(), _failed({job.source: example}, job, error))]
    finally:
        job.clean_up()
    summary, bounds = analysis.summary, analysis.survey.facts.frame.bounds
    if summary.status != "ok" or job.card.head:
        return [(summary, outcome_of_summary(example, summary))]
    areas = labelled_areas(example.annotations, job.card, bounds) if example.annotations else {}
    return [(summary, _answered(analysis, example, areas))]


def _failed(examples: dict[Source, Example], job: Job, error: Exception) -> Outcome:
    return outcome_of(examples[job.source], error=str(as_slide_error(job.source, error)))


def _answered(analysis: Analysis, example: Example, areas: Areas) -> Outcome:
    summary, heatmap, card = analysis.summary, analysis.heatmap, analysis.card
    # A summary's own votes are those of one region. Under another rule, another region may decide the slide.
    votes = {rule: card.classes[decide(heatmap, card, summary.scope, rule).label] for rule in get_args(Fusion)}
    truths = _tile_truths(analysis, example, areas)
    known = [index for index, truth in enumerate(truths) if truth]
    image = outcome_of_summary(example, summary).image.model_copy(update={"votes": votes, "tiles_judged": len(known)})
    return Outcome(image, list(filter(None, truths)), analysis.tiles.values[known])


def _tile_truths(analysis: Analysis, example: Example, areas: Areas) -> list[str | None]:
    """A classifier's tiles take their field's label, as in the papers.

    A whole slide's label says too little of any one tile, and a field's too little of any one place on a map.
    """
    heatmap, inherit = analysis.tiles, analysis.summary.scope == "image" and analysis.card.output == "classes"
    truths: list[str | None] = [example.label if inherit else None] * len(heatmap.tiles)
    bounds, boxes = heatmap.grid.frame.bounds, heatmap.grid.slide_boxes(heatmap.tiles)
    tiles = np.asarray(shapely.box(*np.minimum(boxes, [bounds.width, bounds.height] * 2).T))
    for label, area in areas.items():
        parts = shapely.get_parts(area)
        tile, part = shapely.STRtree(parts).query(tiles)
        covered = np.bincount(tile, shapely.area(shapely.intersection(tiles[tile], parts[part])), len(tiles))
        for index in np.flatnonzero(covered > shapely.area(tiles) / 2):
            truths[index] = label
    return truths
