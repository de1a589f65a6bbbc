"""Preparing a slide into a tile store."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from pydantic import TypeAdapter

from wsi_engine.common.arrays import Indices
from wsi_engine.common.files import remove
from wsi_engine.common.names import STORE_NAME
from wsi_engine.errors import SlideError
from wsi_engine.execution.blocks import Job, Prepared
from wsi_engine.geometry.grid import Grid
from wsi_engine.pipeline.plan import Plan, group, make_block
from wsi_engine.pipeline.run import Stages
from wsi_engine.pipeline.store_plan import plan_from_store
from wsi_engine.slide.mosaic import Losses
from wsi_engine.storage.checkpoint import Log
from wsi_engine.storage.tile_store import Manifest, chunk_reader, create_store, finish_store, open_store, write_chunks

_Written = tuple[int, list[tuple[int, int, int]], Losses]
_WRITTEN = TypeAdapter(_Written)


def tile(stages: Stages, plan: Plan, path: Path, *, margin: bool = True) -> Plan:
    """Prepare the plan's pixels into a store at `path`, unless it is there already; give the plan that reads it.

    With `margin`, the chunks around the tissue are stored too, so that the store serves other overlaps.
    An earlier store stays until the new one is whole.
    """
    assert stages.journal is not None
    engine, key = stages.engine, f"{stages.key}{'+margin' * margin}"
    with stages.timed("tile"):
        with suppress(SlideError):
            manifest, _, stored = open_store(path)
            if manifest.key == key:
                read = chunk_reader(path)  # which refuses a damaged chunk; the store is then made again
                engine.threads.map(lambda place: read(*place[::-1]).size, np.argwhere(stored).tolist())
                return plan_from_store(engine, path)
        wanted = plan.chunks()
        if margin:
            tissue = Grid.over(plan.grid.frame, plan.chunk_px).cell_shares(
                plan.survey.tissue & (True if plan.inside is None else plan.inside)
            )
            wanted |= cv2.dilate((tissue > 0).view(np.uint8), np.ones((3, 3), np.uint8)).view(bool)
        work = stages.journal.folder / f"store{'+margin' * margin}"
        done = _write_all(stages, plan, np.argwhere(wanted), work)
        stages.check_unchanged()
        facts = plan.survey.facts
        losses = Losses.union([facts.losses, *(losses for _, _, losses in done)])
        survey = replace(plan.survey, facts=facts.model_copy(update={"losses": losses}))
        written = [chunk for _, chunks, _ in done for chunk in chunks]
        card = engine.card
        manifest = Manifest(
            slide=str(stages.source.path),
            key=key,
            mpp=card.mpp,
            chunk_px=plan.chunk_px,
            stain=card.stain,
            chunks=len(written),
        )
        finish_store(work / STORE_NAME, manifest, survey, written)
        if path.exists():
            remove(work / "earlier")
            path.rename(work / "earlier")
        (work / STORE_NAME).rename(path)
        remove(work)
        return plan_from_store(engine, path)


def _write_all(stages: Stages, plan: Plan, chunks: Indices, work: Path) -> list[_Written]:
    store, log = work / STORE_NAME, Log(work / "written", _WRITTEN)
    done = {record[0]: record for record in log} if store.exists() else {}
    if not done:
        remove(work)
        create_store(store, plan.grid.frame, plan.chunk_px)
    lattice = Grid.over(plan.grid.frame, plan.chunk_px)
    count = sum(len(written) for _, written, _ in done.values())

    def keep(record: _Written) -> None:
        nonlocal count
        log.append(record)
        done[record[0]] = record
        count += len(record[1])
        stages.progress(stages.source, count, len(chunks))

    stages.progress(stages.source, count, len(chunks))
    blocks = [
        make_block(lattice, chunks[members], index)
        for index, members in enumerate(group(lattice, chunks))
        if index not in done
    ]
    stages.engine.scheduler.run(stages.job(plan), blocks, partial(_write_block, store), keep)
    return list(done.values())


def _write_block(store: Path, _job: Job, prepared: Prepared) -> _Written:
    if not store.is_dir():
        raise SlideError(
            f"{store}: a worker cannot see this folder. Put the output folder on storage that all workers share."
        )
    return prepared.block.index, write_chunks(store, prepared.chunks), prepared.losses
