"""Batch inference on whole-slide images. For research, not diagnosis."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from wsi_engine.common.version import __version__
from wsi_engine.errors import SlideError, TransientError, UsageError, WsiEngineError

if TYPE_CHECKING:
    from wsi_engine.api import Cohort, Result, load, load_cohort, run, run_many, tile

# ONNX Runtime reports to its makers over the network unless this is set before it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "Cohort",
    "Result",
    "SlideError",
    "TransientError",
    "UsageError",
    "WsiEngineError",
    "__version__",
    "load",
    "load_cohort",
    "run",
    "run_many",
    "tile",
]


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that `wsi-engine --help` need not."""
    if name not in __all__:
        raise AttributeError(f"module 'wsi_engine' has no attribute {name!r}")
    return getattr(import_module("wsi_engine.api"), name)


def __dir__() -> list[str]:
    return __all__
