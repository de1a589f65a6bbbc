"""Every output of a slide besides its summary. A new format is a function and a line here."""

from collections.abc import Callable
from pathlib import Path

from wsi_engine.analysis import Analysis
from wsi_engine.outputs.geojson import write_regions_geojson, write_tiles_geojson
from wsi_engine.outputs.heatmap import write_heatmap
from wsi_engine.outputs.overlay import write_overlay, write_thumbnail
from wsi_engine.outputs.pages.report import write_report
from wsi_engine.outputs.tiles_csv import write_tiles_csv

WRITERS: dict[str, Callable[[Analysis, Path], None]] = {
    "report.html": write_report,
    "overlay.jpg": write_overlay,
    "thumbnail.jpg": write_thumbnail,
    "heatmap.ome.zarr": write_heatmap,
    "tiles.csv": write_tiles_csv,
    "tiles.geojson": write_tiles_geojson,
    "regions.geojson": write_regions_geojson,
}
