"""`report.html`: one slide's result in one file that can be mailed, so it names no folder of this machine."""

from collections.abc import Mapping
from pathlib import Path, PurePath

from wsi_engine.analysis.fusion import tile_counts
from wsi_engine.analysis.record import Analysis
from wsi_engine.common.files import write_text
from wsi_engine.common.names import STORE_NAME
from wsi_engine.outputs import words
from wsi_engine.outputs.colours import class_colours
from wsi_engine.outputs.pages.layers import make_layers
from wsi_engine.outputs.pages.rendering import data_uri, render
from wsi_engine.outputs.painting import VEIL_OPACITY, scale_bar, tint_opacity, to_jpeg
from wsi_engine.slide.base import COPY_AGAIN
from wsi_engine.summary import RegionSummary, Summary

_MAX_LISTED = 200


def write_report(analysis: Analysis, path: Path) -> None:
    summary, card, layers = analysis.summary, analysis.card, make_layers(analysis)
    deciding = summary.regions[0] if summary.deciding_region else None
    counts = {}
    if card.output == "classes":
        counts = dict(zip(card.classes, tile_counts(analysis.heatmap.values).tolist(), strict=True))
    facts = layers["facts"]
    context = {
        "summary": summary,
        "card": card,
        "accuracy": _by_test(card.accuracy),
        "layers": layers,
        "colours": class_colours(card),
        "shown": words.shown_channels(summary),
        "slide_name": words.file_name(summary),
        "outcome": words.outcome(summary),
        "headline": words.headline(summary),
        "copy_again": COPY_AGAIN,
        "deciding": deciding,
        "tile_counts": deciding.tile_counts if deciding else counts,
        "notes": words.notes(summary),
        "doubted": _doubted(summary),
        "slide_tissue_mm2": analysis.survey.area_mm2(analysis.survey.tissue),
        "tiles": analysis.close_ups,
        "tile_pictures": [data_uri("jpeg", to_jpeg(close_up.pixels)) for close_up in analysis.close_ups],
        "from_store": PurePath(summary.slide).name == STORE_NAME,
        "roi_name": summary.settings.roi and PurePath(summary.settings.roi).name,
        "scale_bar": scale_bar(facts["umPerPx"] * max(facts["width"], facts["height"]) / 6),
        "opacity": tint_opacity(card),
        "tint_note": words.tint_note(summary),
        "veil_opacity": VEIL_OPACITY,
        "max_listed": _MAX_LISTED,
    }
    write_text(path, render("report", context))


def _doubted(summary: Summary) -> list[RegionSummary]:
    """The regions that would give a more severe label if they counted, where that is a reason for review."""
    if not {"possible_carcinoma", "possible_lesion", "uncertain_class"} & set(summary.review_reasons):
        return []
    model = summary.model
    worse = set(model.classes[model.classes.index(summary.label) + 1 :]) if summary.label else set()
    worse &= set(model.carcinoma_classes or model.lesion_classes)
    return sorted((region for region in summary.regions if region.label in worse), key=lambda region: -region.area_mm2)


def _by_test(accuracy: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """Figures named "test: measure" stand together, so that each test is named once."""
    tests: dict[str, dict[str, float]] = {}
    for name, value in accuracy.items():
        test, _, measure = name.rpartition(": ")
        tests.setdefault(test, {})[measure] = value
    return tests
