"""`patients.csv` and `regions.csv`, which stand beside `slides.csv`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from wsi_engine.common.tables import Cells, cell_of, group_key
from wsi_engine.outputs.decisions import read_review
from wsi_engine.outputs.slides_csv import csv_line, write_table
from wsi_engine.summary import Summary

_PATIENT_COLUMNS = (
    *("group", "status", "label", "carcinoma", "score", "needs_review", "scope"),
    *("slides", "unanswered", "deciding_slide", "model", "reviewed_label"),
)
_REGION_COLUMNS = ("id", "label", "counts", "area_mm2", "diameter_mm", "confidence")
_OF_SLIDE = ("slide", "scene", "path", "group", "status")


def region_lines(summary: Summary) -> str:
    """Each region's own cells. As text, a cohort's regions take little memory."""
    return "".join(
        csv_line([*(getattr(region, name) for name in _REGION_COLUMNS), *(round(at, 1) for at in region.bounds_px)])
        for region in summary.regions
    )


def write_regions_csv(
    summaries: Mapping[Path, Summary], lines: Mapping[Path, str], listed: Mapping[str, Sequence[Cells]], path: Path
) -> None:
    """`lines` are by folder, from `region_lines`. `listed` has the rows of lists, by slide."""
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.write(
            csv_line([*_OF_SLIDE, *_REGION_COLUMNS, "left", "top", "right", "bottom", "decision", "reviewed_label"])
        )
        for folder, summary in summaries.items():
            cells = next(iter(listed.get(summary.slide, ())), ())
            slide = [summary.slide, summary.scene, cell_of(cells, "path"), cell_of(cells, "group"), summary.status]
            start = csv_line(slide).removesuffix("\n")
            review = read_review(folder)
            decided = {at: csv_line([each.kind, each.label]) for at, each in review.by_region.items()} if review else {}
            for number, line in enumerate(lines[folder].split("\n")[:-1], start=1):
                file.write(f"{start},{line}," + decided.get(number, ",\n"))


def patients(summaries: Mapping[Path, Summary], listed: Mapping[str, Sequence[Cells]]) -> list[dict[str, object]]:
    """A row for each `group` of the lists."""
    by_slide = defaultdict[str, list[Summary]](list)
    reviewed = {}
    for folder, summary in summaries.items():
        by_slide[summary.slide].append(summary)
        if review := read_review(folder):
            reviewed[summary.slide, summary.scene] = summary.model_copy(update={"label": review.label})
    groups: dict[str, tuple[str, dict[str, list[Summary]]]] = {}
    for slide, rows in listed.items():
        for name in filter(None, (cell_of(cells, "group") for cells in rows)):
            groups.setdefault(group_key(name), (name, {}))[1][slide] = by_slide[slide]

    def row(name: str, slides: list[list[Summary]]) -> dict[str, object]:
        after = [[reviewed.get((each.slide, each.scene), each) for each in scenes] for scenes in slides]
        is_reviewed = any((each.slide, each.scene) in reviewed for scenes in slides for each in scenes)
        reviewed_label = _patient(after).get("label") if is_reviewed else None
        return {"group": name, "reviewed_label": reviewed_label} | _patient(slides)

    return [row(name, list(slides.values())) for _, (name, slides) in sorted(groups.items())]


def write_patients_csv(rows: Sequence[Mapping[str, object]], path: Path) -> None:
    write_table(path, _PATIENT_COLUMNS, rows)


def _patient(slides: Sequence[Sequence[Summary]]) -> dict[str, object]:
    """Each slide has a summary for each of its scenes, and none if it has not been run."""
    slides = [scenes for scenes in slides if not scenes or scenes[0].status != "skipped"]
    unanswered = sum(
        not scenes or len(scenes) < scenes[0].scenes or not all(each.is_whole for each in scenes) for scenes in slides
    )
    analysed = [each for scenes in slides for each in scenes if each.status in ("ok", "no_tissue")]
    labelled = [each for each in analysed if each.label]
    row: dict[str, object] = {"slides": len(slides), "unanswered": unanswered}
    if len({each.model.sha256 for each in analysed}) > 1:  # their labels have no common order
        return row | {"status": "mixed_models", "needs_review": True}
    status = "incomplete" if unanswered else "ok" if any(each.status == "ok" for each in analysed) else "no_tissue"
    doubt = bool(unanswered) or any(each.needs_review or each.status == "no_tissue" for each in analysed)
    row |= {"status": status, "needs_review": doubt, "model": analysed[0].model.name if analysed else None}
    if not labelled:
        return row
    model = labelled[0].model
    worst = max(labelled, key=lambda each: (model.labels.index(each.label), not each.needs_review, each.score or 0))
    if unanswered and worst.label not in model.alarming:
        return row
    if worst.label == model.labels[-1] and model.alarming and not (worst.needs_review or unanswered):
        row["needs_review"] = False  # no other slide can make it worse
    return row | {
        "label": worst.label,
        "carcinoma": worst.carcinoma,
        "score": max((each.score for each in labelled if each.score is not None), default=None),
        "scope": " ".join(sorted({str(each.scope) for each in labelled})),
        "deciding_slide": worst.slide,
    }
