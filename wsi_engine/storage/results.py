"""Replacing the result in a slide's folder, so that it is never half old and half new, and nothing is lost.

A result is `summary.json`, the files that it lists, and their checksums. One that is displaced by another model, scope
or setting, or by a failure, moves whole into `previous/`, and comes back when a run asks for it again.
"""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from wsi_engine.common.files import UNREADABLE, remove, size_bytes, write_text
from wsi_engine.common.names import CHECKSUMS, PREVIOUS, SUMMARY_FILE
from wsi_engine.storage.edits import checksum, is_edited, keep_edited, read_checksums
from wsi_engine.summary import Summary

OF_REPLACED_FILE = "-of-replaced-file"


def read_summary(folder: Path) -> Summary | None:
    with suppress(*UNREADABLE):
        return Summary.read(folder)
    return None


def write_summary(summary: Summary, folder: Path) -> None:
    """Write the summary of the files in this folder, and note the checksums that it does not know yet."""
    write_text(folder / SUMMARY_FILE, summary.to_json(indent=2) + "\n")
    known = read_checksums(folder / CHECKSUMS)
    known |= {name: [checksum(folder / name)] for name in (*summary.files.keys() - known.keys(), SUMMARY_FILE)}
    write_text(folder / CHECKSUMS, json.dumps(known))


def whole_result(folder: Path, is_wanted: Callable[[Summary], bool]) -> Summary | None:
    """The result in this folder, if it is wanted and every file of it still has its size."""
    with suppress(*UNREADABLE):
        summary = Summary.read(folder)
        sizes = (size_bytes(folder / name) == size for name, size in summary.files.items())
        if summary.is_whole and is_wanted(summary) and all(sizes):
            return summary
    return None


def previous_results(folder: Path) -> list[Path]:
    return sorted(path.parent for path in (folder / PREVIOUS).glob(f"*/{SUMMARY_FILE}"))


def note_new_place(summary: Summary, folder: Path) -> Summary:
    """A result names its own folder, which may have been moved since it was written."""
    if summary.output != str(folder):
        summary = summary.model_copy(update={"output": str(folder)})
        if not is_edited(folder / SUMMARY_FILE, read_checksums(folder / CHECKSUMS)):
            write_summary(summary, folder)
    return summary


def replace_result(folder: Path, staged: Path, displaced: Path) -> None:
    """Move the folder's result out by way of `displaced`, and then the one in `staged` in, if there is one.

    There are only renames, with the summary out first and in last, so a killed run's can be taken up at any point.
    """
    new = read_summary(staged)
    _move([SUMMARY_FILE], folder, displaced)
    if (displaced / SUMMARY_FILE).exists():
        old = read_summary(displaced)
        _move([CHECKSUMS, *_files_of(old)], folder, displaced)
        _put_away(displaced, old, new, folder)
    remove(displaced)
    if new:
        waiting = [name for name in _files_of(new) if (staged / name).exists()]
        keep_edited((folder / name for name in waiting), {}, folder)  # a file of that name that no result lists
        _move([*waiting, CHECKSUMS, SUMMARY_FILE], staged, folder)
        _tidy_previous(folder, new)
    remove(staged)


def discard_result(result: Path, folder: Path) -> None:
    """Remove a result that lies in `result`. What a person has edited of it is kept in the slide's folder."""
    paths = [result / name for name in (*_files_of(read_summary(result)), SUMMARY_FILE)]
    keep_edited(paths, read_checksums(result / CHECKSUMS), folder)
    for path in (*paths, result / CHECKSUMS):
        remove(path)


def remove_unedited(folder: Path) -> None:
    """Remove the folder's result, the summary first, without needing any room on the disk."""
    known = read_checksums(folder / CHECKSUMS)
    for name in (SUMMARY_FILE, *_files_of(read_summary(folder))):
        if name == SUMMARY_FILE or not is_edited(folder / name, known):
            remove(folder / name)


def _put_away(displaced: Path, old: Summary | None, new: Summary | None, folder: Path) -> None:
    """Keep the displaced result in `previous/`, unless the new one is the same work done again."""
    is_redone = old and new and old.settings_key == new.settings_key and (new.is_whole or not old.is_whole)
    if not old or not old.files or is_redone:
        discard_result(displaced, folder)
        return
    model = re.sub(r"\W+", "-", old.model.name)[:40]
    name = f"{model}-{old.scope}-{(old.settings_key or old.key)[:8]}" + ("" if old.is_whole else "-incomplete")
    place = folder / PREVIOUS / name
    if place.exists():
        _empty(place, folder)
    place.parent.mkdir(exist_ok=True)
    displaced.rename(place)


def _tidy_previous(folder: Path, new: Summary) -> None:
    """Drop the results that the new one has done again, and mark the others if they are of other content."""
    for place in previous_results(folder):
        if not (old := read_summary(place)):
            continue
        if new.is_whole and old.settings_key == new.settings_key:
            _empty(place, folder)
        elif old.file and new.file and old.file.fingerprint != new.file.fingerprint:
            marked = place.with_name(place.name.removesuffix(OF_REPLACED_FILE) + OF_REPLACED_FILE)
            if not marked.exists():
                place.rename(marked)
    with suppress(OSError):  # unless it holds any
        (folder / PREVIOUS).rmdir()


def _empty(place: Path, folder: Path) -> None:
    discard_result(place, folder)
    keep_edited(list(place.iterdir()), {}, folder)
    place.rmdir()


def _files_of(summary: Summary | None) -> list[str]:
    """Only plain names, since a summary may have been edited."""
    return [name for name in (summary.files if summary else ()) if name and Path(name).name == name != ".."]


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        if (source / name).exists():
            target.mkdir(parents=True, exist_ok=True)
            remove(target / name)
            (source / name).rename(target / name)
