"""The output folder, and each slide's own folder in it: its name, its lock and its results."""

import hashlib
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from wsi_engine.common.files import remove, size_bytes
from wsi_engine.common.names import CHANGED, CHECKSUMS, OWNER_FILE, PREVIOUS, RESULTS_MARK, RUN_FILES, SUMMARY_FILE
from wsi_engine.errors import Stopped, UsageError, explain
from wsi_engine.slide.sources import Source
from wsi_engine.storage import results
from wsi_engine.storage.edits import keep_edited
from wsi_engine.summary import Summary

_log = logging.getLogger(__name__)
SKIPPED = Path(RESULTS_MARK, "skipped")
"""The summaries of files that are no slides, which would only clutter the output folder."""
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


def check_results(root: Path) -> Path:
    """The whole path of an output folder that a command is to read."""
    found = root.expanduser().resolve()
    if any(found.glob(f"*/{OWNER_FILE}")):
        return found
    if (found / OWNER_FILE).exists():
        raise UsageError(f"{root}: holds one slide's results. Give the folder above it.")
    if inner := next(found.glob(f"*/{RESULTS_MARK}"), None):
        raise UsageError(f"{root}: holds other output folders. Give one of them, such as {root / inner.parent.name}.")
    raise UsageError(f"{root}: holds no results. Give the output folder of `wsi-engine run`.")


class SlideFolder:
    """Named after the slide; with a hash of its path added where that name is, or could be, another's."""

    def __init__(self, root: Path, source: Source, *, shared_name: bool = False) -> None:
        self._owner = os.fsencode(source.path)
        if source.scene is not None:
            self._owner += b"\0scene %d" % source.scene
        self.id = hashlib.sha256(self._owner).hexdigest()[:16]
        # QuPath cannot open a store inside a folder whose name has ".zarr" in it.
        name = re.sub(r"(?i)\.(?=zarr)|^\.", "_", source.name)
        name = name.encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore")
        self._candidates = [root / (name or "_"), root / f"{name}-{self.id[:8]}", root / f"{name}-{self.id}"]
        is_taken = shared_name or name.lower() in (*RUN_FILES, CHANGED)
        self._free = self._candidates[1:] if is_taken else self._candidates
        self._skipped = root / SKIPPED / self.id
        self._lock_file = root / RESULTS_MARK / "locks" / self.id
        self.work = root / RESULTS_MARK / "work" / self.id
        """For unfinished work; it is removed when the slide is done."""
        self._staged, self._displaced = self.work / "staged", self.work / "displaced"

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
            if not os.path.lexists(folder):  # a rename would take the place of an empty folder
                with suppress(OSError):
                    return fresh.rename(folder)  # atomic, and fails if another run has just taken the name
        return fresh.rename(last)

    def take_over_if_moved(self, is_same_content: Callable[[Summary], bool]) -> None:
        """A slide that was moved keeps its folder, which still names the place that it has left."""
        folder = self._free[0]
        if not self.find() and (summary := results.read_summary(folder)) and has_left(summary):
            with suppress(OSError):
                if (folder / OWNER_FILE).exists() and is_same_content(summary):
                    (folder / OWNER_FILE).write_bytes(self._owner)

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
            if (self._staged / SUMMARY_FILE).exists() or (self._displaced / SUMMARY_FILE).exists():
                self._swap_in()  # a run ended in the middle of that
            known = {place.name for place in self.result_folders()[1:]}
            yield
            for place in self.result_folders()[1:]:
                if not known & {place.name, place.name.removesuffix(results.OF_REPLACED_FILE)}:
                    _log.warning("The earlier result is kept in %s", place)
        finally:
            lock.release()

    def summary(self) -> Summary | None:
        """Of the present result, whatever its status."""
        folder = self.find()
        return results.read_summary(folder) if folder else None

    def result_folders(self) -> list[Path]:
        """That of the present result, and those of the previous ones."""
        folder = self.find()
        return [folder, *results.previous_results(folder)] if folder else []

    def finished(self, is_wanted: Callable[[Summary], bool]) -> Summary | None:
        """The present result, if it is wanted and whole."""
        folder = self.find()
        summary = folder and results.whole_result(folder, is_wanted)
        return results.note_new_place(summary, folder) if folder and summary else None

    def restore(self, is_wanted: Callable[[Summary], bool]) -> Summary | None:
        """Bring back a previous result that is wanted and whole. Hold the lock."""
        for place in self.result_folders()[1:]:
            if summary := results.whole_result(place, is_wanted):
                added = {path.name for path in place.iterdir()} - {*summary.files, SUMMARY_FILE, CHECKSUMS}
                keep_edited((place / name for name in added), {}, place.parents[1])
                self.staging().rmdir()
                place.rename(self._staged)
                self._swap_in()
                return self.finished(is_wanted)
        return None

    def withdraw(self) -> None:
        """Take the present result out of sight, even on a full disk. Hold the lock."""
        folder = self.claim()
        try:
            for needed in (self._displaced, folder / PREVIOUS):
                needed.mkdir(parents=True, exist_ok=True)
        except OSError:
            results.remove_unedited(folder)
        else:
            remove(self._staged)
            self._swap_in()

    def staging(self) -> Path:
        """An empty folder for new outputs."""
        remove(self._staged)
        self._staged.mkdir(parents=True)
        return self._staged

    def commit(self, summary: Summary) -> Summary:
        """Put the staged outputs and this summary in the place of the earlier ones."""
        files = {path.name: size_bytes(path) for path in sorted(self._staged.iterdir())}
        summary = summary.model_copy(update={"files": files, "output": str(self.claim())})
        results.write_summary(summary, self._staged)
        self._swap_in()
        return summary

    def record_skipped(self, summary: Summary) -> Summary:
        self._skipped.mkdir(parents=True, exist_ok=True)
        summary = summary.model_copy(update={"output": str(self._skipped)})
        results.write_summary(summary, self._skipped)
        return summary

    def retire(self) -> None:
        """Remove what was written for this file. Whatever else is in its folder stays, and then the folder too."""
        remove(self._skipped)
        if self.find() or self.work.exists():
            with self.locked(threading.Event()):
                remove(self.work)
                if folder := self.find():
                    results.discard_result(folder, folder)
                    if [path.name for path in folder.iterdir()] == [OWNER_FILE]:
                        remove(folder)

    def _swap_in(self) -> None:
        results.replace_result(self.claim(), self._staged, self._displaced)
        remove(self._skipped)


def has_left(summary: Summary) -> bool:
    """Whether nothing lies any more where this result's slide did."""
    return summary.file is not None and Path(summary.slide).is_absolute() and not os.path.lexists(summary.slide)


def retire_parts(root: Path, source: Source) -> None:
    """A slide of many files arrives one by one, and a file that came early may have been taken for a slide itself."""
    for part in source.files()[1:]:
        for name in {part.stem, part.parent.name}:
            SlideFolder(root, Source(part, name)).retire()
