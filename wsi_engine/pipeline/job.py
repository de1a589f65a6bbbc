"""A slide under way, and its jobs: one for each model, with its own keys and folder."""

import hashlib
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Self

from wsi_engine.common.files import remove
from wsi_engine.common.version import __version__
from wsi_engine.errors import TransientError
from wsi_engine.execution.batch import Progress
from wsi_engine.execution.blocks import SlideFile
from wsi_engine.model import Model
from wsi_engine.pipeline.engine import Engine
from wsi_engine.slide.base import Reader
from wsi_engine.slide.shared import shared_reader
from wsi_engine.slide.sources import Source
from wsi_engine.storage.output_folder import SlideFolder, retire_parts
from wsi_engine.summary import ModelSummary, Settings, Summary

_LIBRARIES = ("onnxruntime", "openslide-bin", "tifffile", "numpy", "opencv-python-headless")


class Slide:
    """A context manager, which keeps the file open from its first use to the end."""

    def __init__(
        self,
        engine: Engine,
        source: Source,
        progress: Progress = lambda _done, _total: None,
        *,
        shared_name: bool = False,
        stamp: str | None = None,
    ) -> None:
        """`progress` is told of tiles. `shared_name` says that another slide of the batch has the same name."""
        self.engine = engine
        self.source = source
        self.progress = progress
        self.stamp = stamp or source.stamp()
        mpp = source.mpp or engine.options.mpp  # a list's scale for one slide comes before the one for all
        self.mpp = None if mpp is None else float(mpp)
        self.survey_key = _hash(self.stamp, self.mpp, __version__)
        self.jobs = [
            Job(self, model, SlideFolder(output, source, shared_name=shared_name))
            for output, model in engine.models.items()
        ]
        self.started = time.perf_counter()
        self.seconds: dict[str, float] = {}
        self._opened = ExitStack()
        self._reader: Reader | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader = None
        self._opened.close()

    @property
    def reader(self) -> Reader:
        if self._reader is None:
            self._reader = self._opened.enter_context(shared_reader(self.source.path, self.stamp))
        return self._reader

    @property
    def file(self) -> SlideFile:
        return SlideFile(self.source.path, self.stamp, self.source.path.stat().st_size)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Wait for any other run that is at work on this slide. All take the locks in one order."""
        with ExitStack() as locks:
            for job in sorted(self.jobs, key=lambda job: job.work):
                locks.enter_context(job.folder.locked(self.engine.stop))
            yield

    def retire_parts(self) -> None:
        for output in self.engine.models:
            retire_parts(output, self.source)

    def check_unchanged(self) -> None:
        if self.source.stamp() != self.stamp:
            raise TransientError(f"{self.source.path}: changed while it was read. Run again once it is copied whole.")


class Job:
    """One slide and one model."""

    def __init__(self, slide: Slide, model: Model, folder: SlideFolder) -> None:
        engine, options = slide.engine, slide.engine.options
        self.source = slide.source
        self.model = model
        self.card = model.card.with_options(options)
        self.folder = folder
        self.settings = Settings(
            mpp=slide.mpp,
            overlap=self.card.overlap,
            stain=self.card.stain.method,
            fusion=options.fusion,
            roi=str(engine.roi_path) if engine.roi_path else None,
            backend=options.backend,
        )
        # Each key is a hash of all that a stage's result depends on. Workers and schedulers are in none.
        roi = None if engine.roi is None else engine.roi.wkb
        self.pixels_key = _hash(slide.survey_key, model.sha256, self.card.overlap, self.card.stain.method, roi)
        self.predictions_key = _hash(self.pixels_key, options.backend)
        self.key = _hash(self.predictions_key, options.fusion)
        self.work = folder.work / "run"
        """Holds the survey and the predictions until they are published."""

    def finished(self) -> Summary | None:
        """The stored result, if it is whole and for this key."""
        return self.folder.finished(self.key)

    def published(self, name: str) -> Path | None:
        """Where a file of the slide's last result would lie."""
        folder = self.folder.find()
        return folder / name if folder else None

    def clean_up(self) -> None:
        """Remove the work of a finished job. Hold the slide's lock."""
        remove(self.work)
        with suppress(OSError):  # it holds an unfinished tile store
            self.folder.work.rmdir()

    def blank_summary(self, backends: Collection[str] = ()) -> Summary:
        """A summary that names only the slide, the model and the settings."""
        return Summary(
            slide=str(self.source.path),
            output="",
            status="failed",
            model=ModelSummary.of(self.card, self.model.sha256),
            settings=self.settings.model_copy(update={"backend": "+".join(sorted(backends)) or self.settings.backend}),
            versions=_versions(),
            key=self.key,
        )


def _hash(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


@cache
def _versions() -> dict[str, str]:
    from importlib.metadata import distributions

    found = {name: each.version for name in _LIBRARIES for each in distributions(name=name)}
    return {"wsi-engine": __version__} | found
