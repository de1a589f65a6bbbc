"""Running the engine on labelled examples, exactly as `wsi-engine run` would, but keeping no outputs."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np
import shapely

from wsi_engine.analysis.judge import judge as decide
from wsi_engine.analysis.record import Analysis
from wsi_engine.common.version import __version__
from wsi_engine.errors import SlideError, UsageError
from wsi_engine.model import load_model
from wsi_engine.options import Fusion, Options
from wsi_engine.outputs.colours import class_colours, to_hex
from wsi_engine.pipeline import Job, Slide, analyse, as_slide_error, each_scene, most_severe, run_each
from wsi_engine.slide.sources import Source, find_one
from wsi_engine.summary import Status, Summary
from wsi_training.data.fields import Areas
from wsi_training.data.labels import Example
from wsi_training.data.outlines import labelled_areas
from wsi_training.evaluation.judge import Outcome, judge
from wsi_training.evaluation.results import Evaluation, ImageResult, Settings
from wsi_training.progress import stage


def evaluate_model(model: str | Path, examples: Sequence[Example], options: Options | None = None) -> Evaluation:
    """Measure a bundled model or a model folder. An example that gets no label is listed, and counted as wrong."""
    options, loaded = replace(options or Options(), model=model), load_model(model)
    card, by_source = loaded.card.with_options(options), _by_source(examples)
    if not card.classes:
        raise UsageError(f"{model}: gives {card.output}, not classes, so it has no labels to evaluate.")
    for path in dict.fromkeys(each.annotations for each in examples if each.annotations):
        labelled_areas(path, card)  # a wrong file ends the evaluation before any slide is run
    work, fail = partial(_run_one, by_source), partial(_failed, by_source)
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch, stage("Evaluating") as report:
        for outcome in run_each(replace(options, output=scratch), list(by_source), work, fail):
            outcomes.append(outcome)
            report(len(outcomes), len(examples), "")
    return Evaluation(
        engine_version=__version__,
        model=card.name,
        model_sha256=loaded.sha256,
        training_data=card.training_data,
        classes=card.classes,
        colours={name: to_hex(colour) for name, colour in class_colours(card).items()},
        settings=Settings(stain=card.stain.method, overlap=card.overlap, fusion=options.fusion),
        caveats=list(_caveats(examples, [outcome.image for outcome in outcomes], card.classes)),
        results=judge(outcomes, card, options.fusion),
        images=[outcome.image for outcome in outcomes],
    )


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
        with slide:
            (analysis,) = analyse(slide, [job], close_ups=False)
    except UsageError:
        raise
    except Exception as error:  # noqa: BLE001 (an image fails alone, as in a run)
        return [(job.blank_summary(), _failed({job.source: example}, job, error))]
    finally:
        job.clean_up()
    summary, bounds = analysis.summary, analysis.survey.facts.frame.bounds
    if summary.status != "ok":
        return [(summary, _unanswered(example, job, summary.status, summary.error))]
    areas = labelled_areas(example.annotations, job.card, bounds) if example.annotations else {}
    return [(summary, _answered(analysis, example, areas))]


def _failed(examples: dict[Source, Example], job: Job, error: Exception) -> Outcome:
    return _unanswered(examples[job.source], job, "failed", str(as_slide_error(job.source, error)))


def _unanswered(example: Example, job: Job, status: Status, error: str | None) -> Outcome:
    image = _image(example).model_copy(update={"status": status, "error": error})
    return Outcome(image, [], np.empty((0, len(job.card.classes)), np.float32))


def _image(example: Example) -> ImageResult:
    correct = False if example.label else None
    return ImageResult(
        path=str(example.path), group=example.group, truth=example.label, status="failed", correct=correct
    )


def _answered(analysis: Analysis, example: Example, areas: Areas) -> Outcome:
    image, summary, heatmap, card = _image(example), analysis.summary, analysis.heatmap, analysis.card
    # A summary's own votes are those of one region. Under another rule, another region may decide the slide.
    truths = _tile_truths(analysis, example, areas)
    known = [index for index, truth in enumerate(truths) if truth]
    answer = {
        "status": "ok",
        "label": summary.label,
        "correct": summary.label in example.classes if example.label else None,
        "votes": {rule: card.classes[decide(heatmap, card, summary.scope, rule).label] for rule in get_args(Fusion)},
        "probabilities": summary.probabilities,
        "score": summary.score,
        "tiles_judged": len(known),
    }
    return Outcome(image.model_copy(update=answer), list(filter(None, truths)), analysis.tiles.values[known])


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


def _caveats(examples: Sequence[Example], images: Sequence[ImageResult], classes: Sequence[str]) -> Iterator[str]:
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
