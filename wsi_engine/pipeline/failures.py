"""What an error means for the slide that it ended."""

import logging
from typing import Literal

from wsi_engine.errors import NotASlideError, SlideError, TransientError, explain
from wsi_engine.slide.sources import Source

_log = logging.getLogger(__name__)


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


def status_of(source: Source, error: Exception) -> Literal["skipped", "failed"]:
    """A file that is no slide is passed over, unless the user named it."""
    return "skipped" if isinstance(error, NotASlideError) and not source.named else "failed"
