"""`report.html`: one slide's result in one file that can be mailed, so it names no folder of this machine."""

import re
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

_MAX_LISTED = 200
_ALWAYS_NUMBERED = 12
"""Other regions show their numbers once they are large enough on the screen."""


def write_report(analysis: Analysis, path: Path) -> None:
    summary, card, layers = analysis.summary, analysis.card, make_layers(analysis)
    deciding = summary.regions[0] if summary.deciding_region else None
    counts = {}
    if card.output == "classes":
        counts = dict(zip(card.classes, tile_counts(analysis.heatmap.values).tolist(), strict=True))
    facts, doubted = layers["facts"], words.doubted(summary)
    featured = {*range(1, _ALWAYS_NUMBERED + 1), *(close_up.region for close_up in analysis.close_ups)}
    context = {
        "summary": summary,
        "card": card,
        "accuracy": _by_test(card.accuracy),
        "layers": layers,
        "colours": class_colours(card.head or card),
        "shown": words.shown_channels(summary),
        "slide_name": words.file_name(summary),
        "outcome": words.outcome(summary),
        "headline": words.headline(summary),
        "copy_again": COPY_AGAIN,
        "deciding": deciding,
        "tile_counts": deciding.tile_counts if deciding else counts,
        "notes": words.notes(summary),
        "doubted": doubted[: words.MAX_DOUBTED],
        "more_doubted": len(doubted[words.MAX_DOUBTED :]),
        "featured": featured,
        "listed": [region for region in summary.regions if region.id <= _MAX_LISTED or region.id in featured],
        "found": words.found_though_incomplete(summary),
        "slide_tissue_mm2": analysis.survey.area_mm2(analysis.survey.tissue),
        "tiles": analysis.close_ups,
        "tile_pictures": [data_uri("jpeg", to_jpeg(close_up.pixels)) for close_up in analysis.close_ups],
        "from_store": PurePath(summary.slide).name == STORE_NAME,
        "roi_name": summary.settings.roi and PurePath(summary.settings.roi).name,
        "scale_bar": scale_bar(facts["umPerPx"] * max(facts["width"], facts["height"]) / 6),
        "opacity": tint_opacity(card),
        "tint_note": words.tint_note(summary),
        "veil_opacity": VEIL_OPACITY,
    }
    write_text(path, render("report", context))


def _by_test(accuracy: Mapping[str, float]) -> dict[str, dict[str, str]]:
    """Figures named "test: measure" stand together, so that each test is named once. "measure, of N" is a count."""
    tests: dict[str, dict[str, str]] = {}
    for name, value in accuracy.items():
        test, _, measure = name.rpartition(": ")
        figure = f"{round(value, 3):g}"
        if count := re.fullmatch(r"(.*), (of \d+)", measure):
            measure, figure = count[1], f"{figure} {count[2]}"
        tests.setdefault(test, {})[measure[:1].upper() + measure[1:]] = figure
    return tests
