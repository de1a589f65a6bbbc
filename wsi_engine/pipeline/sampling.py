"""Random tissue tiles from slides, with the very pixels that a run would give the network."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from wsi_engine.common.arrays import Pixels
from wsi_engine.errors import NotASlideError, SlideError
from wsi_engine.execution.blocks import Block, Job, cut_tiles, prepare
from wsi_engine.geometry.grid import Box
from wsi_engine.pipeline.engine import Engine
from wsi_engine.pipeline.run import Stages
from wsi_engine.pipeline.summarise import find_damage
from wsi_engine.slide.shared import shared_reader
from wsi_engine.slide.sources import Source


@dataclass(frozen=True)
class Place:
    job: Job
    tile: Box


def draw_places(engine: Engine, sources: Sequence[Source], count: int) -> list[Place]:
    """Up to `count` tiles that share no pixel, in seeded random order, from each slide alike while it has any."""
    generator = np.random.default_rng(0)
    ranked: list[tuple[float, Place]] = []
    for source in sources:
        try:
            with Stages(engine, source) as stages:
                plan = stages.plan()
                job = stages.job(plan)
        except NotASlideError:
            if source.named:
                raise
            continue
        if damage := find_damage(plan.survey, plan.survey.facts.losses)[0]:
            raise SlideError(f"{source.path}: is damaged ({damage[0]}). Leave it out.")
        boxes = plan.grid.model_boxes(plan.tiles)
        apart = boxes[~(boxes[:, :2] % (boxes[:, 2:] - boxes[:, :2])).any(axis=1)]
        chosen = generator.permutation(apart)[:count].tolist()
        ranked += [(rank + generator.random(), Place(job, Box(*box))) for rank, box in enumerate(chosen)]
    places = [place for _, place in sorted(ranked, key=lambda pair: pair[0])[:count]]
    return [places[index] for index in generator.permutation(len(places))]


def read_places(places: Sequence[Place]) -> Iterator[Pixels]:
    """Slide by slide, one tile at a time."""
    for _, group in groupby(sorted(places, key=lambda place: place.job.path), key=lambda place: place.job.path):
        mine = list(group)
        job = mine[0].job
        with nullcontext() if job.store else shared_reader(job.path, job.stamp):
            for place in mine:
                yield from cut_tiles(job, prepare(job, Block(0, (place.tile,))))
