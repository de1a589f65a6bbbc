"""What runs a model's network."""

from wsi_engine.backends.base import Backend
from wsi_engine.backends.choice import Choice, open_backend

__all__ = ["Backend", "Choice", "open_backend"]
