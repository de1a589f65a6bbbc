"""Finding slides in what the user names: files, folders and lists. A slide of many files counts once."""

# ruff: noqa: PTH110, PTH112 (os.path answers False where pathlib raises, as for a folder that we may not enter)
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from wsi_engine.common.names import CHANGED, OWNER_FILE, RESULTS_MARK, RUN_FILES, STORE_MANIFEST, STORE_NAME, SURVEY
from wsi_engine.common.remote.path import RemotePath, as_path
from wsi_engine.common.tables import Row, read_slide_list
from wsi_engine.common.text import digest
from wsi_engine.errors import TransientError, UsageError
from wsi_engine.options import PathLike
from wsi_engine.slide.files import HAMAMATSU_SUFFIXES, companions, is_file, is_folder, is_zarr
from wsi_engine.slide.formats import dicom
from wsi_engine.slide.opening import IMAGE_SUFFIXES, SLIDE_SUFFIXES, UNREAD_FORMATS

_LIST_SUFFIXES = (".csv", ".tsv")
_KNOWN_SUFFIXES = SLIDE_SUFFIXES | IMAGE_SUFFIXES | UNREAD_FORMATS.keys()
_NOT_DICOM = _KNOWN_SUFFIXES - {".dcm"}


@dataclass(frozen=True)
class Source:
    """One slide, image or tile store, or a file that may turn out to be none."""

    path: Path
    name: str
    """What its folder of results is called, where that is free."""
    parts: tuple[Path, ...] = ()
    """The other files of a DICOM series."""
    mpp: float | None = None
    named: bool = True
    """False if it was only found in a folder."""
    scene: int | None = None
    """Which of a file's several `scenes` this is, from 0."""
    scenes: int = 1
    rows: tuple[Row, ...] = field(default=(), compare=False, repr=False)
    """Those of lists that name it."""

    @property
    def is_store(self) -> bool:
        return _is_store(self.path)

    @property
    def looks_like_slide(self) -> bool:
        """By its name alone; other files are still tried."""
        known = self.path.suffix.lower() in _KNOWN_SUFFIXES and not self.path.name.startswith("._")
        with suppress(TransientError):
            return known or bool(self.parts) or self.is_store or is_zarr(self.path)
        return True  # its server is away

    def files(self) -> list[Path]:
        """Every file that holds a part of it now."""
        if self.is_store:
            return [self.path / STORE_MANIFEST]
        return [self.path, *self.parts, *companions(self.path)]

    def stamp(self, *, as_listed: bool = False) -> str:
        """Changes when any of its files is replaced, added, removed or written to. `as_listed` asks no server anew."""
        for file in (self.path, *self.parts):
            if isinstance(file, RemotePath) and not as_listed:
                file.refresh()
        facts = []
        for file in self.files():
            with suppress(OSError):
                stat = file.stat()
                facts.append((str(file), stat.st_size, stat.st_mtime_ns))
        return digest(facts)


def find_sources(inputs: Sequence[PathLike], output: Path | None = None) -> list[Source]:
    """Each slide once, in the order given. The `output` folder is not searched, unless it is itself an input."""
    finder = _Finder(output)
    found: dict[Path, Source] = {}
    empty: list[Source] = []
    paths = [as_path(each) for each in inputs]
    for path in paths:
        entries: Sequence[tuple[Path, float | None, Row | None]] = [(path, None, None)]
        if path.suffix.lower() in _LIST_SUFFIXES and not path.is_dir():
            entries = read_slide_list(path)
        for entry, mpp, row in entries:
            rows = (replace(row, file=row.file.resolve()),) if row else ()
            in_entry = list(finder.find(entry))
            if not in_entry:
                empty.append(Source(entry.resolve(), entry.resolve().name, rows=rows))
            for source in in_entry:
                earlier = found.get(source.path, source)
                if mpp and earlier.mpp and mpp != earlier.mpp:
                    raise UsageError(f"{path}: gives {source.path} two scales, {earlier.mpp} and {mpp}. Keep one.")
                named = source.named or earlier.named
                found[source.path] = replace(source, mpp=mpp or earlier.mpp, named=named, rows=earlier.rows + rows)
    if not found:
        names = ", ".join(map(str, paths)) or "The input"
        raise UsageError(f"{names}: holds no files. Give a slide, or a folder or list of slides.")
    return [*found.values(), *dict.fromkeys(empty)]  # an empty folder fails, lest it be overlooked


