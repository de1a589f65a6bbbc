"""Every output of a slide besides its summary. A new format is a function and a line here."""

from collections.abc import Callable
from pathlib import Path

from wsi_engine.analysis.record import Analysis
from wsi_engine.common.names import HEATMAP, OVERLAY, REGIONS_GEOJSON, REPORT_PAGE, THUMBNAIL, TILES_CSV, TILES_GEOJSON
from wsi_engine.model import Card
from wsi_engine.outputs.geojson import write_regions_geojson, write_tiles_geojson
from wsi_engine.outputs.heatmap import write_heatmap
from wsi_engine.outputs.overlay import write_overlay, write_thumbnail
from wsi_engine.outputs.pages.report import write_report
from wsi_engine.outputs.tiles_csv import write_tiles_csv

Writer = Callable[[Analysis, Path], None]


def writers_for(card: Card) -> dict[str, Writer]:
    """The files that this kind of model gives, by name."""
    return {
        REPORT_PAGE: write_report,
        OVERLAY: write_overlay,
        THUMBNAIL: write_thumbnail,
        HEATMAP: write_heatmap,
        TILES_CSV: write_tiles_csv,
        TILES_GEOJSON: write_tiles_geojson,
        REGIONS_GEOJSON: write_regions_geojson,
    }
