"""One slide's way through the stages: plan, infer, fuse. Runs, flows and evaluation all go through here."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import TypeAdapter

from wsi_engine.analysis.record import Analysis
from wsi_engine.errors import TransientError
from wsi_engine.execution.blocks import Job, Scored, score
from wsi_engine.pipeline.close_ups import read_close_ups
from wsi_engine.pipeline.engine import Engine
from wsi_engine.pipeline.plan import Plan, make_plan
from wsi_engine.pipeline.summarise import summarise
from wsi_engine.pipeline.survey import survey_slide
from wsi_engine.slide.base import Reader
from wsi_engine.slide.mosaic import Losses
from wsi_engine.slide.shared import shared_reader
from wsi_engine.slide.sources import Source
from wsi_engine.storage.checkpoint import Journal, Log

Progress = Callable[[Source, int, int], None]
"""Told a slide's tiles done and in all, from any thread."""
_SCORED = TypeAdapter(tuple[int, list[list[float]], Losses, str])


def no_progress(_source: Source, _done: int, _total: int) -> None:
    """For callers that show none."""


class Stages:
    """A context manager, which keeps the slide open between stages. With `work_folder`, finished work is kept there."""

    def __init__(
        self, engine: Engine, source: Source, work_folder: Path | None = None, progress: Progress = no_progress
    ) -> None:
        self.engine = engine
        self.source = source
        self.progress = progress
        self.stamp = source.stamp()
        self.key = engine.key(source, self.stamp)
        self.seconds: dict[str, float] = {}
        self.started = time.perf_counter()
        self._work_folder = work_folder
        self._open = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    @cached_property
    def journal(self) -> Journal | None:
        return Journal(self._work_folder, self.key) if self._work_folder else None

    @cached_property
    def _reader(self) -> Reader:
        return self._open.enter_context(shared_reader(self.source.path, self.stamp))

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[stage] = time.perf_counter() - started

    def plan(self) -> Plan:
        engine, source = self.engine, self.source
        with self.timed("plan"):
            if source.is_store:
                from wsi_engine.pipeline.store_plan import plan_from_store

                return plan_from_store(engine, source.path, engine.mpp_of(source))
            reader = self._reader
            survey = self.journal and self.journal.survey()
            if not survey:
                survey = survey_slide(reader, engine.card, engine.mpp_of(source), engine.threads.map)
                if self.journal and not survey.facts.is_one_field:  # which is surveyed as fast as it is saved
                    self.journal.keep_survey(survey)
            return make_plan(source.path, survey, engine.card, engine.roi)

    def job(self, plan: Plan) -> Job:
        facts, model = plan.survey.facts, self.engine.model
        return Job(
            path=self.source.path,
            stamp=self.stamp,
            size_bytes=self.source.path.stat().st_size,
            frame=facts.frame,
            chunk_px=plan.chunk_px,
            glass_rgb=facts.glass_rgb,
            stain_fit=facts.stain_fit,
            model=model.reference,
            model_sha256=model.sha256,
            backend=self.engine.options.backend,
            store=plan.store,
        )

    def infer(self, plan: Plan) -> list[Scored]:
        """Score every block that the journal does not hold yet."""
        log = self.journal and Log(self.journal.folder / "scored", _SCORED)
        done = {
            index: Scored(index, np.array(rows, np.float32), losses, backend)
            for index, rows, losses, backend in log or ()
        }
        tiles_done = sum(len(plan.members[index]) for index in done)

        def keep(block: Scored) -> None:
            nonlocal tiles_done
            if log:
                log.append((block.index, block.probabilities.tolist(), block.losses, block.backend))
            done[block.index] = block
            tiles_done += len(block.probabilities)
            self.progress(self.source, tiles_done, len(plan.tiles))

        with self.timed("infer"):
            self.progress(self.source, tiles_done, len(plan.tiles))
            self.engine.load_backend(wait=True)
            waiting = [index for index in range(len(plan.members)) if index not in done]
            self.engine.scheduler.run(self.job(plan), map(plan.block, waiting), score, keep)
        for position, step in enumerate(("prepare_threads", "score_threads")):
            self.seconds[step] = sum(block.seconds[position] for block in done.values())
        return list(done.values())

    def fuse(self, plan: Plan, blocks: list[Scored], *, close_ups: bool = True) -> Analysis:
        with self.timed("fuse"):
            blank = self.engine.blank_summary(self.source).model_copy(update={"key": self.key})
            values = np.empty((len(plan.tiles), self.engine.card.channels), np.float32)
            for block in blocks:
                values[plan.members[block.index]] = block.probabilities
            if blocks:
                backend = "+".join(sorted({block.backend for block in blocks}))
                blank = blank.model_copy(update={"settings": blank.settings.model_copy(update={"backend": backend})})
            losses = Losses.union([plan.survey.facts.losses, *(block.losses for block in blocks)])
            analysis = summarise(blank, self.engine.card, plan, lambda _: values, losses)
            if close_ups:
                reader = None if self.source.is_store else self._reader
                analysis = replace(
                    analysis, close_ups=read_close_ups(analysis, self.job(plan), reader, self.engine.threads.map)
                )
        self.check_unchanged()
        return analysis

    def analyse(self, *, close_ups: bool = True) -> Analysis:
        self.engine.load_backend(wait=False)
        plan = self.plan()
        return self.fuse(plan, self.infer(plan), close_ups=close_ups)

    def check_unchanged(self) -> None:
        if self.source.stamp() != self.stamp:
            raise TransientError(f"{self.source.path}: changed while it was read. Run again once it is copied whole.")
