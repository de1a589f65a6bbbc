"""Where a slide's results live, and how they are replaced without ever being half old and half new."""

import hashlib
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from wsi_engine.common.files import UNREADABLE, remove, size_bytes, write_text
from wsi_engine.common.names import OWNER_FILE, RESULTS_MARK, RUN_FILES, SUMMARY_FILE
from wsi_engine.errors import Stopped, UsageError, explain
from wsi_engine.slide.sources import Source
from wsi_engine.summary import Summary

SKIPPED = Path(RESULTS_MARK, "skipped")
"""The summaries of files that are no slides, which would only clutter the output folder."""
_PREVIOUS = "previous"
_CHANGED = "changed"
_MAX_NAME_BYTES = 200


def prepare_output(root: Path) -> None:
    """Create the output folder, unless a run would replace the user's own files in it."""
    try:
        if (root / OWNER_FILE).exists():
            raise UsageError(f"{root}: holds one slide's results. Choose another output folder with -o.")
        theirs = [name for name in RUN_FILES if (root / name).exists()]
        if theirs and not (root / RESULTS_MARK).exists() and not any(root.glob(f"*/{OWNER_FILE}")):
            raise UsageError(
                f"{root / theirs[0]}: is not ours, and a run would replace it. Choose another folder with -o."
            )
        (root / RESULTS_MARK).mkdir(parents=True, exist_ok=True)
        if not os.access(root, os.W_OK):
            raise PermissionError("it is read-only")
    except OSError as error:
        raise UsageError(f"{root}: cannot be the output folder ({explain(error)}). Choose another with -o.") from error


