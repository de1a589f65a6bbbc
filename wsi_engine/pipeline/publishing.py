"""The last stage: a slide's outputs, or its failure, into its folder."""

import logging
import time
from contextlib import suppress

from wsi_engine.analysis import Analysis
from wsi_engine.errors import NotASlideError, SlideError, TransientError, explain
from wsi_engine.files import remove
from wsi_engine.pipeline.folders import SlideFolder
from wsi_engine.pipeline.stages import Stages
from wsi_engine.slide.sources import Source
from wsi_engine.summary import Summary

_log = logging.getLogger(__name__)


def publish(stages: Stages, folder: SlideFolder, analysis: Analysis) -> Summary:
    with stages.timed("publish"):
        from wsi_engine.outputs.writers import WRITERS

        staging = folder.staging()
        stages.engine.threads.map(lambda name: WRITERS[name](analysis, staging / name), WRITERS)
    seconds = stages.seconds | {"total": time.perf_counter() - stages.started}
    summary = folder.commit(
        analysis.summary.model_copy(update={"seconds": {stage: round(s, 3) for stage, s in seconds.items()}})
    )
    remove(folder.work)
    return summary


def as_ours(source: Source, error: Exception) -> SlideError | TransientError:
    """What ended a slide, as one of the two kinds: one that a retry may cure, and one that it cannot."""
    if isinstance(error, SlideError | TransientError):
        return error
    if isinstance(error, OSError):
        where = f" at {error.filename}" if error.filename else ""
        return TransientError(
            f"{source.path}: stopped by the disk{where} ({explain(error)}). Mend that; a rerun goes on from here."
        )
    if isinstance(error, MemoryError):
        return TransientError(
            f"{source.path}: ran out of memory. Lower --workers and run again: finished work is kept."
        )
    _log.debug("Unexpected error on %s", source.path, exc_info=error)
    return SlideError(f"{source.path}: unexpected {type(error).__name__} ({explain(error)}). Please report it.")


def publish_failure(stages: Stages, folder: SlideFolder, error: Exception) -> Summary:
    """Record why a slide has no result. Finished blocks are kept, and a fault that is not its own displaces nothing."""
    source = stages.source
    is_the_slides_fault, error = isinstance(error, SlideError), as_ours(source, error)
    skipped = isinstance(error, NotASlideError) and not source.named and not folder.find()
    update = {"status": "skipped" if skipped else "failed", "error": str(error), "output": str(folder.find() or "")}
    summary = stages.engine.blank_summary(source).model_copy(update=update)
    with suppress(OSError):  # on a full disk, the caller still learns of the failure
        if skipped:
            summary = folder.record_skipped(summary)
        else:
            folder.staging()
            if is_the_slides_fault or not folder.has_results():
                summary = folder.commit(summary)
        if isinstance(error, NotASlideError):
            remove(folder.work)
    return summary
