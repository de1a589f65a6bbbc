"""`tiles.csv`, with WSInfer's columns: each tile's place in canvas pixels, and its probabilities or values."""

import csv
from pathlib import Path

import numpy as np

from wsi_engine.analysis.record import Analysis


def write_tiles_csv(analysis: Analysis, path: Path) -> None:
    heatmap, model = analysis.tiles, analysis.summary.model
    boxes = heatmap.grid.slide_boxes(heatmap.tiles)
    corners, sizes = boxes[:, :2] + heatmap.grid.frame.bounds[:2], boxes[:, 2:] - boxes[:, :2]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerow(["minx", "miny", "width", "height", *model.columns])
        formats = ["%d"] * 4 + [model.number_format] * len(model.columns)
        np.savetxt(file, np.hstack([corners, sizes, heatmap.values]), formats, ",")
