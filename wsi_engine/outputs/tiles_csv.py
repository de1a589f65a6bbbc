"""`tiles.csv`, with WSInfer's columns: each tile's place in canvas pixels, and its probabilities."""

import csv
from pathlib import Path

import numpy as np

from wsi_engine.analysis.record import Analysis


def write_tiles_csv(analysis: Analysis, path: Path) -> None:
    heatmap, classes = analysis.tiles, analysis.card.classes
    boxes = heatmap.grid.slide_boxes(heatmap.tiles)
    corners, sizes = boxes[:, :2] + heatmap.grid.frame.bounds[:2], boxes[:, 2:] - boxes[:, :2]
    with path.open("w", encoding="utf-8", newline="") as file:
        header = ["minx", "miny", "width", "height", *(f"prob_{name}" for name in classes)]
        csv.writer(file, lineterminator="\n").writerow(header)
        np.savetxt(file, np.hstack([corners, sizes, heatmap.values]), ["%d"] * 4 + ["%.6f"] * len(classes), ",")
