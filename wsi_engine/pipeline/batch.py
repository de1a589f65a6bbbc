"""Many slides: a few at once, in a child process, with the listings kept current."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from wsi_engine.common.files import size_bytes
from wsi_engine.common.remote.path import RemotePath
from wsi_engine.errors import SlideError
from wsi_engine.execution.batch import Advanced, Ended, Event, Progress, in_order, run_overlapped
from wsi_engine.execution.child import DiedError
from wsi_engine.execution.isolation import run_isolated
from wsi_engine.options import Options
from wsi_engine.pipeline.engine import Engine
from wsi_engine.pipeline.job import Job, Slide
from wsi_engine.pipeline.publish import publish_failure
from wsi_engine.pipeline.run import run_slide, tile_slide
from wsi_engine.pipeline.scenes import each_scene
from wsi_engine.pipeline.tile import Tiled, tiling_failure
from wsi_engine.slide.sources import Source
from wsi_engine.storage.listings import Listings
from wsi_engine.storage.output_folder import prepare_output
from wsi_engine.summary import Summary

_R = TypeVar("_R")
_Item = tuple[Source, bool]
"""A slide, and whether another of the batch has its name."""
BatchProgress = Callable[[Source, int, int], None]
"""Told a slide's tiles done and in all."""
_SMALL_BYTES = 32 << 20


def run_batch(
    options: Options,
    sources: Sequence[Source],
    progress: BatchProgress | None = None,
    *,
    work: Callable[[Slide], list[Summary]] = run_slide,
    at_once: int | None = None,
) -> Iterator[Summary]:
    """Analyse each slide that is not finished already. Gives a summary a slide, scene and model, in that order."""
    listings = Listings(options.outputs, sources)

    def listed(events: Iterator[Event[list[Summary]]]) -> Iterator[Event[list[Summary]]]:
        for event in events:
            # When a slide's inference begins, the label of a file that it replaces has been withdrawn.
            if isinstance(event, Ended) or (isinstance(event, Advanced) and not event.done):
                listings.note_change()
            listings.refresh(now=False)
            yield event

    try:
        for summaries in in_order(
            listed(_events(options, sources, progress, partial(each_scene, work), publish_failure, at_once))
        ):
            yield from summaries
    except KeyboardInterrupt:
        listings.note_change()  # a slide may have ended while the run was stopping
        raise
    finally:
        listings.refresh()


def tile_batch(options: Options, sources: Sequence[Source], progress: BatchProgress | None = None) -> Iterator[Tiled]:
    """Write a tile store into each slide's folder."""
    return run_each(options, sources, partial(each_scene, tile_slide), tiling_failure, progress)


def run_each(
    options: Options,
    sources: Sequence[Source],
    work: Callable[[Slide], list[_R]],
    fail: Callable[[Job, Exception], _R],
    progress: BatchProgress | None = None,
) -> Iterator[_R]:
    """Give the outcomes of `work`, which must be picklable, on each slide. `fail` gives those of one that crashes."""
    for outcomes in in_order(_events(options, sources, progress, work, fail, None)):
        yield from outcomes


def prepare_outputs(options: Options) -> None:
    for output in dict.fromkeys([options.output_dir, *options.outputs]):
        prepare_output(output)


def _events(
    options: Options,
    sources: Sequence[Source],
    progress: BatchProgress | None,
    work: Callable[[Slide], list[_R]],
    fail: Callable[[Job, Exception], _R],
    at_once: int | None,
) -> Iterator[Event[list[_R]]]:
    # Where two slides share a name, neither has it to itself, whichever ends first.
    names = Counter(source.name.casefold() for source in sources if source.looks_like_slide)
    items = {index: (source, names[source.name.casefold()] > 1) for index, source in enumerate(sources)}
    at_once = at_once or _slides_at_once(options, sources)

    def crashed(item: _Item, died: DiedError) -> list[_R]:
        error = SlideError(
            f"{item[0].path}: the process that read it died ({died}). "
            "The file is probably damaged, or too large for this machine's memory. Export it again."
        )
        with Engine(replace(options, scheduler=None)) as engine:
            slide = Slide(engine, item[0], shared_name=item[1])
            with slide.locked():
                return [fail(job, error) for job in slide.jobs]

    events: Iterator[Event[list[_R]]]
    if portable := _for_a_child(options):
        events = run_isolated(partial(_work_through, portable, work, at_once), items, crashed)
    else:
        events = _work_through(options, work, at_once, items)
    for event in events:
        if progress and isinstance(event, Advanced):
            progress(sources[event.index], event.done, event.total)
        yield event


def _work_through(
    options: Options, work: Callable[[Slide], _R], at_once: int, items: Mapping[int, _Item]
) -> Iterator[Event[_R]]:
    with Engine(options) as engine:
        prepare_outputs(options)

        def work_on(item: _Item, progress: Progress) -> _R:
            return work(Slide(engine, item[0], progress, shared_name=item[1]))

        yield from run_overlapped(work_on, items, at_once, engine.stop)


def _for_a_child(options: Options) -> Options | None:
    """None where the workers are threads of this process, which no other can reach."""
    if options.scheduler is None or isinstance(options.scheduler, str):
        return options
    from wsi_engine.execution.cluster import access_of

    access = access_of(options.scheduler)
    return replace(options, scheduler=access) if access else None


def _slides_at_once(options: Options, sources: Sequence[Source]) -> int:
    """Small files spend half their time outside the network, so one more of them is kept under way."""
    count = min(8, max(2, options.threads // 2))
    return count + 1 if all(map(_is_small, sources)) else count


def _is_small(source: Source) -> bool:
    if isinstance(source.path, RemotePath):
        return True  # it waits for its server, whatever its size
    with suppress(OSError):
        return not source.is_store and sum(map(size_bytes, source.files())) < _SMALL_BYTES
    return True
