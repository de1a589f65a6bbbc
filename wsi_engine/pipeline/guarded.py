"""One slide from its lock to its outcome, so that whatever goes wrong costs no other slide.

A damaged file can crash a decoder, and the process with it. So a mark is left while a slide is worked on. A rerun that
finds the mark cannot know whether the slide or a `kill` ended the last run, and gives that slide a process of its own.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

from wsi_engine.common.files import remove
from wsi_engine.errors import SlideError, UsageError
from wsi_engine.execution.isolation import Count, DiedError, call_apart
from wsi_engine.options import Options
from wsi_engine.pipeline.engine import Engine
from wsi_engine.pipeline.run import Progress, Stages
from wsi_engine.slide.sources import Source
from wsi_engine.storage.output_folder import SlideFolder, retire_parts

_R = TypeVar("_R")


@dataclass(frozen=True)
class Errand(Generic[_R]):
    """What is to be done with a slide: analysing it, or tiling it. Its functions must bear pickling."""

    name: str
    """Of the folder that holds its unfinished work."""
    do: Callable[[Stages, SlideFolder], _R]
    fail: Callable[[Stages, SlideFolder, Exception], _R]
    finished: Callable[[Stages, SlideFolder], _R | None] | None = None
    """The outcome of an earlier run, where that can be told without reading the slide."""


def process(
    errand: Errand[_R],
    engine: Engine,
    source: Source,
    folder: SlideFolder,
    progress: Progress,
    *,
    alone: bool = False,
    do: Callable[[Stages, SlideFolder], _R] | None = None,
) -> _R:
    """Raises only what ends the whole run: a UsageError, or an interruption.

    `alone`: no other slide would be lost if this one crashed the process. `do` stands in for the errand's own, in this
    process only: a flow makes each stage a task.
    """
    try:
        with folder.locked(engine.stop), Stages(engine, source, folder.work / errand.name, progress) as stages:
            if errand.finished and (outcome := errand.finished(stages, folder)):
                tidy_up(errand, folder, stages.key)
                return outcome
            if alone or not _mark_of(errand, folder).exists():
                return _attempt(replace(errand, do=do or errand.do), stages, folder)
        return _process_apart(errand, engine, source, folder, progress)
    except OSError as error:
        return errand.fail(Stages(engine, source), folder, error)


def tidy_up(errand: Errand[_R], folder: SlideFolder, key: str) -> None:
    """Remove the work of a run that finished under this key, but was killed before it could. Hold the folder's lock."""
    if (folder.work / errand.name / key).exists():
        remove(folder.work / errand.name)
        _unmark(errand, folder)


def _attempt(errand: Errand[_R], stages: Stages, folder: SlideFolder) -> _R:
    try:
        _mark(errand, folder)
        retire_parts(stages.engine.options.output_dir, stages.source)
        outcome = errand.do(stages, folder)
        remove(folder.work / errand.name)
        return outcome
    except UsageError:
        raise
    except Exception as error:  # noqa: BLE001 (a slide fails alone, whatever it raised)
        return errand.fail(stages, folder, error)
    finally:
        _unmark(errand, folder)


def _mark_of(errand: Errand[_R], folder: SlideFolder) -> Path:
    return folder.work / f"{errand.name}.running"


def _mark(errand: Errand[_R], folder: SlideFolder) -> None:
    folder.work.mkdir(parents=True, exist_ok=True)
    _mark_of(errand, folder).touch()


def _unmark(errand: Errand[_R], folder: SlideFolder) -> None:
    _mark_of(errand, folder).unlink(missing_ok=True)
    with suppress(OSError):  # it holds unfinished work
        folder.work.rmdir()


def _process_apart(errand: Errand[_R], engine: Engine, source: Source, folder: SlideFolder, progress: Progress) -> _R:
    options = replace(engine.options, scheduler=engine.scheduler.for_another_process())
    try:
        return call_apart(
            partial(_process_alone, errand, options, source, folder), partial(progress, source), engine.stop
        )
    except DiedError as died:
        error = SlideError(
            f"{source.path}: the process that read it died (exit code {died}). "
            "The file is probably damaged, or too large for this machine's memory. Export it again."
        )
    with folder.locked(engine.stop):
        outcome = errand.fail(Stages(engine, source), folder, error)
        _mark(errand, folder)  # so that the next run keeps it apart too
    return outcome


def _process_alone(errand: Errand[_R], options: Options, source: Source, folder: SlideFolder, count: Count) -> _R:
    with Engine(options) as engine:
        return process(errand, engine, source, folder, lambda _, done, total: count(done, total), alone=True)
