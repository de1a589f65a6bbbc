"""Lesions and a slide's verdict, with what the rules for tile classifiers and for maps have in common."""

from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np

from wsi_engine.analysis.heatmap import Heatmap
from wsi_engine.common.arrays import Floats, Indices, Mask
from wsi_engine.model import Card

MAX_REGIONS = 1000


@dataclass(frozen=True)
class Region:
    label: int
    cells: Indices
    """(row, column) of each, row by row."""
    tiles: Indices
    """Positions in the heatmap's tiles, of those that vote."""
    area_mm2: float
    confidence: float
    """The mean of `group_probability` over its surest cells, as many as make up the card's least area."""
    counts: bool
    """Whether it is taken for a lesion of its class when the slide is labelled."""


@dataclass(frozen=True)
class Verdict:
    label: int
    regions: tuple[Region, ...]
    """In the order of `ranked`. Where the label is a lesion's, the first stands for it."""
    voters: Indices
    """Positions in the heatmap's tiles, of those that the summary's probabilities are the mean of."""
    score: float | None
    """From 0 to 1, and a half or more exactly where the label is of the model's most severe group."""
    review_reasons: tuple[str, ...]


def lesion_groups(card: Card) -> list[range]:
    """The carcinoma classes, then the other lesion classes; only the groups that the model has."""
    groups = range(card.first_carcinoma, len(card.classes)), range(card.first_lesion, card.first_carcinoma)
    return [group for group in groups if group]


def first_of_group(card: Card, label: int) -> int:
    return card.first_carcinoma if label >= card.first_carcinoma else card.first_lesion


def group_probability(probabilities: Floats, card: Card, label: int) -> Floats:
    """The probability of any carcinoma if `label` is one, and otherwise of any lesion."""
    return np.asarray(probabilities[..., first_of_group(card, label) :].sum(axis=-1).clip(0, 1))


def measure(heatmap: Heatmap, card: Card, cells: Indices, label: int) -> Region:
    """The region of these cells, which counts if it passes the card's limits alone."""
    where, limits = tuple(cells.T), card.region_limits
    areas_mm2 = heatmap.shares[where].astype(float) * heatmap.grid.cell_area_mm2
    probabilities = group_probability(heatmap.cells[where], card, label)
    order = np.argsort(-probabilities, kind="stable")
    surest = order[: np.searchsorted(areas_mm2[order].cumsum(), limits.min_area_mm2) + 1]
    area_mm2, confidence = float(areas_mm2.sum()), float(np.average(probabilities[surest], weights=areas_mm2[surest]))
    counts = area_mm2 >= limits.min_area_mm2 and confidence >= limits.min_confidence
    return Region(label, cells, np.unique(heatmap.tile_of_cell[where]), area_mm2, confidence, counts)


def ranked(regions: Iterable[Region]) -> tuple[Region, ...]:
    """Those that count first, then the more severe, then the larger. Of too many, the smallest are left out."""
    ordered = sorted(regions, key=lambda region: (region.counts, region.label, region.area_mm2), reverse=True)
    largest = sorted(range(len(ordered)), key=lambda at: (at > 0, -ordered[at].area_mm2))[:MAX_REGIONS]
    return tuple(ordered[at] for at in sorted(largest))


def components(mask: Mask, gap_cells: int = 0) -> list[Indices]:
    """Groups of cells that touch, if only at a corner, or that have at most `gap_cells` between them."""
    members = np.argwhere(mask)
    if not len(members):
        return []
    grown = cv2.dilate(np.ascontiguousarray(mask, np.uint8), np.ones((gap_cells + 1, gap_cells + 1), np.uint8))
    groups = cv2.connectedComponents(grown, connectivity=8)[1][mask]
    order = np.argsort(groups, kind="stable")
    return np.split(members[order], np.flatnonzero(np.diff(groups[order])) + 1)
