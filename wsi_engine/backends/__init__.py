"""What runs a model's network."""

from wsi_engine.backends.base import Backend
from wsi_engine.backends.choice import Choice, open_backend
from wsi_engine.backends.gpu import compile_if_possible

__all__ = ["Backend", "Choice", "compile_if_possible", "open_backend"]
