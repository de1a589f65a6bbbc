"""Every output of a slide besides its summary. A new format is a function and a line here."""

from collections.abc import Callable
from pathlib import Path

from wsi_engine.analysis.record import Analysis
from wsi_engine.common import names
from wsi_engine.model import Card
from wsi_engine.outputs.features import write_features
from wsi_engine.outputs.geojson import write_quality_geojson, write_regions_geojson, write_tiles_geojson
from wsi_engine.outputs.heatmap import write_heatmap
from wsi_engine.outputs.overlay import write_overlay, write_thumbnail
from wsi_engine.outputs.pages.report import write_report
from wsi_engine.outputs.tiles_csv import write_tiles_csv

Writer = Callable[[Analysis, Path], None]


def writers_for(card: Card) -> dict[str, Writer]:
    """The files that this kind of model gives, by name."""
    writers: dict[str, Writer] = {
        names.REPORT_PAGE: write_report,
        names.THUMBNAIL: write_thumbnail,
        names.QUALITY_GEOJSON: write_quality_geojson,
    }
    if card.output == "features":
        writers[names.FEATURES] = write_features
        if not card.head:
            return writers
    writers |= {
        names.OVERLAY: write_overlay,
        names.HEATMAP: write_heatmap,
        names.TILES_CSV: write_tiles_csv,
        names.TILES_GEOJSON: write_tiles_geojson,
    }
    if card.classes:
        writers[names.REGIONS_GEOJSON] = write_regions_geojson
    return writers
