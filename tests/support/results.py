"""Reading a slide's outputs back, with other code than wrote them."""

import csv
import json
from pathlib import Path

import numpy as np
import zarr

import wsi_engine


def run(path, model, output, **options):
    """The summary, whatever its status."""
    (result,) = wsi_engine.run_many(path, model=model, output=output, **options)
    return result.summary


def tiles(summary):
    """Rows of minx, miny, width, height and the probabilities."""
    return np.loadtxt(Path(summary.output, "tiles.csv"), delimiter=",", skiprows=1, ndmin=2)


def heatmap(summary, level=0):
    return zarr.open_group(Path(summary.output, "heatmap.ome.zarr"), mode="r")[str(level)][:]


def features(summary, name):
    return json.loads(Path(summary.output, name).read_text())["features"]


def table(output):
    with (output / "slides.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def outcome(summary):
    """All of a result that must not depend on how it was computed."""
    files = {name: Path(summary.output, name).read_bytes() for name in ("tiles.csv", "regions.geojson", "overlay.jpg")}
    fields = summary.model_dump(exclude={"slide", "output", "seconds", "key", "settings_key", "file", "files", "error"})
    return fields, files, heatmap(summary).tobytes()
