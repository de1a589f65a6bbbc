"""`slides.csv`: a row for each slide of an output folder."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from wsi_engine.common.files import write_text
from wsi_engine.common.tables import Cells
from wsi_engine.outputs.decisions import read_review
from wsi_engine.summary import Summary

_COLUMNS = ("slide", "status", "label", "scope", "carcinoma", "needs_review", "error", "output", "tiles", "mpp")
_AREAS = ("tissue_mm2", "ink_mm2", "out_of_focus_mm2", "folded_mm2", "bubble_mm2")
_FORMULA = r"\s*[=+@-]"
_NUMBER = re.compile(r"[+-]\d+([.,]\d+)?([eE][+-]?\d+)?")
TEXT_MARK = re.compile(f"^'(?={_FORMULA})")
_OURS = re.compile(
    r"(?i)model|score|review_reasons|reviewed_label|decisions|regions_undecided|scene|(prob|area_mm2)_.*"
)
"""Columns that come and go with the results. A list's column must not change its name when they do."""


def write_slides_csv(
    summaries: Mapping[Path, Summary], path: Path, listed: Mapping[str, Sequence[Cells]] | None = None
) -> None:
    """`summaries` are by the folder that each was read from. `listed` has the rows of lists, by slide."""
    rows = [_row(folder, summary) for folder, summary in summaries.items()]
    columns = list(dict.fromkeys([*_COLUMNS, *(name for row in rows for name in row)]))
    ours = {name.casefold() for name in columns}
    for row, summary in zip(rows, summaries.values(), strict=True):
        for name, text in next(iter((listed or {}).get(summary.slide, ())), ()):
            while name in row or name.casefold() in ours or _OURS.fullmatch(name):
                name = f"list_{name}"
            row[name] = text
    write_table(path, list(dict.fromkeys([*columns, *(name for row in rows for name in row)])), rows)


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    write_text(path, "".join([csv_line(columns), *(csv_line(map(row.get, columns)) for row in rows)]))


def csv_line(cells: Iterable[object]) -> str:
    """The csv module quotes a carriage return only if its own line ending has one, so that is changed afterwards."""
    text = io.StringIO()
    csv.writer(text).writerow(_as_text(cell) if isinstance(cell, str) else cell for cell in cells)
    return text.getvalue().removesuffix("\r\n") + "\n"


def _row(folder: Path, summary: Summary) -> dict[str, object]:
    row: dict[str, object] = {name: getattr(summary, name) for name in _COLUMNS}
    row |= {"output": str(folder), "model": summary.model.name}
    row |= {"score": summary.score, "review_reasons": " ".join(summary.review_reasons)}
    if review := read_review(folder):
        row |= {
            "reviewed_label": review.label,
            "decisions": review.decisions,
            "regions_undecided": review.regions - len(review.by_region),
        }
    if summary.scene:
        row["scene"] = summary.scene
    row |= {name: getattr(summary.quality, name, None) for name in _AREAS}
    row |= {f"prob_{name}": value for name, value in (summary.probabilities or {}).items()}
    row |= {f"area_mm2_{name}": value for name, value in summary.area_mm2.items()}
    # A mean over a part of the slide must not pass for the slide's, and that of attention is always 1.
    if summary.status == "ok" and not summary.model.head:
        row |= {f"{figure}_{name}": number for name, value in summary.values.items() for figure, number in value}
    return row


def _as_text(value: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{value}" if re.match(_FORMULA, value) and not _NUMBER.fullmatch(value) else value
