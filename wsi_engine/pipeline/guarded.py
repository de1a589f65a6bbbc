"""One slide from its lock to its summary, so that whatever goes wrong costs no other slide.

A damaged file can crash a decoder, and the process with it. So a mark is left while a slide is worked on. A rerun that
finds the mark cannot know whether the slide or a `kill` ended the last run, and gives that slide a process of its own.
"""

import json
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from wsi_engine.errors import SlideError, UsageError
from wsi_engine.options import Options
from wsi_engine.pipeline.engine import Engine
from wsi_engine.pipeline.folders import SlideFolder, retire_parts
from wsi_engine.pipeline.publishing import publish, publish_failure
from wsi_engine.pipeline.stages import Progress, Stages
from wsi_engine.pipeline.threads import Stopped
from wsi_engine.slide.sources import Source
from wsi_engine.summary import Summary

_MARK = "running"
_PULSE_S = 0.25
Work = Callable[[Stages, SlideFolder], Summary]
"""Takes a slide through its stages and publishes it. A flow brings its own, in which each stage is a task."""


def _in_one_go(stages: Stages, folder: SlideFolder) -> Summary:
    return publish(stages, folder, stages.analyse())


def process(
    engine: Engine,
    source: Source,
    folder: SlideFolder,
    progress: Progress,
    *,
    alone: bool = False,
    work: Work = _in_one_go,
) -> Summary:
    """Raises only what ends the whole run: a UsageError, or an interruption."""
    try:
        with folder.locked(engine.stop), Stages(engine, source, folder.work / "journal", progress) as stages:
            if summary := folder.finished(stages.key):
                return summary
            if alone or not (folder.work / _MARK).exists():
                return _attempt(stages, folder, work)
        return _process_apart(engine, source, folder, progress)
    except OSError as error:
        return publish_failure(Stages(engine, source), folder, error)


def _attempt(stages: Stages, folder: SlideFolder, work: Work) -> Summary:
    mark = folder.work / _MARK
    try:
        folder.work.mkdir(parents=True, exist_ok=True)
        mark.touch()
        retire_parts(stages.engine.options.output_dir, stages.source)
        return work(stages, folder)
    except UsageError:
        raise
    except Exception as error:  # noqa: BLE001 (a slide fails alone, whatever it raised)
        return publish_failure(stages, folder, error)
    finally:
        mark.unlink(missing_ok=True)


def _process_apart(engine: Engine, source: Source, folder: SlideFolder, progress: Progress) -> Summary:
    scheduler = engine.options.scheduler
    options = replace(
        engine.options, scheduler=scheduler if isinstance(scheduler, str | None) else scheduler.scheduler.address
    )
    code = f"from wsi_engine import tuning; tuning.tune_process(); from {__name__} import serve; serve()"
    command = [sys.executable, "-P", "-c", code]
    # In a session of its own, so that Ctrl-C reaches only us. It ends when its input closes: when we stop, or die.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as child:
        assert child.stdin is not None and child.stdout is not None
        pickle.dump((options, source, folder), child.stdin)
        child.stdin.flush()
        for line in child.stdout:
            if engine.stop.is_set():
                raise Stopped
            match json.loads(line):
                case ["progress", done, total]:
                    progress(source, done, total)
                case ["summary", summary]:
                    return Summary.model_validate(summary)
                case ["usage", message]:
                    raise UsageError(message)
    error = SlideError(
        f"{source.path}: the process that read it died (exit code {child.returncode}). "
        "The file is probably damaged, or too large for this machine's memory. Export it again."
    )
    with folder.locked(engine.stop):
        summary = publish_failure(Stages(engine, source), folder, error)
        folder.work.mkdir(parents=True, exist_ok=True)
        (folder.work / _MARK).touch()  # so that the next run keeps it apart too
    return summary


def serve() -> None:
    """The other process: takes its orders on standard input, and reports on standard output."""
    options: Options
    options, source, folder = pickle.load(sys.stdin.buffer)
    channel, reporting = os.dup(1), threading.Lock()
    os.dup2(2, 1)  # what libraries print must not mix with the reports

    def report(*message: object) -> None:
        with reporting, suppress(BrokenPipeError), os.fdopen(channel, "w", closefd=False) as file:
            print(json.dumps(message), file=file)

    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    def keep_parent_awake() -> None:
        while True:
            time.sleep(_PULSE_S)
            report("alive")

    for duty in (end_with_parent, keep_parent_awake):
        threading.Thread(target=duty, daemon=True).start()
    try:
        with Engine(options) as engine:
            summary = process(
                engine, source, folder, lambda _, done, total: report("progress", done, total), alone=True
            )
        report("summary", summary.model_dump())
    except UsageError as error:
        report("usage", str(error))
