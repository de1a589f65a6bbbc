"""How much of a lesion a heatmap shows, beyond what a model calls so by mistake."""

import math

import cv2
import numpy as np

from wsi_engine.analysis.heatmap import Heatmap, sum_squares
from wsi_engine.analysis.regions import group_probability
from wsi_engine.common.arrays import Floats, Mask
from wsi_engine.model import Card

MUCH = 0.25
"""Where this share of the tissue is carcinoma, no lack of confidence makes it benign."""
_STEP_UM = 250
_LEAST_SIDE_UM = 750


def cells_of(heatmap: Heatmap, group: range) -> Mask:
    return (heatmap.cell_classes >= group.start) & (heatmap.cell_classes < group.stop)


def weighed(heatmap: Heatmap, card: Card, cells: Mask, probabilities: Floats) -> Floats:
    """The area in mm² that each of these cells adds: all of it from the card's confidence on, and less below.

    `probabilities` has one for each of the cells, row by row.
    """
    weights = np.zeros(cells.shape, np.float32)
    weights[cells] = np.minimum(probabilities / max(card.region_limits.min_confidence, 1e-6), 1) ** 3
    return weights * heatmap.areas_mm2


def lesion_mm2(heatmap: Heatmap, card: Card, group: range) -> Floats:
    """The area that each cell adds to the evidence of this group of classes."""
    cells = cells_of(heatmap, group)
    if heatmap.shares[cells].sum() >= MUCH * heatmap.shares.sum():
        return heatmap.areas_mm2 * cells
    return weighed(heatmap, card, cells, group_probability(heatmap.cells[cells], card, group.start))


def evidence_mm2(heatmap: Heatmap, found_mm2: Floats, expected_mm2: Floats) -> float:
    """The most by which the area found exceeds the false area expected, in any square part of the slide.

    Squares of every size are tried. In a large one scattered foci add up, while false specks are cancelled, since both
    they and what is expected grow with the tissue. In a small one a focus stands out, however large the slide is.
    """
    cell_um = max(heatmap.grid.cell_um)
    step = math.ceil(_STEP_UM / cell_um)
    excess = sum_squares(found_mm2 - expected_mm2, step).astype(float)
    sides = [math.ceil(_LEAST_SIDE_UM / (step * cell_um))]
    while sides[-1] < max(excess.shape):
        sides.append(math.ceil(sides[-1] * 1.5))
    sums = (cv2.boxFilter(excess, -1, (side, side), normalize=False, borderType=cv2.BORDER_CONSTANT) for side in sides)
    return max(0, *(float(each.max()) for each in sums))


def slide_score(heatmap: Heatmap, card: Card, group: range) -> float:
    limits = card.region_limits
    needed_mm2, false_share = limits.min_area_mm2, limits.false_share
    if group.stop < len(card.classes):
        needed_mm2, false_share = limits.min_benign_area_mm2, limits.false_benign_share
    evidence = evidence_mm2(heatmap, lesion_mm2(heatmap, card, group), heatmap.areas_mm2 * false_share)
    return to_score(evidence, needed_mm2)


def to_score(evidence: float, needed: float) -> float:
    """0 without evidence, a half with as much as is needed, and towards 1 with more."""
    return evidence / (evidence + needed) if evidence > 1e-9 else 0.0
