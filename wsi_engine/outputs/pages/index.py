"""`index.html`: every slide of an output folder. Rows travel as data, and the page draws only those in sight."""

import os
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from wsi_engine.common.files import write_text
from wsi_engine.common.names import REPORT_PAGE
from wsi_engine.common.text import encodable
from wsi_engine.outputs import words
from wsi_engine.outputs.colours import class_colours, to_hex
from wsi_engine.outputs.decisions import read_review
from wsi_engine.outputs.pages.rendering import render
from wsi_engine.summary import Summary


def write_index(summaries: Mapping[Path, Summary], path: Path) -> None:
    """`summaries` are by the folder that each was read from."""
    slides = [summary.slide for summary in summaries.values()]
    # Not commonpath, which refuses slides on two drives.
    shared = os.path.commonprefix(slides).rfind(os.sep) + 1  # noqa: RUF071
    ordered = sorted(summaries.items(), key=lambda item: severity(item[1]), reverse=True)
    context = {
        "title": f"Results in {path.parent.name}",
        "rows": [_row(folder, summary, summary.slide[shared:]) for folder, summary in ordered],
        "models": sorted({summary.model.name for summary in summaries.values()}),
    }
    write_text(path, render("index", context))


def severity(summary: Summary) -> tuple[int, int, float]:
    """Carcinoma, then all that has no trustworthy answer, so that it is never buried under healthy slides."""
    model, label = summary.model, summary.label
    if found := words.found_though_incomplete(summary):
        return 6, model.classes.index(found) - len(model.classes), summary.area_mm2[found]
    if label is None:
        ranks = {"incomplete": 5, "failed": 4, "skipped": -1}
        return ranks.get(summary.status, 3 if summary.needs_review else 1), 0, 0
    rank = model.labels.index(label) - len(model.labels)
    if model.head:
        return 6 if label in model.alarming else 3 if summary.needs_review else 0, rank, summary.score or 0
    if label in (model.carcinoma_classes or model.lesion_classes):
        return 6, rank, summary.area_mm2[label]
    if summary.needs_review:
        return 3, 0, summary.score or 0
    return 2 if label in model.lesion_classes else 0, rank, _area_mm2(summary, model.lesion_classes)


def _area_mm2(summary: Summary, classes: tuple[str, ...]) -> float:
    return sum(summary.area_mm2[name] for name in classes)


def _note(summary: Summary) -> str:
    if summary.error:
        return words.reason(summary)
    notes = [*words.notes(summary), *(f"{line}." for line in words.value_lines(summary)[:3])]
    return " ".join(notes)


def _row(folder: Path, summary: Summary, name: str) -> dict[str, object]:
    quality, label = summary.quality, summary.label
    found = label or words.found_though_incomplete(summary)
    row: dict[str, object] = {
        "name": encodable(name + words.scene_suffix(summary)) if os.sep in name else words.slide_name(summary),
        "status": summary.status,
        "outcome": words.outcome(summary),
        "note": _note(summary),
        "model": summary.model.name,
        "scope": summary.scope and (summary.status == "ok" or summary.scope == "roi") and words.SCOPES[summary.scope],
        "review": summary.needs_review,
        "label": found and words.class_name(found),
        "carcinoma": found in summary.model.carcinoma_classes,
        "folder": REPORT_PAGE in summary.files and quote(os.fsencode(folder.name), safe=""),
    }
    if summary.status == "ok" and quality:
        row["tissue"] = _cell(quality.tissue_mm2, words.area(quality.tissue_mm2))
    if review := read_review(folder):
        row["reviewed"] = review.sentence
        row["carcinoma"] = row["carcinoma"] or review.label in summary.model.carcinoma_classes
    if summary.score is not None:
        row["score"] = _cell(summary.score, words.score(summary.score))
    if label is not None and summary.model.head:
        row["colour"] = to_hex(class_colours(summary.model.head)[label])
    elif label is not None:
        lesion_mm2 = _area_mm2(summary, summary.model.lesion_classes)
        row |= {
            "colour": to_hex(class_colours(summary.model)[label]),
            "lesion": _cell(lesion_mm2, words.area(lesion_mm2)),
        }
    return {key: value for key, value in row.items() if value}


def _cell(value: float, text: str) -> tuple[float, str]:
    """What a column is sorted by, and what it shows."""
    return round(value, 6), text
