"""How a result is put into words, alike on the terminal, in pictures and on pages."""

import math
from pathlib import PurePath

from wsi_engine.analysis.review import REASONS
from wsi_engine.common.text import encodable
from wsi_engine.summary import RegionSummary, Summary

SCOPES = {
    "slide": "whole slide",
    "scene": "one scene of the file",
    "image": "one image",
    "roi": "region of interest only",
}
_STATUSES = {"no_tissue": "no tissue found", "incomplete": "incomplete: no label"}
_MAX_SHOWN = 16
MAX_DOUBTED = 12
"""So many of the regions in doubt are named, each with a close-up."""
_NAMED_BY_FOLDER = (".dcm", ".zarr")


def class_name(name: str) -> str:
    return name.replace("_", " ")


def shown_channels(summary: Summary) -> list[str]:
    """Classes or values, in the model's order. Of too many classes: the label, and the most severe with any area."""
    if not summary.model.classes:
        return list(summary.values)[:_MAX_SHOWN]
    classes = summary.model.classes
    ranked = sorted(classes, key=lambda name: (name == summary.label, summary.area_mm2[name] > 0))
    return sorted(ranked[-_MAX_SHOWN:], key=classes.index)


def outcome(summary: Summary) -> str:
    """The label, or why there is none. Show the scope beside it."""
    if summary.label is not None:
        return class_name(summary.label)
    if summary.status == "ok":
        return f"{summary.model.output} only: no label"
    if found := found_though_incomplete(summary):
        return f"incomplete: no label, but {class_name(found)} found"
    if summary.status == "no_tissue" and summary.needs_review:
        return "no tissue that can be judged"
    return _STATUSES.get(summary.status, summary.status)


def found_though_incomplete(summary: Summary) -> str | None:
    """The carcinoma (or lesion, if the model knows no carcinoma) that the readable part of a damaged slide shows."""
    if summary.status != "incomplete" or not summary.regions:
        return None
    region, model = summary.regions[0], summary.model
    return region.label if region.counts and region.label in model.alarming else None


def worst_first(summary: Summary) -> list[RegionSummary]:
    """The regions of the most severe class first, and among those the surest."""
    classes = summary.model.classes
    return sorted(summary.regions, key=lambda region: (-classes.index(region.label), -region.confidence))


def _worse_classes(summary: Summary) -> list[str]:
    """Those found that would be a worse label, the most severe first, where that is a reason for review."""
    doubts = {"possible_carcinoma", "possible_lesion", "uncertain_class"}
    if summary.label is None or doubts.isdisjoint(summary.review_reasons):
        return []
    model = summary.model
    worse = model.classes[: model.classes.index(summary.label) : -1]
    return [name for name in worse if summary.area_mm2[name] and name in model.alarming]


def doubted(summary: Summary) -> list[RegionSummary]:
    """The regions on which a review turns, the worst first."""
    classes, reasons = _worse_classes(summary), summary.review_reasons
    if summary.label and ("weak_evidence" in reasons or ("uncertain_class" in reasons and not classes)):
        classes.append(summary.label)
    return [region for region in worst_first(summary) if region.label in classes]


def value_lines(summary: Summary) -> list[str]:
    """The mean and the range of each value that is shown."""
    if summary.model.head:
        return []
    return [
        f"{class_name(name)}: mean {number(value.mean)}, from {number(value.min)} to {number(value.max)}"
        for name, value in list(summary.values.items())[:_MAX_SHOWN]
    ]


def headline(summary: Summary) -> str:
    """The label with its scope, or why there is none."""
    text = outcome(summary)
    if summary.scope:
        text += f" ({SCOPES[summary.scope]})"
    return f"{text}, needs review" if summary.needs_review else text


def notes(summary: Summary) -> list[str]:
    """Why the result needs review, then the other findings, as sentences."""
    reasons = [REASONS.get(code, code) for code in summary.review_reasons]
    if worse := [f"{class_name(name)} ({area(summary.area_mm2[name])} mm²)" for name in _worse_classes(summary)[:3]]:
        reasons[0] += f" Possibly {' or '.join(worse)}."
    return list(dict.fromkeys([*reasons, *(summary.quality.findings if summary.quality else ())]))


def tint_note(summary: Summary) -> str:
    """How to read the heatmap over the slide."""
    if summary.model.head:
        return "Attention is a tile's weight in the label, where the mean tile has 1. It does not mark a lesion."
    if len(summary.model.classes) - len(summary.model.lesion_classes) == 1 and summary.tiles:
        return "Only analysed tissue is tinted; faintly where no lesion was found."
    return "Only analysed tissue is tinted."


def area(area_mm2: float) -> str:
    """Without the unit. However small an area is, it never reads as none."""
    if area_mm2 < 0.001:
        return "<0.001" if area_mm2 else "0"
    if area_mm2 < 0.1:
        return f"{area_mm2:.3f}"
    return f"{area_mm2:.2f}" if area_mm2 < 10 else f"{area_mm2:.1f}"


def number(value: float) -> str:
    return f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}"


def score(value: float) -> str:
    """Rounded down, so that 0.50 is never shown beside a label that fell short of it."""
    return f"{math.floor(value * 100 + 1e-9) / 100:.2f}"


def percent(share: float) -> str:
    """Only nothing is 0%, and only all is 100%."""
    if 0 < share < 0.01:
        return "<1%"
    return ">99%" if 0.99 < share < 1 - 1e-9 else f"{share:.0%}"


def file_name(summary: Summary) -> str:
    """For what may be mailed. A folder is often named after the patient, so none is given."""
    return encodable(PurePath(summary.slide).name)


def slide_name(summary: Summary) -> str:
    """The file's name; with its folder's where, as for DICOM and tile stores, that is the one that people know."""
    path = PurePath(summary.slide)
    name = f"{path.parent.name}/{path.name}" if path.suffix.lower() in _NAMED_BY_FOLDER else path.name
    return encodable(name + scene_suffix(summary))


def scene_suffix(summary: Summary) -> str:
    """What follows a file's name, to tell its scenes apart."""
    return f", scene {summary.scene} of {summary.scenes}" if summary.scene else ""


def reason(summary: Summary) -> str:
    """The error, to stand beside the slide's name: without the slide's path."""
    text = (summary.error or "").removeprefix(f"{summary.slide}: ").replace(summary.slide, slide_name(summary))
    return encodable(text[:1].upper() + text[1:])
