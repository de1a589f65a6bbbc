"""`tiles.geojson` and `regions.geojson`, for QuPath: in level-0 pixels from the slide's bounds."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from shapely.geometry import mapping

from wsi_engine.analysis.record import Analysis
from wsi_engine.common.arrays import top_class
from wsi_engine.outputs.colours import class_colours
from wsi_engine.outputs.words import class_name

Feature = tuple[dict[str, Any], dict[str, Any]]
"""Its geometry and its properties."""


def write_tiles_geojson(analysis: Analysis, path: Path) -> None:
    heatmap, classifications = analysis.tiles, list(_classifications(analysis).values())
    names = [f"prob_{name}" for name in analysis.card.classes]

    def features() -> Iterator[Feature]:
        rounded = heatmap.values.astype(float).round(6)
        for box, values, top in zip(
            heatmap.grid.slide_boxes(heatmap.tiles), rounded, top_class(heatmap.values), strict=True
        ):
            x0, y0, x1, y1 = box.tolist()
            yield (
                {"type": "Polygon", "coordinates": [[[x0, y0], [x1, y0], [x1, y1], [x0, y1], [x0, y0]]]},
                {
                    "objectType": "tile",
                    "classification": classifications[top],
                    "measurements": dict(zip(names, values.tolist(), strict=True)),
                },
            )

    _write(path, features())


def write_regions_geojson(analysis: Analysis, path: Path) -> None:
    classifications = _classifications(analysis)

    def features() -> Iterator[Feature]:
        for region, outline in zip(analysis.summary.regions, analysis.outlines, strict=True):
            measurements = {"area_mm2": region.area_mm2, "confidence": region.confidence, "counts": int(region.counts)}
            yield (
                mapping(outline),
                {
                    "objectType": "annotation",
                    "name": f"{region.id}: {class_name(region.label)}" + ("" if region.counts else " (below limits)"),
                    "classification": classifications[region.label],
                    "measurements": measurements
                    | {f"prob_{name}": value for name, value in region.probabilities.items()},
                },
            )

    _write(path, features())


def _classifications(analysis: Analysis) -> dict[str, dict[str, Any]]:
    return {name: {"name": name, "color": colour} for name, colour in class_colours(analysis.card).items()}


def _write(path: Path, features: Iterable[Feature]) -> None:
    """A feature at a time, so that memory does not grow with their number."""
    encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
    with path.open("w", encoding="utf-8") as file:
        file.write('{"type":"FeatureCollection","features":[')
        for index, (geometry, properties) in enumerate(features):
            file.write(",\n" if index else "\n")
            file.write(encode({"type": "Feature", "geometry": geometry, "properties": properties}))
        file.write("\n]}\n")
