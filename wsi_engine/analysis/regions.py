"""From a heatmap to lesions, and from lesions to a label."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from wsi_engine.analysis.fusion import vote
from wsi_engine.analysis.heatmap import Heatmap
from wsi_engine.common.arrays import Floats, Indices, Mask, top_class
from wsi_engine.geometry.grid import Grid
from wsi_engine.model import Card
from wsi_engine.options import Fusion


@dataclass(frozen=True)
class Region:
    label: int
    cells: Indices
    """(row, column) of each, row by row."""
    tiles: Indices
    """Positions in the heatmap's tiles, of those that vote."""
    area_mm2: float
    confidence: float
    """The mean probability of any carcinoma for a carcinoma region, and of any lesion for another.

    Doubt between in situ and invasive is no doubt that there is carcinoma. On a slide the mean is over the region's
    surest cells, as many as make up the least area: a doubtful rim must not clear a core that would count alone.
    """
    counts: bool
    """Whether it may decide the slide's label."""


@dataclass(frozen=True)
class Verdict:
    label: int
    regions: tuple[Region, ...]
    """Lesions: those that count first, then the more severe, then the larger."""
    deciding: Region | None
    """None where no lesion counts."""
    doubtful: bool
    """Whether there are signs of carcinoma that were too slight to count."""


def judge_image(heatmap: Heatmap, card: Card, rule: Fusion) -> Verdict:
    """One field is one region, and all its tiles vote."""
    label = vote(heatmap.values, rule)
    outvoted = label < card.first_carcinoma <= top_class(heatmap.values).max()
    if label < card.first_lesion:
        return Verdict(label, (), None, bool(outvoted))
    cells, tiles = np.argwhere(heatmap.shares > 0), np.arange(len(heatmap.tiles))
    area_mm2 = float(heatmap.shares.sum()) * heatmap.grid.cell_area_mm2
    confidence = float(_confidence(heatmap.values, card, label).mean())
    region = Region(label, cells, tiles, area_mm2, confidence, counts=True)
    return Verdict(label, (region,), region, bool(outvoted))


def judge_slide(heatmap: Heatmap, card: Card, rule: Fusion) -> Verdict:
    """The slide takes the most severe label among the regions that pass the card's limits."""
    regions = sorted(
        _find_regions(heatmap, card, rule), key=lambda each: (each.counts, each.label, each.area_mm2), reverse=True
    )
    doubtful = any(region.label >= card.first_carcinoma and not region.counts for region in regions)
    if regions and regions[0].counts:
        return Verdict(regions[0].label, tuple(regions), regions[0], doubtful)
    return Verdict(vote(heatmap.values[:, : card.first_lesion], rule), tuple(regions), None, doubtful)


def _first_of_group(card: Card, label: int) -> int:
    return card.first_carcinoma if label >= card.first_carcinoma else card.first_lesion


def _confidence(probabilities: Floats, card: Card, label: int) -> Floats:
    return np.asarray(probabilities[:, _first_of_group(card, label) :].sum(axis=1).clip(0, 1))


def _find_regions(heatmap: Heatmap, card: Card, rule: Fusion) -> list[Region]:
    """Each class forms regions of its own cells, so that a large lesion cannot outvote a worse one beside it."""
    classes = heatmap.cell_classes
    regions = [
        _region(heatmap, card, rule, cells, label)
        for label in reversed(range(card.first_lesion, len(card.classes)))
        for cells in _components(classes == label)
    ]
    # A tumour whose cells alternate between kinds of carcinoma falls into pieces that are each too small.
    pieces = np.zeros(classes.shape, bool)
    for region in regions:
        pieces[tuple(region.cells.T)] = region.label >= card.first_carcinoma and not region.counts
    joined = [_region(heatmap, card, rule, cells, card.first_carcinoma) for cells in _components(pieces)]
    joined = [region for region in joined if region.counts]
    taken = np.zeros(classes.shape, bool)
    for region in joined:
        taken[tuple(region.cells.T)] = True
    return joined + [region for region in regions if not taken[tuple(region.cells[0])]]


def _region(heatmap: Heatmap, card: Card, rule: Fusion, cells: Indices, label: int) -> Region:
    where, limits = tuple(cells.T), card.region_limits
    tiles = np.unique(heatmap.tile_of_cell[where])
    areas_mm2 = heatmap.shares[where].astype(float) * heatmap.grid.cell_area_mm2
    area_mm2 = float(areas_mm2.sum())

    def labelled(label: int) -> Region:
        confidences = _confidence(heatmap.cells[where], card, label)
        order = np.argsort(-confidences, kind="stable")
        core = order[: np.searchsorted(areas_mm2[order].cumsum(), limits.min_area_mm2) + 1]
        confidence = float(np.average(confidences[core], weights=areas_mm2[core]))
        counts = area_mm2 >= limits.min_area_mm2 and confidence >= limits.min_confidence
        return Region(label, cells, tiles, area_mm2, confidence, counts)

    # Overlapping tiles may elect another class than their cells show. The region keeps its cells' class where the
    # vote would make carcinoma benign, make a lesion normal, or stop the region from counting.
    own, elected = labelled(label), labelled(vote(heatmap.values[tiles], rule))
    return elected if elected.label >= _first_of_group(card, label) and elected.counts >= own.counts else own


def _components(cells: Mask) -> Iterator[Indices]:
    """Groups of cells that touch, if only at a corner."""
    members = np.argwhere(cells)
    if len(members):
        groups = cv2.connectedComponents(np.ascontiguousarray(cells, np.uint8), connectivity=8)[1][cells]
        order = np.argsort(groups, kind="stable")
        yield from np.split(members[order], np.flatnonzero(np.diff(groups[order])) + 1)


def outline(grid: Grid, cells: Indices) -> BaseGeometry:
    """A valid polygon or multipolygon around cells given row by row, in slide pixels."""
    rows, columns = cells.T
    starts = np.flatnonzero((np.diff(rows, prepend=-1) != 0) | (np.diff(columns, prepend=-2) != 1))
    ends = np.append(starts[1:], len(cells)) - 1
    # Joined in whole cells, where the arithmetic is exact, and only then scaled.
    runs = shapely.box(columns[starts], rows[starts], columns[ends] + 1, rows[starts] + 1)
    across, down = grid.cell_edges()
    return shapely.transform(
        shapely.union_all(runs).simplify(0),
        lambda points: np.column_stack([across[points[:, 0].astype(int)], down[points[:, 1].astype(int)]]),
    )
