"""How much of a slide could be judged, and whether the rest could hide a lesion."""

import math

import cv2
import numpy as np

from wsi_engine.analysis.review import REASONS
from wsi_engine.analysis.survey import ARTEFACTS, Survey
from wsi_engine.common.arrays import Mask
from wsi_engine.model import Card
from wsi_engine.summary import Quality, Scope
from wsi_engine.tissue.shapes import opened, span_px

_LESION_MM2 = 0.1
_LESION_WIDTH_UM = 100
"""Dust, margin ink and creases are narrower, and a lesion would show beside them."""
_MUCH_HIDDEN = 0.2
_NOTABLE_SHARE = 0.02


def describe_quality(
    survey: Survey, analysed: Mask, unreadable: Mask, hidden: dict[str, Mask], damage: list[str]
) -> Quality:
    """An unreadable area counts as tissue: nobody knows that it was not."""
    tissue_mm2, unreadable_mm2 = survey.area_mm2(analysed), survey.area_mm2(unreadable)
    areas = dict.fromkeys(ARTEFACTS, 0.0) | {kind: survey.area_mm2(mask) for kind, mask in hidden.items()}
    total_mm2 = (tissue_mm2 + unreadable_mm2 + sum(areas.values())) or 1
    facts, findings = survey.facts, [f"{finding[0].upper()}{finding[1:]}." for finding in damage]
    if unreadable_mm2:
        findings.append(f"{unreadable_mm2:.3g} mm² could not be read.")
    for kind, area in areas.items():
        if area >= min(_LESION_MM2, _NOTABLE_SHARE * total_mm2):
            findings.append(f"{area:.3g} mm² of tissue is {ARTEFACTS[kind]} and was not judged.")
    if facts.looks_like_he is False:
        findings.append(REASONS["not_he"])
    if facts.scale_source == "objective power":
        findings.append(
            f"The file states no usable scale; {facts.frame.mpp_x:.3g} um/px was taken from its objective power."
        )
    return Quality(
        tissue_mm2=round(tissue_mm2, 6),
        ink_share=round(areas["ink"] / total_mm2, 6),
        unreadable_share=round(unreadable_mm2 / total_mm2, 6),
        looks_like_he=facts.looks_like_he,
        findings=(*findings, *facts.doubts, *facts.notes),
        **{f"{kind}_mm2": round(area, 6) for kind, area in areas.items()},
    )


def hiding_kinds(survey: Survey, hidden: dict[str, Mask], judged_mm2: float) -> list[str]:
    """The kinds of artefact that could hide a lesion, alone or together. A large slide does not dilute them."""
    areas = {kind: survey.area_mm2(mask) for kind, mask in hidden.items()}
    if sum(areas.values()) < _MUCH_HIDDEN * (judged_mm2 + sum(areas.values())):
        areas = {kind: _wide_area_mm2(survey, mask) for kind, mask in hidden.items()}
        if sum(areas.values()) < _LESION_MM2:
            return []
    least_mm2 = min(_LESION_MM2, max(areas.values())) / 2
    return [kind for kind, area in areas.items() if area > least_mm2]


def _wide_area_mm2(survey: Survey, mask: Mask) -> float:
    pixel_mm2 = survey.facts.frame.area_mm2 / mask.size
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    if not width:
        return 0
    part = np.pad(mask[y : y + height, x : x + width].view(np.uint8), 1)
    return cv2.countNonZero(opened(part, span_px(_LESION_WIDTH_UM, 1000 * math.sqrt(pixel_mm2)))) * pixel_mm2


def least_tissue_mm2(card: Card, scope: Scope) -> float:
    """With less, the model has seen mostly padding, or no lesion could have reached the limits."""
    tile_mm2 = card.tile_width_px * card.tile_height_px * (card.mpp / 1000) ** 2
    least_mm2 = min(_LESION_MM2, 0.75 * tile_mm2)
    return least_mm2 if scope == "image" else max(least_mm2, card.region_limits.min_area_mm2)
