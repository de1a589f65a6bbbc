"""`NAME.h5` in the output folder: each slide's features in one flat folder, where other tools look for them."""

import json
from collections.abc import Mapping
from pathlib import Path

from wsi_engine.common.files import atomic, link_or_copy, write_text
from wsi_engine.common.names import FEATURES, RESULTS_MARK
from wsi_engine.storage.edits import keep_edited, read_checksums
from wsi_engine.summary import Summary


def link_features(root: Path, summaries: Mapping[Path, Summary]) -> None:
    """Only a slide that was read whole has one, since those tools would not notice that it was not."""
    record = root / RESULTS_MARK / "feature-links.json"
    known = read_checksums(record)
    wanted = {
        f"{folder.name}.h5": folder / FEATURES
        for folder, summary in summaries.items()
        if summary.status == "ok" and FEATURES in summary.files and (folder / FEATURES).exists()
    }
    states = {name: _state(source) for name, source in wanted.items()}
    for name in known.keys() | wanted.keys():
        path = root / Path(name).name
        state = _state(path)
        if state == states.get(name):
            continue
        if state and state == known.get(name):
            path.unlink()
        elif name in wanted:
            keep_edited([path], {}, root)
        if name in wanted:
            with atomic(path) as temporary:
                link_or_copy(wanted[name], temporary)
    if states != known:
        write_text(record, json.dumps(states))


def _state(path: Path) -> list[int] | None:
    """A link and a copy both keep these."""
    return [path.stat().st_size, path.stat().st_mtime_ns] if path.exists() else None
