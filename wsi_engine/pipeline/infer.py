"""The infer stage: run the blocks whose values are not stored yet. Tile stores are filled by the same loop."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wsi_engine.common.arrays import Indices, group_by
from wsi_engine.common.files import remove
from wsi_engine.common.names import PREDICTIONS
from wsi_engine.execution.blocks import Block, Finished, ModelRef
from wsi_engine.pipeline.job import Job, Slide
from wsi_engine.pipeline.plan import Plan
from wsi_engine.slide.mosaic import Losses
from wsi_engine.storage.checkpoint import Checkpoint, resumable


@dataclass(frozen=True, eq=False)
class Work:
    """A plan, what is done with its pixels, and where the values go."""

    plan: Plan
    target: ModelRef | Path
    checkpoint: Checkpoint


def infer(slide: Slide, jobs: Sequence[Job], plans: Sequence[Plan]) -> list[Checkpoint]:
    """Give each job's predictions, complete. The slide is read once for all of them."""
    works = [
        Work(plan, model_ref(job, plan), _open_predictions(job, plan)) for job, plan in zip(jobs, plans, strict=True)
    ]
    slide.engine.load_backends(wait=True)
    run_blocks(slide, works)
    return [work.checkpoint for work in works]


def model_ref(job: Job, plan: Plan) -> ModelRef:
    margin_cells = plan.windows.margin_px // plan.grid.x.tile_px
    return ModelRef(job.model.reference, job.model.sha256, bool(job.card.classes), margin_cells)


def run_blocks(slide: Slide, works: Sequence[Work]) -> None:
    """Fill in what each checkpoint lacks. Finished blocks are saved, whatever ends the loop."""
    wanted = {work: work.plan.windows.over(work.plan.tiles[work.checkpoint.missing(work.plan.tiles)]) for work in works}
    squares = _group(wanted)
    total = sum(len(work.plan.windows.over(work.plan.tiles)) for work in works)
    done = total - sum(map(len, wanted.values()))
    file, backend, seconds = slide.file, slide.engine.options.backend, np.zeros(2)

    def block(index: int) -> Block:
        parts = (work.plan.part(work.target, work.plan.windows.boxes(each)) for work, each in squares[index].items())
        return Block(index, file, tuple(parts), backend)

    def keep(finished: Finished) -> None:
        nonlocal done
        for (work, windows), values, ran_on in zip(
            squares[finished.index].items(), finished.values, finished.backends, strict=True
        ):
            tiles = work.plan.windows.tiles_of(windows)
            on_grid = (tiles < work.plan.grid.shape).all(axis=1)
            # With the survey's damage, since a mask that was made from a damaged overview may have hidden pixels.
            losses = Losses.union([finished.losses, Losses(work.plan.survey.facts.losses.findings)])
            work.checkpoint.add(tiles[on_grid], values.reshape(len(tiles), -1)[on_grid], losses, ran_on)
            done += len(windows)
        seconds[:] += finished.seconds
        slide.progress(done, total)

    slide.progress(done, total)
    try:
        slide.engine.scheduler.run(map(block, range(len(squares))), keep)
    finally:
        for work in works:
            work.checkpoint.save()
    slide.seconds["prepare_threads"], slide.seconds["score_threads"] = seconds.tolist()


def _group(wanted: dict[Work, Indices]) -> list[dict[Work, Indices]]:
    """The windows in each square of the slide, the fullest first. The model with the smallest blocks sets the size."""
    sizes = [work.plan.windows.block_px(windows) for work, windows in wanted.items() if len(windows)]
    squares = defaultdict[tuple[int, int], dict[Work, Indices]](dict)
    for work, windows in wanted.items():
        places = work.plan.windows.blocks_of(windows, min(sizes, default=(1, 1)))
        for positions in group_by(places):
            squares[tuple(places[positions[0]])][work] = windows[positions]
    return sorted(squares.values(), key=lambda square: sum(map(len, square.values())), reverse=True)


def _open_predictions(job: Job, plan: Plan) -> Checkpoint:
    """Go on from an unfinished run's, or from a finished one's that differs only in how it is summarised."""
    path, key = job.work / PREDICTIONS, job.predictions_key
    earlier = next((each for each in (path, *job.published(PREDICTIONS)) if resumable(each, key)), path)
    if earlier != path:
        remove(path)
        shutil.copytree(earlier, path)
    return Checkpoint(path, key, (*plan.grid.shape, job.card.channels))
