"""The tile stage: prepare a slide's pixels into a tile store, which can be scored in the slide's place."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import cv2
import numpy as np

from wsi_engine.common.files import remove
from wsi_engine.common.names import STORE_NAME
from wsi_engine.errors import SlideError
from wsi_engine.geometry.grid import Grid
from wsi_engine.geometry.windows import Windows
from wsi_engine.pipeline.fuse import find_damage, incomplete_error
from wsi_engine.pipeline.infer import Work, run_blocks
from wsi_engine.pipeline.job import Job, Slide
from wsi_engine.pipeline.plan import Plan
from wsi_engine.pipeline.publish import as_slide_error, failure_status
from wsi_engine.storage import tile_store
from wsi_engine.storage.checkpoint import Checkpoint, resumable
from wsi_engine.summary import Status


@dataclass(frozen=True)
class Tiled:
    """What became of a slide that was to be tiled."""

    slide: Path
    status: Status
    store: Path | None = None
    error: str | None = None

    @classmethod
    def of(cls, slide: Slide, plan: Plan) -> Self:
        path, store = slide.source.path, plan.lattice.store
        if damage := find_damage(plan.survey, plan.survey.facts.losses)[0]:
            return cls(path, "incomplete", store, incomplete_error(path, damage))
        return cls(path, "ok" if len(plan.tiles) else "no_tissue", store)


def tiling_failure(job: Job, error: Exception) -> Tiled:
    return Tiled(job.source.path, failure_status(job.source, error), error=str(as_slide_error(job.source, error)))


def write_stores(
    slide: Slide, jobs: Sequence[Job], plans: Sequence[Plan], *, temporary: Collection[Job] = ()
) -> list[Plan]:
    """Write each job's store, unless it is there already, and give the plans that read them.

    A store lies in the slide's folder, where an earlier one stays until the new one is whole. That of a `temporary` job
    lies with its unfinished work, and goes with that.
    """
    paths = {job: (job.work if job in temporary else job.folder.claim()) / STORE_NAME for job in jobs}
    works = {
        job: _start(job, plan, temporary=job in temporary)
        for job, plan in zip(jobs, plans, strict=True)
        if not _is_whole(slide, paths[job], job.pixels_key)
    }
    run_blocks(slide, list(works.values()))
    slide.check_unchanged()
    for job, work in works.items():
        _finish(job, work, paths[job])
    return [
        replace(plan, survey=tile_store.load_survey(paths[job]), lattice=replace(plan.lattice, store=paths[job]))
        for job, plan in zip(jobs, plans, strict=True)
    ]


def _is_whole(slide: Slide, path: Path, key: str) -> bool:
    """A store that met damage is made again, as a result is."""
    with suppress(SlideError):
        manifest, stored = tile_store.open_store(path)
        if manifest.key == key and not tile_store.load_survey(path).facts.losses.findings:
            read = tile_store.chunk_reader(path)  # which refuses a damaged chunk
            slide.engine.threads.map(lambda place: read(*place[::-1]).size, np.argwhere(stored).tolist())
            return True
    return False


def _start(job: Job, plan: Plan, *, temporary: bool) -> Work:
    """The work of storing the plan's chunks. A store that stays gets a ring around the tissue, for other overlaps."""
    lattice, wanted = plan.lattice, plan.chunks
    grid = Grid.over(lattice.frame, lattice.chunk_px)
    folder = (job.work if temporary else job.folder.work) / "tiling"
    if not temporary:
        tissue = plan.survey.tissue if plan.inside is None else plan.survey.tissue & plan.inside
        on_tissue = (grid.cell_shares(tissue) > 0).view(np.uint8)
        wanted = wanted | cv2.dilate(on_tissue, np.ones((3, 3), np.uint8)).view(bool)
    store, checksums = folder / STORE_NAME, folder / "checksums.zarr"
    if not (store.exists() and resumable(checksums, job.pixels_key)):
        remove(folder)
        tile_store.create_store(store, lattice.frame, lattice.chunk_px)
    by_chunk = replace(plan, grid=grid, windows=Windows(grid), tiles=np.argwhere(wanted), context_px=0)
    return Work(by_chunk, store, Checkpoint(checksums, job.pixels_key, (*grid.shape, 1), np.float64))


def _finish(job: Job, work: Work, path: Path) -> None:
    plan, lattice, folder = work.plan, work.plan.lattice, work.checkpoint.path.parent
    manifest = tile_store.Manifest(
        slide=str(job.source.path),
        key=job.pixels_key,
        mpp=job.card.mpp,
        frame=lattice.frame,
        chunk_px=lattice.chunk_px,
        stain=job.card.stain,
        stain_fit=lattice.stain_fit,
        chunks=len(plan.tiles),
    )
    survey = plan.survey.with_losses(work.checkpoint.losses)
    tile_store.finish_store(folder / STORE_NAME, manifest, survey, plan.tiles, work.checkpoint.read(plan.tiles)[:, 0])
    if path.exists():
        remove(folder / "earlier")
        path.rename(folder / "earlier")
    (folder / STORE_NAME).rename(path)
    remove(folder)
    with suppress(OSError):  # it holds a run's unfinished work
        job.folder.work.rmdir()
