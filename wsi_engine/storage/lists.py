"""The rows of the lists that an output folder's slides came from. A list that is run again replaces its own."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from wsi_engine.common.files import UNREADABLE, write_text
from wsi_engine.common.names import RESULTS_MARK
from wsi_engine.common.tables import Cells
from wsi_engine.slide.sources import Source

Listed = dict[str, list[Cells]]
"""By a slide's path, the rows that name it."""
_RECORD = Path(RESULTS_MARK, "lists.json")


def remember_lists(root: Path, sources: Sequence[Source]) -> None:
    """Hold the lock of the listings."""
    lists: dict[str, Listed] = {}
    for source in sources:
        for row in source.rows:
            lists.setdefault(str(row.file), {}).setdefault(str(source.path), []).append(row.as_written())
    if lists:
        earlier = {name: listed for name, listed in _read(root).items() if name not in lists}
        write_text(root / _RECORD, json.dumps(earlier | lists))


def read_listed(root: Path) -> Listed:
    """Where several lists name a slide, the last one that was run holds."""
    return {slide: rows for listed in _read(root).values() for slide, rows in listed.items()}


def _read(root: Path) -> dict[str, Listed]:
    with suppress(*UNREADABLE):
        return dict(json.loads((root / _RECORD).read_bytes()))
    return {}
