"""One slide's way through the stages. The command line, Python, the flows and evaluation all take it.

    survey -> plan -> (tile) -> infer -> fuse -> publish

A slide has one *job* for each model of the run. The jobs share the survey and the reading of the pixels.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from wsi_engine.analysis.record import Analysis
from wsi_engine.errors import NotASlideError, TransientError, UsageError
from wsi_engine.pipeline.close_ups import read_close_ups
from wsi_engine.pipeline.fuse import summarise
from wsi_engine.pipeline.infer import infer
from wsi_engine.pipeline.job import Job, Slide
from wsi_engine.pipeline.plan import Plan, make_plan
from wsi_engine.pipeline.publish import publish, publish_failure, publish_summary
from wsi_engine.pipeline.slide_head import check_has_encoder, label_feature_file, with_head
from wsi_engine.pipeline.survey import get_survey
from wsi_engine.pipeline.tile import Tiled, tiling_failure, write_stores
from wsi_engine.slide.mosaic import Losses
from wsi_engine.storage.checkpoint import Checkpoint
from wsi_engine.storage.feature_files import is_feature_file
from wsi_engine.summary import Summary

_R = TypeVar("_R")
Stage = Callable[[Slide, str, Callable[[], Any]], Any]
"""`run_stage`, or a flow's wrapper of it that makes each stage a task."""
TileFirst = Callable[[Slide, Sequence[Job], Sequence[Plan]], list[Plan]]
"""Writes the pixels to tile stores, and gives plans that read those. A flow does so before it takes a GPU."""


def run_stage(slide: Slide, name: str, work: Callable[[], _R]) -> _R:
    """Do one stage's work, and note how long it took."""
    started = time.perf_counter()
    result = work()
    slide.seconds[name] = time.perf_counter() - started
    return result


def analyse(
    slide: Slide,
    jobs: Sequence[Job],
    stage: Stage = run_stage,
    tile: TileFirst | None = None,
    *,
    close_ups: bool = True,
) -> list[Analysis]:
    """From a slide to all that is known of it, for each job. Whatever an earlier run has stored is not done again."""
    for job in jobs:
        check_has_encoder(job)
    slide.engine.load_backends(wait=False)
    survey = stage(slide, "survey", lambda: get_survey(slide, jobs))
    plans = stage(slide, "plan", lambda: [make_plan(slide, job, survey) for job in jobs])
    if tile and not slide.source.is_store:
        plans = stage(slide, "tile", lambda: tile(slide, jobs, plans))
    predictions = stage(slide, "infer", lambda: infer(slide, jobs, plans))

    def fuse(job: Job, plan: Plan, stored: Checkpoint) -> Analysis:
        losses = Losses.union([plan.survey.facts.losses, stored.losses])
        analysis = summarise(job.file_summary(stored.backends), job.card, plan, stored.read, losses)
        if job.card.head:
            analysis = with_head(analysis, job)
        if close_ups:
            analysis = replace(analysis, close_ups=read_close_ups(slide, job, plan, analysis))
        slide.check_unchanged()
        return analysis

    return list(stage(slide, "fuse", lambda: list(map(fuse, jobs, plans, predictions))))


def run_slide(slide: Slide, stage: Stage = run_stage, tile: TileFirst | None = None) -> list[Summary]:
    """Analyse a slide and write its results, unless they are there already. Gives a summary for each model."""

    def work(jobs: Sequence[Job]) -> list[Summary]:
        summaries = {job: job.resume() for job in jobs}
        for job in jobs:
            if job.card.head and is_feature_file(slide.source.path) and not summaries[job]:
                summaries[job] = publish_summary(slide, job, label_feature_file(job))
        if unfinished := [job for job in jobs if not summaries[job]]:
            slide.retire_parts()
            analyses = dict(zip(unfinished, analyse(slide, unfinished, stage, tile), strict=True))
            summaries |= stage(slide, "publish", lambda: {job: publish(slide, job, analyses[job]) for job in analyses})
        for job in jobs:
            job.clean_up()
        return [summary for summary in summaries.values() if summary]

    return _guard(slide, slide.jobs, work, publish_failure)


def tile_slide(slide: Slide, jobs: Sequence[Job] = ()) -> list[Tiled]:
    """Write a tile store into the slide's folder, for each model or only for these jobs."""

    def work(jobs: Sequence[Job]) -> list[Tiled]:
        if slide.source.is_store:
            raise NotASlideError(f"{slide.source.path}: is a tile store already. Score it with `wsi-engine run`.")
        slide.retire_parts()
        survey = get_survey(slide, jobs, save=False)
        plans = write_stores(slide, jobs, [make_plan(slide, job, survey) for job in jobs])
        return [Tiled.of(slide, plan) for plan in plans]

    return _guard(slide, jobs or slide.jobs, work, tiling_failure)


def _guard(
    slide: Slide, jobs: Sequence[Job], work: Callable[[Sequence[Job]], list[_R]], fail: Callable[[Job, Exception], _R]
) -> list[_R]:
    """Do the work under the slide's lock. Any error but a wrong call becomes an outcome, by way of `fail`."""

    def attempt(jobs: Sequence[Job]) -> list[_R]:
        try:
            return work(jobs)
        except UsageError:
            raise
        except Exception as error:  # noqa: BLE001 (a slide fails alone, whatever it raised)
            if len(jobs) == 1:
                return [fail(jobs[0], error)]
        # The cause may concern only one of the models, as a scale that is too coarse does.
        return [outcome for job in jobs for outcome in attempt([job])]

    try:
        with slide, slide.locked():
            return attempt(jobs)
    except (OSError, TransientError) as error:
        return [fail(job, error) for job in jobs]
