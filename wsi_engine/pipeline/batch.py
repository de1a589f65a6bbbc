"""Many slides with one model. A few are under way at once, so one is planned or written while another is scored."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

from wsi_engine.errors import NotASlideError, UsageError
from wsi_engine.files import remove
from wsi_engine.names import STORE_NAME
from wsi_engine.pipeline.catalogue import Catalogue
from wsi_engine.pipeline.conclude import find_damage, incomplete_error
from wsi_engine.pipeline.engine import Engine
from wsi_engine.pipeline.folders import SlideFolder, prepare_output
from wsi_engine.pipeline.guarded import process
from wsi_engine.pipeline.publishing import as_ours
from wsi_engine.pipeline.stages import Progress, Stages, no_progress
from wsi_engine.slide.sources import Source
from wsi_engine.summary import Status, Summary

_R = TypeVar("_R")
_TICK_S = 0.2


@dataclass(frozen=True)
class Tiled:
    """What became of a slide that was to be tiled."""

    slide: Path
    status: Status
    store: Path | None = None
    error: str | None = None


def slide_folders(root: Path, sources: Sequence[Source]) -> dict[Source, SlideFolder]:
    """Where two slides of a batch share a name, neither has it to itself, whichever ends first."""
    prepare_output(root)
    names = Counter(source.name.casefold() for source in sources if source.looks_like_slide)
    return {source: SlideFolder(root, source, shared_name=names[source.name.casefold()] > 1) for source in sources}


def run_batch(engine: Engine, sources: Sequence[Source], progress: Progress = no_progress) -> Iterator[Summary]:
    """Analyse each slide that is not finished already, and give every summary in the order of `sources`."""
    folders = slide_folders(engine.options.output_dir, sources)
    catalogue = Catalogue(engine.options.output_dir)

    def tick(ended: bool) -> None:
        if ended:
            catalogue.note_change()
        catalogue.refresh(now=False)

    try:
        yield from in_lanes(engine, sources, lambda source: process(engine, source, folders[source], progress), tick)
    except BaseException:
        catalogue.note_change()  # a slide may have ended while the run was stopping
        raise
    finally:
        catalogue.refresh()


def tile_batch(engine: Engine, sources: Sequence[Source], progress: Progress = no_progress) -> Iterator[Tiled]:
    """Write a tile store into each slide's folder."""
    from wsi_engine.pipeline.tiling import tile

    folders = slide_folders(engine.options.output_dir, sources)

    def work(source: Source) -> Tiled:
        folder = folders[source]
        try:
            if source.is_store:
                raise NotASlideError(f"{source.path}: is a tile store already. Score it with `wsi-engine run`.")
            with folder.locked(engine.stop), Stages(engine, source, folder.work / "tiling", progress) as stages:
                plan = tile(stages, stages.plan(), folder.claim() / STORE_NAME)
                remove(folder.work / "tiling")
        except UsageError:
            raise
        except Exception as error:  # noqa: BLE001 (a slide fails alone, whatever it raised)
            skipped = isinstance(error, NotASlideError) and not source.named
            return Tiled(source.path, "skipped" if skipped else "failed", error=str(as_ours(source, error)))
        if damage := find_damage(plan.survey, plan.survey.facts.losses)[0]:
            return Tiled(source.path, "incomplete", plan.store, incomplete_error(source.path, damage))
        return Tiled(source.path, "ok" if len(plan.tiles) else "no_tissue", plan.store)

    yield from in_lanes(engine, sources, work, lambda _: None)


def in_lanes(
    engine: Engine, sources: Sequence[Source], work: Callable[[Source], _R], tick: Callable[[bool], None]
) -> Iterator[_R]:
    lanes = min(8, max(2, engine.options.threads // 2))
    waiting, ordered = iter(sources), deque[Future[_R]]()
    flying: set[Future[_R]] = set()
    with ThreadPoolExecutor(lanes, thread_name_prefix="wsi-slide") as pool:
        try:
            while True:
                for source in islice(waiting, lanes - len(flying)):
                    ordered.append(pool.submit(work, source))
                    flying.add(ordered[-1])
                while ordered and ordered[0] not in flying:
                    yield ordered.popleft().result()
                if not flying:
                    return
                ended, flying = wait(flying, _TICK_S, FIRST_COMPLETED)
                tick(bool(ended))
                for future in ended:
                    future.result()  # a wrong call ends the run at once
        except BaseException:
            engine.stop.set()
            raise
