"""The label of a slide or an image from a tile classifier, whose tiles vote."""

import numpy as np

from wsi_engine.analysis.evidence import slide_score
from wsi_engine.analysis.fusion import vote
from wsi_engine.analysis.heatmap import Heatmap
from wsi_engine.analysis.regions import (
    Region,
    Verdict,
    components,
    first_of_group,
    group_probability,
    lesion_groups,
    measure,
    ranked,
)
from wsi_engine.common.arrays import Indices, top_class
from wsi_engine.model import Card
from wsi_engine.options import Fusion


def judge_image(heatmap: Heatmap, card: Card, rule: Fusion) -> Verdict:
    """One field is one region, and all its tiles vote."""
    label, tiles = vote(heatmap.values, rule), np.arange(len(heatmap.tiles))
    regions, score = [], None
    if label >= card.first_lesion:
        confidence = float(group_probability(heatmap.values, card, label).mean())
        area_mm2 = float(heatmap.shares.sum()) * heatmap.grid.cell_area_mm2
        regions.append(Region(label, np.argwhere(heatmap.shares > 0), tiles, area_mm2, confidence, counts=True))
    if groups := lesion_groups(card):
        score = _on_side(float(group_probability(heatmap.values, card, groups[0].start).mean()), label in groups[0])
    is_outvoted = label < card.first_carcinoma <= top_class(heatmap.values).max()
    return Verdict(label, tuple(regions), tiles, score, ("possible_carcinoma",) if is_outvoted else ())


def judge_slide(heatmap: Heatmap, card: Card, rule: Fusion) -> Verdict:
    """The slide takes the most severe label among the regions that pass the card's limits."""
    found = _find_regions(heatmap, card, rule)
    regions = ranked(found)
    if regions and regions[0].counts:
        label, voters = regions[0].label, regions[0].tiles
    else:
        label, voters = vote(heatmap.values[:, : card.first_lesion], rule), np.arange(len(heatmap.tiles))
    if not (groups := lesion_groups(card)):
        return Verdict(label, regions, voters, None, ())
    score, reasons = _on_side(slide_score(heatmap, card, groups[0]), label in groups[0]), []
    if label not in groups[0] and score >= card.region_limits.review_score:
        reasons.append("possible_carcinoma" if card.carcinoma_classes else "possible_lesion")
    if label in groups[0] and any(region.label > label for region in found):
        reasons.append("uncertain_class")
    return Verdict(label, regions, voters, score, tuple(reasons))


def _on_side(score: float, is_positive: bool) -> float:
    """The votes decide the label, so the score is held to the label's side of a half."""
    return max(score, 0.5) if is_positive else min(score, 0.499)


def _find_regions(heatmap: Heatmap, card: Card, rule: Fusion) -> list[Region]:
    """Each class forms regions of its own cells, so that a large lesion cannot outvote a worse one beside it."""
    classes = heatmap.cell_classes
    regions = [
        _voted(heatmap, card, rule, cells, label)
        for label in reversed(range(card.first_lesion, len(card.classes)))
        for cells in components(classes == label)
    ]
    # A tumour whose cells alternate between kinds of carcinoma falls into pieces that are each too small.
    pieces = np.zeros(classes.shape, bool)
    for region in regions:
        pieces[tuple(region.cells.T)] = region.label >= card.first_carcinoma and not region.counts
    joined = [_voted(heatmap, card, rule, cells, card.first_carcinoma) for cells in components(pieces)]
    joined = [region for region in joined if region.counts]
    taken = np.zeros(classes.shape, bool)
    for region in joined:
        taken[tuple(region.cells.T)] = True
    return joined + [region for region in regions if not taken[tuple(region.cells[0])]]


def _voted(heatmap: Heatmap, card: Card, rule: Fusion, cells: Indices, label: int) -> Region:
    """Overlapping tiles may elect another class than their cells show.

    The region keeps its cells' class where the vote would make carcinoma benign, make a lesion normal, or stop the
    region from counting.
    """
    own = measure(heatmap, card, cells, label)
    elected = measure(heatmap, card, cells, vote(heatmap.values[own.tiles], rule))
    return elected if elected.label >= first_of_group(card, label) and elected.counts >= own.counts else own
