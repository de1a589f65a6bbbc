"""A file that holds several scans is run as one slide for each."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from wsi_engine.errors import SlideError, TransientError
from wsi_engine.outputs.pages.index import severity
from wsi_engine.pipeline.job import Slide
from wsi_engine.slide.opening import count_scenes
from wsi_engine.summary import Summary

_R = TypeVar("_R")


def each_scene(work: Callable[[Slide], list[_R]], slide: Slide) -> list[_R]:
    """The outcomes of `work` on a slide, or on each of its scenes. This reads the file, so a decoder may crash."""
    count = 1
    with suppress(SlideError, TransientError, OSError):  # the work meets the same error, and reports it
        count = _count(slide)
    return [outcome for scene in _split(slide, count) for outcome in work(scene)]


def stored_scenes(slide: Slide) -> list[Slide]:
    """The slide, or its scenes, as far as its stored results tell. The file is not opened."""
    summary = _scene(slide, 0).jobs[0].folder.summary()
    return list(_split(slide, summary.scenes if summary else 1))


def most_severe(summaries: Iterable[Summary]) -> Summary:
    """The scene that speaks for its file. One that has no answer comes before any that is not carcinoma."""
    return max(
        summaries, key=lambda summary: (summary.status != "no_tissue" or summary.needs_review, severity(summary))
    )


def _count(slide: Slide) -> int:
    """A stored result spares opening the file. Results that are no longer of its scenes are withdrawn."""
    if slide.source.is_store or not slide.stamp or _stored_count(slide) == 1:
        return 1
    if count := _stored_count(_scene(slide, 0)):
        return count
    for scene in (_scene(slide, number) for number in itertools.count()):
        if not any(job.folder.find() for job in scene.jobs):
            break
        _withdraw(scene, unless=scene.is_source_of)
    count = count_scenes(slide.source.path)
    if count > 1:
        _withdraw(slide, unless=lambda _: False)
    return count


def _withdraw(slide: Slide, unless: Callable[[Summary], bool]) -> None:
    with slide.locked():
        for job in slide.jobs:
            if (summary := job.folder.summary()) and not unless(summary):
                job.folder.withdraw()


def _stored_count(slide: Slide) -> int | None:
    """How many scenes the file has, if every model has a result that was made from it as it is now."""
    counts = {
        summary.scenes if (summary := job.folder.summary()) and slide.is_source_of(summary) else None
        for job in slide.jobs
    }
    return counts.pop() if len(counts) == 1 else None


def _split(slide: Slide, count: int) -> Iterator[Slide]:
    """One at a time, since each starts its own clock."""
    if count == 1:
        yield slide
    else:
        yield from (_scene(slide, number, count) for number in range(count))


def _scene(slide: Slide, number: int, count: int = 1) -> Slide:
    source = replace(slide.source, name=f"{slide.source.name}-scene{number + 1}", scene=number, scenes=count)
    return Slide(slide.engine, source, slide.progress, shared_name=slide.shared_name, stamp=slide.stamp)
