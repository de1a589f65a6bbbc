"""The errors that users meet. Each message is one line: the file, the cause and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager


class WsiEngineError(Exception):
    """Base of every error that wsi-engine raises on purpose."""


class UsageError(WsiEngineError, ValueError):
    """A wrong call: a bad option, list, recipe or annotation file."""


class ModelError(UsageError):
    """A model cannot be found, read or served."""


class BackendError(UsageError):
    """The backend asked for cannot run on this machine."""


class MissingExtraError(UsageError):
    """An optional dependency is not installed."""


class SlideError(WsiEngineError):
    """One slide cannot be analysed. Trying again changes nothing until the file or the options do."""


class NotASlideError(SlideError):
    """A file is not of a kind that we read."""


class UnsupportedError(SlideError):
    """A slide shows no damage, but is of a format, variant or size that we do not read."""


class TransientError(WsiEngineError):
    """The disk, the network or the cluster failed. Trying again may succeed."""


class Stopped(BaseException):
    """The run was interrupted, and this thread is to end its part."""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import of an optional dependency into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{purpose} needs {error.name}, which is not installed. {how_to_install(extra)}"
        ) from error


def how_to_install(extra: str) -> str:
    return f"In the wsi-engine checkout, run: pip install '.[{extra}]'"


def explain(error: Exception) -> str:
    """Put a foreign error on one line, naming the field where pydantic raised it."""
    from pydantic import ValidationError

    if isinstance(error, ValidationError):
        problems = ((".".join(map(str, item["loc"])), item["msg"]) for item in error.errors())
        return "; ".join(f"{field}: {message}" if field else message for field, message in problems)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return " ".join(str(error).split()) or type(error).__name__
