"""What the slides of one run share: the model, the settings, the threads and the cluster."""

import hashlib
import logging
import threading
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import Self

from wsi_engine.backends import Choice, open_backend
from wsi_engine.common.version import __version__
from wsi_engine.execution.threads import Feeding, Scheduler, Threads
from wsi_engine.model import load_model
from wsi_engine.options import Options
from wsi_engine.slide.annotations import read_annotations
from wsi_engine.slide.sources import Source
from wsi_engine.summary import ModelSummary, Settings, Summary

_log = logging.getLogger(__name__)
_LIBRARIES = ("onnxruntime", "openslide-bin", "tifffile", "numpy", "opencv-python-headless")


class Engine:
    """A context manager. Everything that makes a call wrong is found on creating it, or on loading the backend."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.model = load_model(options.model)
        card = self.model.card
        overlap = card.overlap if options.overlap is None else options.overlap
        self.card = card.model_copy(update={"overlap": float(overlap), "stain": card.stain.using(options.stain)})
        """The model's card, with the options applied."""
        self._roi_path = None if options.roi is None else Path(options.roi).expanduser().resolve()
        self.roi = None
        if self._roi_path:
            import shapely

            self.roi = shapely.union_all([each.outline for each in read_annotations(self._roi_path)])
        self.stop = threading.Event()
        self.threads = Threads(options.threads, self.stop)
        self.scheduler: Scheduler = self.threads
        if options.scheduler is not None:
            from wsi_engine.execution.cluster import Cluster

            self.scheduler = Cluster(options.scheduler, self.stop, options.threads)
        self._backend: Future[Choice] | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop.set()
        self.threads.close()
        self.scheduler.close()

    def load_backend(self, *, wait: bool) -> None:
        """Load the model while the first slide is surveyed; never, if all are finished. A cluster loads its own."""
        if self.options.scheduler is not None:
            return
        with self._lock:
            self._backend = self._backend or self.threads.submit(self._open_backend)
        if wait:
            self._backend.result()

    def _open_backend(self) -> Choice:
        choice = open_backend(self.model.reference, self.model.sha256, self.options.backend)
        _log.info("Backend: %s (%s)", choice.backend.name, choice.reason)
        if choice.backend.on_gpu:
            self.scheduler = Feeding(self.threads)
        return choice

    def mpp_of(self, source: Source) -> float | None:
        """A list's own scale for a slide is more particular than `--mpp`, so it comes first."""
        mpp = source.mpp or self.options.mpp
        return None if mpp is None else float(mpp)

    def key(self, source: Source, stamp: str) -> str:
        """A hash of all that a result depends on. Workers and schedulers are not among it."""
        card, options = self.card, self.options
        roi = self.roi.wkb if self.roi is not None else None
        facts = (stamp, self.model.sha256, self.mpp_of(source), card.overlap, card.stain.method, roi)
        return hashlib.sha256(ascii((*facts, options.fusion, options.backend, __version__)).encode()).hexdigest()

    def blank_summary(self, source: Source) -> Summary:
        """A summary of a slide for which nothing is known yet."""
        card = self.card
        return Summary(
            slide=str(source.path),
            output="",
            status="failed",
            model=ModelSummary.of(card, self.model.sha256),
            settings=Settings(
                mpp=self.mpp_of(source),
                overlap=card.overlap,
                stain=card.stain.method,
                fusion=self.options.fusion,
                roi=str(self._roi_path) if self._roi_path else None,
                backend=self.options.backend,
            ),
            versions=_versions(),
        )


@cache
def _versions() -> dict[str, str]:
    from importlib.metadata import distributions

    found = {name: each.version for name in _LIBRARIES for each in distributions(name=name)}
    return {"wsi-engine": __version__} | found
