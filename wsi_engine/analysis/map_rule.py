"""The label of a slide or an image from a map, whose cells are too small to be judged one region at a time."""

from dataclasses import replace

import cv2
import numpy as np

from wsi_engine.analysis.evidence import MUCH, cells_of, evidence_mm2, lesion_mm2, slide_score, to_score, weighed
from wsi_engine.analysis.heatmap import Heatmap
from wsi_engine.analysis.regions import (
    MAX_REGIONS,
    Region,
    Verdict,
    components,
    group_probability,
    lesion_groups,
    measure,
    ranked,
)
from wsi_engine.common.arrays import top_class
from wsi_engine.model import Card

_NEAR_UM = 60
"""Cells this near to each other are of one lesion."""
_POSSIBLE = 0.1
"""From this probability of carcinoma on, a lesion cell could well be one."""
_SPECK_MM2 = 0.005
"""Smaller regions add to the evidence, but are not listed."""


def classify_cells(heatmap: Heatmap, card: Card) -> Heatmap:
    """Give each cell its likeliest group (healthy, lesion, carcinoma), and then the likeliest class in that group.

    So a cell that is torn between two kinds of carcinoma is still carcinoma. Its kind is voted on by the carcinoma
    cells near it, since one cell is too small to tell.
    """
    groups = [range(card.first_lesion), *reversed(lesion_groups(card))]
    chosen = top_class(np.add.reduceat(heatmap.cells, [group.start for group in groups], axis=2))
    side, classes = 2 * _near_cells(heatmap) + 1, np.full(chosen.shape, -1)
    for index, group in enumerate(groups):
        cells = (chosen == index) & (heatmap.shares > 0)
        votes = [np.where(cells, heatmap.cells[..., label], 0) for label in group]
        if group.start == card.first_carcinoma:
            votes = [cv2.blur(each, (side, side)) for each in votes]
        classes[cells] = group.start + top_class(np.column_stack([each[cells] for each in votes]))
    return replace(heatmap, cell_classes=classes)


def judge_map(heatmap: Heatmap, card: Card, *, one_image: bool) -> Verdict:
    """The label is of the most severe group that has enough evidence. `heatmap` is from `classify_cells`."""
    groups, areas_mm2 = lesion_groups(card), heatmap.class_areas_mm2()
    if one_image:
        scores = [_image_score(card, areas_mm2, group) for group in groups]
    else:
        scores = [slide_score(heatmap, card, group) for group in groups]
    found = [group for group, score in zip(groups, scores, strict=True) if score >= 0.5]
    label, is_close = int(top_class(np.array(areas_mm2[: card.first_lesion]))), False
    if found:
        label, is_close = _choose_class(heatmap, card, areas_mm2, found[0], one_image)

    reasons = []
    if groups and label in groups[0]:
        if _is_close(card, scores[0]):
            reasons.append("weak_evidence")
        if is_close:
            reasons.append("uncertain_class")
    elif groups and (_is_close(card, scores[0]) or _has_foci(heatmap, card, groups[0]) or _is_unsure(heatmap, card)):
        reasons.append("possible_carcinoma" if card.carcinoma_classes else "possible_lesion")

    regions = _find_regions(heatmap, card, label)
    if not found:
        voters = heatmap.tile_of_cell[heatmap.shares > 0]
    elif one_image:
        voters = heatmap.tile_of_cell[heatmap.cell_classes >= card.first_lesion]
    else:
        voters = regions[0].tiles
    return Verdict(label, regions, voters, scores[0] if groups else None, tuple(reasons))


def _near_cells(heatmap: Heatmap) -> int:
    return round(_NEAR_UM / max(heatmap.grid.cell_um))


def _is_close(card: Card, score: float) -> bool:
    return card.region_limits.review_score <= score < 1 - card.region_limits.review_score


def _image_score(card: Card, areas_mm2: list[float], group: range) -> float:
    """An image's lesion cells vote, once there are enough of them. Healthy tissue and glass have no vote."""
    tissue, own = sum(areas_mm2), sum(areas_mm2[group.start : group.stop])
    others = sum(areas_mm2[card.first_lesion :]) - own
    enough = max(card.region_limits.min_image_share * tissue, min(_SPECK_MM2, tissue / 2))
    milder = sum(areas_mm2[card.first_lesion : group.start])
    return to_score(own, max(enough - others, min(milder * card.region_limits.false_class_share, MUCH * tissue)))


def _choose_class(
    heatmap: Heatmap, card: Card, areas_mm2: list[float], group: range, one_image: bool
) -> tuple[int, bool]:
    """The most severe class of the group that wins the cells' vote or, on a slide, stands out from the rest somewhere.

    Also whether that was a close call.
    """
    limits, is_close = card.region_limits, False
    for label in reversed(group[1:]):
        score = to_score(areas_mm2[label], max(areas_mm2[group.start : label]))
        if areas_mm2[label] and not one_image:
            cells = heatmap.cell_classes == label
            found = weighed(heatmap, card, cells, heatmap.cells[..., label][cells])
            expected = heatmap.areas_mm2 * cells_of(heatmap, range(group.start, label)) * limits.false_class_share
            score = max(score, to_score(evidence_mm2(heatmap, found, expected), limits.min_class_area_mm2))
        is_close |= _is_close(card, score)
        if score >= 0.5:
            return label, is_close
    return group.start, is_close


def _has_foci(heatmap: Heatmap, card: Card, group: range) -> bool:
    """Whether sizeable foci add up to the least area, though they lie too far apart to stand out from false specks.

    Few of a model's mistakes are as large, so only a tenth of the usual false area is expected.
    """
    limits, weights = card.region_limits, lesion_mm2(heatmap, card, group)
    pieces = cv2.connectedComponents(cells_of(heatmap, group).astype(np.uint8))[1]
    areas_mm2 = np.bincount(pieces.ravel(), weights.ravel())
    foci_mm2 = areas_mm2[areas_mm2 >= limits.min_area_mm2 / 4].sum()
    return bool(foci_mm2 > limits.min_area_mm2 + heatmap.areas_mm2.sum() * limits.false_share / 10)


def _is_unsure(heatmap: Heatmap, card: Card) -> bool:
    """Whether the lesion cells that could well be carcinoma add up to its least area.

    A model can see that a small focus is a lesion, and yet have too little of it to tell which.
    """
    limits, cells = card.region_limits, heatmap.cell_classes >= card.first_lesion
    probabilities = group_probability(heatmap.cells[cells], card, card.first_carcinoma)
    unsure_mm2 = heatmap.areas_mm2[cells][probabilities >= _POSSIBLE].sum()
    return bool(unsure_mm2 > limits.min_area_mm2 + heatmap.areas_mm2.sum() * limits.false_share)


def _find_regions(heatmap: Heatmap, card: Card, slide_label: int) -> tuple[Region, ...]:
    """Every region of the slide's class counts, since they add up. One of a milder class must pass the limits alone."""
    regions = []
    for label in range(card.first_lesion, len(card.classes)):
        pieces = sorted(components(heatmap.cell_classes == label, _near_cells(heatmap)), key=len, reverse=True)
        for index, cells in enumerate(pieces[:MAX_REGIONS]):
            if len(cells) * heatmap.grid.cell_area_mm2 < _SPECK_MM2 and (index or label != slide_label):
                break
            region = measure(heatmap, card, cells, label)
            regions.append(replace(region, counts=label == slide_label or (label < slide_label and region.counts)))
    return ranked(regions)
