"""A slide that is planned but not yet scored, for benchmarks of one stage."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

from wsi_engine.execution.blocks import Block
from wsi_engine.options import Options
from wsi_engine.pipeline import Engine, Plan, Slide
from wsi_engine.pipeline.infer import infer
from wsi_engine.pipeline.plan import make_plan
from wsi_engine.pipeline.survey import get_survey
from wsi_engine.slide.sources import find_one


@contextmanager
def planned(path: object, options: Options) -> Iterator[tuple[Slide, Plan]]:
    with (
        tempfile.TemporaryDirectory() as output,
        Engine(replace(options, output=output)) as engine,
        Slide(engine, find_one(str(path))) as slide,
    ):
        yield slide, make_plan(slide, slide.jobs[0], get_survey(slide, slide.jobs))


def blocks_of(slide: Slide, plan: Plan) -> list[Block]:
    """Those that inference would run."""
    found: list[Block] = []
    with (
        patch.object(slide.engine, "load_backends"),
        patch.object(slide.engine.scheduler, "run", lambda blocks, _: found.extend(blocks)),
    ):
        infer(slide, slide.jobs, [plan])
    return found
