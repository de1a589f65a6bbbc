"""The publish stage: write a slide's outputs, or its failure, into its folder."""

import logging
import shutil
import time
from contextlib import suppress
from typing import Literal

from wsi_engine.analysis.record import Analysis
from wsi_engine.common.files import remove
from wsi_engine.common.names import PREDICTIONS, SURVEY
from wsi_engine.errors import NotASlideError, SlideError, TransientError, explain
from wsi_engine.pipeline.job import Job, Slide
from wsi_engine.slide.sources import Source
from wsi_engine.summary import Summary

_log = logging.getLogger(__name__)


def publish(slide: Slide, job: Job, analysis: Analysis) -> Summary:
    """The survey and the predictions stay with the result, so that it can be summarised again without inference."""
    from wsi_engine.outputs.writers import writers_for

    started, staging, writers = time.perf_counter(), job.folder.staging(), writers_for(analysis.card)
    slide.engine.threads.map(lambda name: writers[name](analysis, staging / name), writers)
    shutil.copyfile(job.work / SURVEY, staging / SURVEY)
    shutil.copytree(job.work / PREDICTIONS, staging / PREDICTIONS, copy_function=shutil.copyfile)
    slide.check_unchanged()
    now = time.perf_counter()
    seconds = slide.seconds | {"publish": now - started, "total": now - slide.started}
    rounded = {stage: round(value, 3) for stage, value in seconds.items()}
    return job.folder.commit(analysis.summary.model_copy(update={"seconds": rounded, "file": slide.state}))


def publish_summary(slide: Slide, job: Job, summary: Summary) -> Summary:
    """A result that has no other files."""
    slide.check_unchanged()
    job.folder.staging()
    seconds = {"total": round(time.perf_counter() - slide.started, 3)}
    return job.folder.commit(summary.model_copy(update={"seconds": seconds}))


def publish_failure(job: Job, error: Exception) -> Summary:
    """Record why a slide has no result. Finished blocks are kept, and a fault that is not its own displaces nothing."""
    folder, is_the_slides_fault = job.folder, isinstance(error, SlideError)
    error = as_slide_error(job.source, error)
    status = "failed" if folder.find() else failure_status(job.source, error)
    path, scene = job.source.path, job.source.scene
    summary = job.blank_summary().model_copy(
        update={
            "status": status,
            "error": str(error) if scene is None else str(error).replace(f"{path}:", f"{path}: scene {scene + 1}:", 1),
            "output": str(folder.find() or ""),
            "key": "",
            "settings_key": "",
        }
    )
    with suppress(OSError, TransientError):
        job.withdraw_stale()
    with suppress(OSError):  # on a full disk, the caller still learns of the failure
        if status == "skipped":
            summary = folder.record_skipped(summary)
        elif is_the_slides_fault or not ((earlier := folder.summary()) and earlier.files):
            folder.staging()
            summary = folder.commit(summary)
        if isinstance(error, NotASlideError):
            remove(folder.work)
        folder.work.rmdir()  # unless it holds unfinished work
    return summary


def as_slide_error(source: Source, error: Exception) -> SlideError | TransientError:
    """What ended a slide, as one of the two kinds: one that a retry may cure, and one that it cannot."""
    if isinstance(error, SlideError | TransientError):
        return error
    if isinstance(error, OSError):
        where = f" at {error.filename}" if error.filename else ""
        return TransientError(
            f"{source.path}: stopped by the disk{where} ({explain(error)}). Fix that; a rerun goes on from here."
        )
    if isinstance(error, MemoryError):
        return TransientError(
            f"{source.path}: ran out of memory. Lower --workers and run again: finished work is kept."
        )
    _log.debug("Unexpected error on %s", source.path, exc_info=error)
    return SlideError(f"{source.path}: unexpected {type(error).__name__} ({explain(error)}). Please report it.")


def failure_status(source: Source, error: Exception) -> Literal["skipped", "failed"]:
    """A file that is no slide is passed over, unless the user named it."""
    return "skipped" if isinstance(error, NotASlideError) and not source.named else "failed"
