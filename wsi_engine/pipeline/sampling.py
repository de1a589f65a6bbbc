"""Random tissue tiles from slides, with the very pixels that a run would give the network."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from wsi_engine.common.arrays import Pixels
from wsi_engine.errors import NotASlideError, SlideError
from wsi_engine.execution.blocks import Part, SlideFile, read_tiles
from wsi_engine.pipeline.engine import Engine
from wsi_engine.pipeline.fuse import find_damage
from wsi_engine.pipeline.infer import model_ref
from wsi_engine.pipeline.job import Slide
from wsi_engine.pipeline.plan import make_plan
from wsi_engine.pipeline.survey import get_survey
from wsi_engine.slide.shared import shared_reader
from wsi_engine.slide.sources import Source


@dataclass(frozen=True)
class Place:
    slide: SlideFile
    part: Part
    """Of one tile."""


def draw_places(engine: Engine, sources: Sequence[Source], count: int) -> list[Place]:
    """Up to `count` tiles of an engine's only model, in seeded random order, from each slide alike while it has any."""
    generator = np.random.default_rng(0)
    ranked: list[tuple[float, Place]] = []
    for source in sources:
        try:
            with Slide(engine, source) as slide:
                (job,) = slide.jobs
                plan = make_plan(slide, job, get_survey(slide, [job], save=False))
        except NotASlideError:
            if source.named:
                raise
            continue
        if damage := find_damage(plan.survey, plan.survey.facts.losses)[0]:
            raise SlideError(f"{source.path}: is damaged ({damage[0]}). Leave it out.")
        boxes = plan.windows.boxes(plan.windows.over(plan.tiles))
        if not job.card.cell_px:  # leave out tiles that share pixels
            boxes = boxes[~(boxes[:, :2] % (boxes[:, 2:] - boxes[:, :2])).any(axis=1)]
        for rank, box in enumerate(generator.permutation(boxes)[:count]):
            ranked.append((rank + generator.random(), Place(slide.file, plan.part(model_ref(job, plan), box[None]))))
    places = [place for _, place in sorted(ranked, key=lambda pair: pair[0])[:count]]
    return [places[index] for index in generator.permutation(len(places))]


def read_places(places: Sequence[Place]) -> Iterator[Pixels]:
    """Slide by slide, one tile at a time."""
    for slide, group in groupby(sorted(places, key=lambda place: place.slide.path), key=lambda place: place.slide):
        parts = [place.part for place in group]
        with nullcontext() if parts[0].lattice.store else shared_reader(slide.path, slide.stamp, slide.scene):
            for part in parts:
                yield from read_tiles(slide, part)
