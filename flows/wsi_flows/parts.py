"""A slide of many files arrives one by one, and a file that came early may have been taken for a slide of its own."""

import threading
from contextlib import suppress
from pathlib import Path

from wsi_engine.files import UNREADABLE, remove
from wsi_engine.pipeline.folders import SKIPPED, SlideFolder
from wsi_engine.slide.sources import OWNER_FILE, Source
from wsi_engine.summary import SUMMARY_FILE, Summary


def retire_parts(output: Path, source: Source) -> None:
    """Remove what was written about the other files of this slide, so that it ends with one result."""
    for part in source.files()[1:]:
        for name in {part.stem, part.parent.name}:
            folder = SlideFolder(output, Source(part, name))
            remove(output / SKIPPED / folder.id)
            if folder.find() or folder.work.exists():
                with folder.locked(threading.Event()):
                    remove(folder.work)
                    if found := folder.find():
                        _remove_results(found)


def _remove_results(folder: Path) -> None:
    """Whatever else is in the folder stays, and then the folder too."""
    with suppress(*UNREADABLE):
        written = Summary.read(folder).files
        for path in (folder / SUMMARY_FILE, *(path for path in folder.iterdir() if path.name in written)):
            remove(path)
    if [path.name for path in folder.iterdir()] == [OWNER_FILE]:
        remove(folder)
