"""A slide under way, and its jobs: one for each model, with its own keys and folder."""

import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Self

from wsi_engine.common.files import remove
from wsi_engine.common.remote.path import RemotePath
from wsi_engine.common.text import digest
from wsi_engine.common.version import __version__
from wsi_engine.errors import TransientError
from wsi_engine.execution.batch import Progress
from wsi_engine.execution.blocks import SlideFile
from wsi_engine.model import Model
from wsi_engine.pipeline.engine import Engine
from wsi_engine.slide.base import Reader
from wsi_engine.slide.fingerprint import file_status, fingerprint
from wsi_engine.slide.shared import shared_reader
from wsi_engine.slide.sources import Source
from wsi_engine.storage.output_folder import SlideFolder, retire_parts
from wsi_engine.summary import FileState, ModelSummary, Settings, Summary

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
        self.shared_name = shared_name
        self.stamp = ""
        """Empty if the slide's server cannot be reached. Entering the slide then raises the reason."""
        try:
            self.stamp = stamp or source.stamp()
        except TransientError as error:
            self._unreachable = error
        mpp = source.mpp or engine.options.mpp  # a list's scale for one slide comes before the one for all
        self.mpp = None if mpp is None else float(mpp)
        self.default_mpp: float | None = None
        """That of the options, once the slide has turned out to need it."""
        self.jobs = [
            Job(self, model, SlideFolder(output, source, shared_name=shared_name))
            for output, model in engine.models.items()
        ]
        self.started = time.perf_counter()
        self.seconds: dict[str, float] = {}
        self._opened = ExitStack()
        self._reader: Reader | None = None

    def __enter__(self) -> Self:
        if not self.stamp:
            raise self._unreachable
        return self

    def __exit__(self, *_: object) -> None:
        self._reader = None
        self._opened.close()

    @property
    def reader(self) -> Reader:
        if self._reader is None:
            self._reader = self._opened.enter_context(shared_reader(self.source.path, self.stamp, self.source.scene))
        return self._reader

    @property
    def file(self) -> SlideFile:
        return SlideFile(self.source.path, self.stamp, self.source.path.stat().st_size, self.source.scene)

    @cached_property
    def state(self) -> FileState:
        """The content is read only if no stored result shows that the files are untouched."""
        files = self.source.files()
        status = file_status(files)
        if not isinstance(self.source.path, RemotePath):
            for job in self.jobs:
                if (summary := job.folder.summary()) and summary.file and summary.file.status == status:
                    return FileState(stamp=self.stamp, status=status, fingerprint=summary.file.fingerprint)
        return FileState(stamp=self.stamp, status=status, fingerprint=fingerprint(files))

    @property
    def survey_key(self) -> str:
        """Each key is a hash of all that a stage's result depends on. Workers and schedulers are in none."""
        return digest((self.stamp, self.state.fingerprint, self.source.scene, self.mpp, self.default_mpp, __version__))

    def is_source_of(self, summary: Summary) -> bool:
        """Whether a result was made from the files as they are now. Those of release 0.1 do not say."""
        file = summary.file
        return file is not None and file.stamp == self.stamp and file.fingerprint == self.state.fingerprint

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
        self._slide = slide
        self._pixels = (model.sha256, self.card.overlap, self.card.stain.method, engine.roi and engine.roi.wkb)
        self.work = folder.work / "run"
        """Holds the survey and the predictions until they are published."""

    @property
    def pixels_key(self) -> str:
        if self.card.features:  # whatever else the card says, so that another head on them costs no inference
            encoder = (self.model.graph_sha256, self.card.tile_px, self.card.mpp, self.card.stain)
            return digest((self._slide.survey_key, encoder, self._pixels[1:]))
        return digest((self._slide.survey_key, self._pixels))

    @property
    def predictions_key(self) -> str:
        return digest((self.pixels_key, self._slide.engine.options.backend))

    @property
    def request_key(self) -> str:
        """Of what is asked for. Unlike the others, it is known without reading the slide."""
        return self._key(self._slide.engine.options.default_mpp)

    def finished(self) -> Summary | None:
        """The stored result, if it is whole and of these files and settings."""
        return self.folder.finished(self._is_wanted)

    def resume(self) -> Summary | None:
        """A present or previous result that will do. One of a replaced file is withdrawn. Hold the slide's lock."""
        self.folder.take_over_if_moved(lambda old: bool(old.file and old.file.fingerprint == self._fingerprint))
        summary = self.finished() or self.folder.restore(self._is_wanted)
        if not summary:
            self.withdraw_stale()
        return summary

    def withdraw_stale(self) -> None:
        """A label must not outlive the file that it was made from, whatever becomes of this run."""
        summary = self.folder.summary()
        if summary and summary.files and self._slide.stamp and not self._slide.is_source_of(summary):
            self.folder.withdraw()

    def published(self, name: str) -> list[Path]:
        """Where a file of this name would lie, in the slide's present and previous results."""
        return [folder / name for folder in self.folder.result_folders()]

    def clean_up(self) -> None:
        """Remove the work of a finished job. Hold the slide's lock."""
        remove(self.work)
        with suppress(OSError):  # it holds an unfinished tile store
            self.folder.work.rmdir()

    def blank_summary(self, backends: Collection[str] = ()) -> Summary:
        """A summary that names only the slide, the model and the settings."""
        slide, options = self._slide, self._slide.engine.options
        settings = Settings(
            mpp=slide.mpp,
            default_mpp=slide.default_mpp,
            overlap=self.card.overlap,
            stain=self.card.stain.method,
            fusion=options.fusion,
            roi=str(slide.engine.roi_path) if slide.engine.roi_path else None,
            backend="+".join(sorted(backends)) or options.backend,
        )
        return Summary(
            slide=str(self.source.path),
            scene=None if self.source.scene is None else self.source.scene + 1,
            scenes=self.source.scenes,
            output="",
            status="failed",
            model=ModelSummary.of(self.card, self.model.sha256, self.model.graph_sha256),
            settings=settings,
            versions=_versions(),
            key=self._key(slide.default_mpp),
            settings_key=self._settings_key(slide.default_mpp),
        )

    def file_summary(self, backends: Collection[str]) -> Summary:
        """A blank summary that also says which content the file has."""
        is_known = self._fingerprint in self.card.training_checksums
        return self.blank_summary(backends).model_copy(update={"file": self._slide.state, "in_training_data": is_known})

    @property
    def _fingerprint(self) -> str:
        return self._slide.state.fingerprint

    def _is_wanted(self, summary: Summary) -> bool:
        """A slide that states its scale is the same with any --default-mpp."""
        return summary.key in (self._key(None), self.request_key) and self._slide.is_source_of(summary)

    def _settings_key(self, default_mpp: float | None) -> str:
        options = self._slide.engine.options
        scales = self._slide.mpp, default_mpp and float(default_mpp)
        return digest((self._pixels, *scales, options.fusion, options.backend))

    def _key(self, default_mpp: float | None) -> str:
        return digest((self._slide.stamp, self._settings_key(default_mpp), __version__))


@cache
def _versions() -> dict[str, str]:
    from importlib.metadata import distributions

    found = {name: each.version for name in _LIBRARIES for each in distributions(name=name)}
    return {"wsi-engine": __version__} | found
