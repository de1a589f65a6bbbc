"""The tiles, the regions and the artefacts, as GeoJSON for QuPath: in level-0 pixels from the slide's bounds."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from shapely.geometry import mapping

from wsi_engine.analysis.record import Analysis
from wsi_engine.analysis.survey import ARTEFACTS
from wsi_engine.common.arrays import top_class
from wsi_engine.geometry.outlines import mask_outline
from wsi_engine.outputs.colours import ARTEFACT_COLOURS, class_colours
from wsi_engine.outputs.words import class_name

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def write_tiles_geojson(analysis: Analysis, path: Path) -> None:
    _write(path, _tiles(analysis))


def write_quality_geojson(analysis: Analysis, path: Path) -> None:
    """One annotation for each kind. QuPath and our training both ignore a class whose name ends in `*`."""
    features = []
    for kind, mask in analysis.hidden.items():
        shape = mask_outline(mask, analysis.survey.facts.frame)
        if not shape.is_empty:
            properties = {
                "objectType": "annotation",
                "name": f"Not judged: {ARTEFACTS[kind]}",
                "classification": {"name": f"{kind}*", "color": ARTEFACT_COLOURS[kind]},
                "measurements": {"area_mm2": round(analysis.survey.area_mm2(mask), 6)},
            }
            features.append({"geometry": mapping(shape), "properties": properties})
    _write(path, features)


def _tiles(analysis: Analysis) -> Iterator[dict[str, Any]]:
    heatmap, model, colours = analysis.tiles, analysis.summary.model, class_colours(analysis.card)
    columns, digits = model.columns, model.number_format
    boxes = heatmap.grid.slide_boxes(heatmap.tiles)
    for box, values, top in zip(boxes, heatmap.values, top_class(heatmap.values), strict=True):
        x0, y0, x1, y1 = box.tolist()
        properties: dict[str, Any] = {"objectType": "tile"}
        if model.classes:
            properties["classification"] = {"name": model.classes[top], "color": colours[model.classes[top]]}
        properties["measurements"] = {
            name: float(digits % value) for name, value in zip(columns, values.tolist(), strict=True)
        }
        square = {"type": "Polygon", "coordinates": [[[x0, y0], [x1, y0], [x1, y1], [x0, y1], [x0, y0]]]}
        yield {"geometry": square, "properties": properties}


def write_regions_geojson(analysis: Analysis, path: Path) -> None:
    colours, features = class_colours(analysis.card), []
    for region, outline in zip(analysis.summary.regions, analysis.outlines, strict=True):
        measurements = {
            "area_mm2": region.area_mm2,
            "diameter_mm": region.diameter_mm,
            "confidence": region.confidence,
            "counts": int(region.counts),
        }
        properties = {
            "objectType": "annotation",
            "name": f"{region.id}: {class_name(region.label)}" + ("" if region.counts else " (below limits)"),
            "classification": {"name": region.label, "color": colours[region.label]},
            "measurements": measurements | {f"prob_{name}": value for name, value in region.probabilities.items()},
        }
        features.append({"geometry": mapping(outline), "properties": properties})
    _write(path, features)


def _write(path: Path, features: Iterable[dict[str, Any]]) -> None:
    """A feature at a time, so that memory does not grow with their number."""
    with path.open("w", encoding="utf-8") as file:
        file.write('{"type":"FeatureCollection","features":[')
        for index, feature in enumerate(features):
            file.write(",\n" if index else "\n")
            file.write(_encode({"type": "Feature"} | feature))
        file.write("\n]}\n")