def find_one(slide: PathLike) -> Source:
    """The slide that a file is or belongs to, or the only one in a folder."""
    sources = [each for each in find_sources([slide]) if each.named or each.looks_like_slide]
    if len(sources) != 1:
        raise UsageError(
            f"{as_path(slide)}: holds {len(sources)} slides, not one. Name one of them; "
            "`wsi-engine run` and wsi_engine.run_many() take many."
        )
    return replace(sources[0], named=True)


class _Finder:
    def __init__(self, output: Path | None) -> None:
        self._output = output
        self._series: dict[Path, dict[str, list[Path]]] = {}

    def find(self, path: Path) -> Iterator[Source]:
        # A link keeps its own name, which is the one that the user knows, and often the only one with a suffix.
        if not isinstance(path, RemotePath):
            path = path.resolve() if os.path.isdir(path) else path.parent.resolve() / path.name
        if not _is_folder_of_slides(path):
            yield self._source(path, named=True)
        elif index := _mirax_index(path):
            yield self._source(index, named=True)
        else:
            yield from self._walk(path, seen=set())

    def _walk(self, folder: Path, seen: set[Path]) -> Iterator[Source]:
        if folder.resolve() in seen:
            return
        seen.add(folder.resolve())
        try:
            entries = sorted(folder.iterdir())
        except (OSError, TransientError):
            yield Source(folder, folder.name)  # opening it fails with the reason, so it is not passed over in silence
            return
        if folder / OWNER_FILE in entries:
            # A slide's results hold pictures and Zarr arrays of their own; a scan that someone put there still runs.
            entries = [entry for entry in entries if entry.name == STORE_NAME or entry.suffix.lower() in SLIDE_SUFFIXES]
        elif folder / RESULTS_MARK in entries:
            entries = [entry for entry in entries if entry.name not in (RESULTS_MARK, CHANGED, *RUN_FILES)]
        taken = {part for entry in entries if entry.suffix.lower() in HAMAMATSU_SUFFIXES for part in companions(entry)}
        taken |= {entry.with_suffix("") for entry in entries if entry.suffix.lower() == ".mrxs"}
        for entry in entries:
            if entry in taken or (entry == self._output and (entry / RESULTS_MARK).is_dir()):
                continue
            if _is_folder_of_slides(entry):
                yield from self._walk(entry, seen)
            else:
                yield self._source(entry, named=False)

    def _source(self, path: Path, *, named: bool) -> Source:
        with suppress(TransientError):  # then it fails alone, when it is opened
            return self._examined(path, named=named)
        return Source(path, path.stem, named=named)

    def _examined(self, path: Path, *, named: bool) -> Source:
        if _is_store(path):
            return Source(path, path.parent.name if path.name == STORE_NAME else path.stem, named=named)
        if path.suffix.lower() not in _NOT_DICOM and (header := dicom.read_header(path)) and header.series:
            if header.series not in self._series.get(path.parent, {}):
                self._series[path.parent] = dicom.series_in(path.parent)
            series = self._series[path.parent]
            first, *rest = series.get(header.series, [path])
            return Source(first, path.parent.name if len(series) == 1 else first.stem, tuple(rest), named=named)
        return Source(path, path.stem, named=named)


def _is_folder_of_slides(path: Path) -> bool:
    with suppress(TransientError):  # then it fails alone, when it is opened
        return is_folder(path) and not (path.suffix.lower() == ".zarr" or is_zarr(path) or _is_store(path))
    return False


def _mirax_index(folder: Path) -> Path | None:
    index = folder.parent / f"{folder.name}.mrxs"
    with suppress(TransientError):  # the right to read a prefix need not reach beside it
        return index if is_file(index) else None
    return None


def _is_store(path: Path) -> bool:
    """An unfinished store has no manifest, but must still be known, to be refused."""
    return os.path.isdir(path) and (
        path.name == STORE_NAME
        or (os.path.exists(path / ".zgroup") and any(os.path.exists(path / name) for name in (STORE_MANIFEST, SURVEY)))
    )