class SlideFolder:
    """Named after the slide; with a hash of its path added where that name is, or could be, another's."""

    def __init__(self, root: Path, source: Source, *, shared_name: bool = False) -> None:
        self._owner = os.fsencode(source.path)
        self.id = hashlib.sha256(self._owner).hexdigest()[:16]
        # QuPath cannot open a store inside a folder whose name has ".zarr" in it.
        name = (
            re.sub(r"(?i)\.(?=zarr)|^\.", "_", source.name)
            .encode(errors="replace")[:_MAX_NAME_BYTES]
            .decode(errors="ignore")
        )
        self._candidates = [root / (name or "_"), root / f"{name}-{self.id[:8]}", root / f"{name}-{self.id}"]
        self._free = self._candidates[shared_name or name.lower() in RUN_FILES :]
        self._skipped = root / SKIPPED / self.id
        self._lock_file = root / RESULTS_MARK / "locks" / self.id
        self.work = root / RESULTS_MARK / "work" / self.id
        """For unfinished work; it is removed when the slide is done."""
        self._staged = self.work / "staged"

    def find(self) -> Path | None:
        for folder in self._candidates:
            with suppress(OSError):
                if (folder / OWNER_FILE).read_bytes() == self._owner:
                    return folder
        return None

    def claim(self) -> Path:
        """The slide's folder, made now if need be. A folder that is not ours is never written to."""
        if found := self.find():
            return found
        fresh = self.work / "claim"
        fresh.mkdir(parents=True, exist_ok=True)
        (fresh / OWNER_FILE).write_bytes(self._owner)
        *preferred, last = self._free
        for folder in preferred:
            with suppress(OSError):
                return fresh.rename(folder)  # atomic, and fails if the name is taken
        return fresh.rename(last)

    @contextmanager
    def locked(self, stop: threading.Event) -> Iterator[None]:
        """Wait for any other run that is at work on this slide. A lock dies with its process."""
        self._lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._lock_file, thread_local=False)
        while not lock.is_locked:
            if stop.is_set():
                raise Stopped
            with suppress(Timeout):
                lock.acquire(timeout=0.25)
        try:
            if (self._staged / SUMMARY_FILE).exists():
                self._swap_in()  # a run ended between staging its results and moving them in
            yield
        finally:
            lock.release()

    def finished(self, key: str) -> Summary | None:
        """The stored result, if it is for this key and every file of it is still whole."""
        if not (folder := self.find()):
            return None
        if earlier := _whole_result(folder / _PREVIOUS, key):  # what made the slide fail has been undone
            _move((*earlier.files, SUMMARY_FILE), folder / _PREVIOUS, self.staging())
            self._swap_in()
        summary = _whole_result(folder, key)
        return _write_summary(summary, folder, folder) if summary and summary.output != str(folder) else summary

    def has_results(self) -> bool:
        return (folder := self.find()) is not None and bool(_listed_files(folder))

    def staging(self) -> Path:
        """An empty folder for new outputs."""
        remove(self._staged)
        self._staged.mkdir(parents=True)
        return self._staged

    def commit(self, summary: Summary) -> Summary:
        """Put the staged outputs and this summary in the place of the earlier ones."""
        files = {path.name: size_bytes(path) for path in sorted(self._staged.iterdir())}
        summary = _write_summary(summary.model_copy(update={"files": files}), self._staged, self.claim())
        self._swap_in()
        return summary

    def record_skipped(self, summary: Summary) -> Summary:
        self._skipped.mkdir(parents=True, exist_ok=True)
        return _write_summary(summary, self._skipped, self._skipped)

    def retire(self) -> None:
        """Remove what was written for this file. Whatever else is in its folder stays, and then the folder too."""
        remove(self._skipped)
        if self.find() or self.work.exists():
            with self.locked(threading.Event()):
                remove(self.work)
                if folder := self.find():
                    _remove_results(folder)
                    if [path.name for path in folder.iterdir()] == [OWNER_FILE]:
                        remove(folder)

    def _swap_in(self) -> None:
        """Only renames, with the summary out first and in last; it can be taken up again at any point."""
        folder, replaced = self.claim(), self.work / "replaced"
        _move([SUMMARY_FILE], folder, replaced)
        old, new = _listed_files(replaced), _listed_files(self._staged)
        for name in old | new:
            if (folder / name).exists() and (name not in new or (self._staged / name).exists()):
                if name in old and size_bytes(folder / name) != old[name]:  # it may hold someone's edits
                    (folder / _CHANGED).mkdir(exist_ok=True)
                    (folder / name).rename(folder / _CHANGED / f"{(folder / name).stat().st_mtime_ns}-{name}")
                _move([name], folder, replaced)
        _move(new, self._staged, folder)
        if new or old:
            _remove_results(folder / _PREVIOUS)
        # A failure replaces the summary, lest a changed slide keep its old label; the outputs are put aside, not lost.
        if old and not new:
            _move((*old, SUMMARY_FILE), replaced, folder / _PREVIOUS)
        _move([SUMMARY_FILE], self._staged, folder)
        for spent in (replaced, self._staged, self._skipped):
            remove(spent)


def _listed_files(folder: Path) -> dict[str, int]:
    """The outputs that the summary in this folder names, with their sizes."""
    with suppress(*UNREADABLE):
        return {
            name: size for name, size in Summary.read(folder).files.items() if Path(name).name == name != ".." and name
        }
    return {}


def _whole_result(folder: Path, key: str) -> Summary | None:
    with suppress(*UNREADABLE):
        summary = Summary.read(folder)
        if (
            summary.key == key
            and summary.is_whole
            and all(size_bytes(folder / name) == size for name, size in summary.files.items())
        ):
            return summary
    return None


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        if (source / name).exists():
            target.mkdir(exist_ok=True)
            remove(target / name)
            (source / name).rename(target / name)


def _remove_results(folder: Path) -> None:
    for name in (*_listed_files(folder), SUMMARY_FILE):
        remove(folder / name)
    with suppress(OSError):
        folder.rmdir()


def retire_parts(root: Path, source: Source) -> None:
    """A slide of many files arrives one by one, and a file that came early may have been taken for a slide itself."""
    for part in source.files()[1:]:
        for name in {part.stem, part.parent.name}:
            SlideFolder(root, Source(part, name)).retire()


def _write_summary(summary: Summary, into: Path, output: Path) -> Summary:
    summary = summary.model_copy(update={"output": str(output)})
    write_text(into / SUMMARY_FILE, summary.to_json(indent=2) + "\n")
    return summary
