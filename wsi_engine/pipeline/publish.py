"""The last stage: a slide's outputs, or its failure, into its folder."""

import time
from contextlib import suppress

from wsi_engine.analysis.record import Analysis
from wsi_engine.common.files import remove
from wsi_engine.errors import NotASlideError, SlideError
from wsi_engine.pipeline.failures import as_ours, status_of
from wsi_engine.pipeline.guarded import Errand
from wsi_engine.pipeline.run import Stages
from wsi_engine.storage.output_folder import SlideFolder
from wsi_engine.summary import Summary


def publish(stages: Stages, folder: SlideFolder, analysis: Analysis) -> Summary:
    with stages.timed("publish"):
        from wsi_engine.outputs.writers import writers_for

        staging, writers = folder.staging(), writers_for(analysis.card)
        stages.engine.threads.map(lambda name: writers[name](analysis, staging / name), writers)
    seconds = stages.seconds | {"total": time.perf_counter() - stages.started}
    return folder.commit(
        analysis.summary.model_copy(update={"seconds": {stage: round(s, 3) for stage, s in seconds.items()}})
    )


def publish_failure(stages: Stages, folder: SlideFolder, error: Exception) -> Summary:
    """Record why a slide has no result. Finished blocks are kept, and a fault that is not its own displaces nothing."""
    source = stages.source
    is_the_slides_fault, error = isinstance(error, SlideError), as_ours(source, error)
    skipped = status_of(source, error) == "skipped" and not folder.find()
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


def _finished(stages: Stages, folder: SlideFolder) -> Summary | None:
    return folder.finished(stages.key)


def _analyse(stages: Stages, folder: SlideFolder) -> Summary:
    return publish(stages, folder, stages.analyse())


ANALYSE = Errand("journal", _analyse, publish_failure, _finished)
