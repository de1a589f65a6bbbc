"""What the slides of one run share: the options, the models, the threads and the cluster."""

import logging
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Self

import shapely

from wsi_engine.backends import open_backend
from wsi_engine.execution.threads import Feeding, Scheduler, Threads
from wsi_engine.model import load_model
from wsi_engine.options import Options
from wsi_engine.slide.annotations import read_annotations

_log = logging.getLogger(__name__)


class Engine:
    """A context manager. Whatever makes a call wrong is found on creating it, or on loading the backends."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.models = {output: load_model(name) for output, name in options.outputs.items()}
        """By output folder."""
        self.roi_path = None if options.roi is None else Path(options.roi).expanduser().resolve()
        self.roi, self.roi_is_on_canvas = None, False
        if self.roi_path:
            annotations = read_annotations(self.roi_path)
            self.roi = shapely.union_all([each.outline for each in annotations])
            self.roi_is_on_canvas = annotations[0].on_canvas
        self.stop = threading.Event()
        self.threads = Threads(options.threads, self.stop)
        self.scheduler: Scheduler = self.threads
        if options.scheduler is not None:
            from wsi_engine.execution.cluster import Cluster

            self.scheduler = Cluster(options.scheduler, self.stop, options.threads)
        self._loading: Future[None] | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop.set()
        self.threads.close()
        self.scheduler.close()

    def load_backends(self, *, wait: bool) -> None:
        """Load the networks while the first slide is surveyed; never, if all are finished. A cluster loads its own."""
        if self.options.scheduler is not None:
            return
        with self._lock:
            self._loading = self._loading or self.threads.submit(self._open_backends)
        if wait:
            self._loading.result()

    def _open_backends(self) -> None:
        models = [model for model in self.models.values() if model.card.has_graph]
        choices = [open_backend(model.reference, model.sha256, self.options.backend) for model in models]
        for choice in dict.fromkeys(f"{each.backend.name} ({each.reason})" for each in choices):
            _log.info("Backend: %s", choice)
        if any(choice.backend.on_gpu for choice in choices):
            self.scheduler = Feeding(self.threads)
