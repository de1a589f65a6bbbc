"""`slides.csv`: a row for each slide of an output folder."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path

from wsi_engine.common.files import write_text
from wsi_engine.summary import Summary

_COLUMNS = ("slide", "status", "label", "scope", "carcinoma", "needs_review", "error", "output", "tiles", "mpp")
_AREAS = ("tissue_mm2", "ink_mm2", "out_of_focus_mm2", "folded_mm2", "bubble_mm2")


def write_slides_csv(summaries: Mapping[Path, Summary], path: Path) -> None:
    """`summaries` are by the folder that each was read from."""
    rows = [_row(folder, summary) for folder, summary in summaries.items()]
    columns = list(dict.fromkeys([*_COLUMNS, *(name for row in rows for name in row)]))
    lines = [_line(columns), *(_line(row.get(name) for name in columns) for row in rows)]
    write_text(path, "".join(lines))


def _line(cells: Iterable[object]) -> str:
    """The csv module quotes a carriage return only if its own line ending has one, so that is changed afterwards."""
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue().removesuffix("\r\n") + "\n"


def _row(folder: Path, summary: Summary) -> dict[str, object]:
    row: dict[str, object] = {name: getattr(summary, name) for name in _COLUMNS}
    row |= {"output": str(folder), "model": summary.model.name}
    row |= {"score": summary.score, "review_reasons": " ".join(summary.review_reasons)}
    if summary.scene:
        row["scene"] = summary.scene
    row |= {name: getattr(summary.quality, name, None) for name in _AREAS}
    row |= {f"prob_{name}": value for name, value in (summary.probabilities or {}).items()}
    row |= {f"area_mm2_{name}": value for name, value in summary.area_mm2.items()}
    if summary.status == "ok":  # a mean over a part of the slide must not pass for the slide's
        row |= {f"{figure}_{name}": number for name, value in summary.values.items() for figure, number in value}
    return {name: _as_text(value) if isinstance(value, str) else value for name, value in row.items()}


def _as_text(value: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
