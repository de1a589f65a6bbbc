"""The fuse stage: from a slide's stored predictions to its heatmap, regions, label, status and quality."""

import math
from collections.abc import Callable, Sequence
from typing import Any, get_args

import numpy as np
from shapely.geometry.base import BaseGeometry

from wsi_engine.analysis.fusion import tile_counts, vote
from wsi_engine.analysis.heatmap import Heatmap
from wsi_engine.analysis.judge import judge
from wsi_engine.analysis.map_rule import classify_cells
from wsi_engine.analysis.quality import describe_quality, hiding_kinds, least_tissue_mm2
from wsi_engine.analysis.record import Analysis
from wsi_engine.analysis.regions import Region, Verdict
from wsi_engine.analysis.survey import Survey, is_stained
from wsi_engine.common.arrays import Floats, Indices, Mask
from wsi_engine.geometry.grid import Box
from wsi_engine.geometry.outlines import diameter_mm, outline
from wsi_engine.model import Card
from wsi_engine.options import Fusion
from wsi_engine.pipeline.plan import Plan
from wsi_engine.slide.base import COPY_AGAIN
from wsi_engine.slide.mosaic import Losses
from wsi_engine.summary import Geometry, Quality, RegionSummary, Summary, ValueSummary


def summarise(blank: Summary, card: Card, plan: Plan, read: Callable[[Indices], Floats], losses: Losses) -> Analysis:
    """Fill in `blank`, a summary that so far names only the slide, the model and the settings.

    `read` gives the stored predictions of some of the plan's tiles, as (tiles, channels).
    """
    survey, frame = plan.survey, plan.grid.frame
    damage, lost = find_damage(survey, losses)
    inside = True if plan.inside is None else plan.inside
    unreadable = survey.mask_of(lost) & inside
    analysed = survey.tissue & inside & ~unreadable
    shares = plan.grid.cell_shares(analysed) if unreadable.any() else plan.shares
    values = np.empty((len(plan.tiles), 0), np.float32) if card.features else read(plan.tiles)
    heatmap = Heatmap.of(plan.grid, plan.tiles, values, shares)
    tiles = heatmap
    if card.output == "map":
        heatmap, tiles = classify_cells(heatmap, card), heatmap.pooled()
    hidden = {kind: mask & inside & ~unreadable for kind, mask in survey.hidden.items()}
    quality = describe_quality(survey, analysed, unreadable, hidden, damage)

    verdict = judge(heatmap, card, plan.scope, blank.settings.fusion) if card.classes and shares.any() else None
    regions = verdict.regions if verdict else ()
    outlines = tuple(outline(plan.grid, region.cells, analysed, region.area_mm2) for region in regions)
    reasons = _review_reasons(plan, quality, hidden, card, verdict, damage)
    fields: dict[str, Any] = {
        "status": "ok" if shares.any() else "no_tissue",
        "scope": plan.scope,
        "needs_review": bool(reasons),
        "review_reasons": tuple(reasons),
        "quality": quality,
        "regions": tuple(
            _describe(number, region, shape, heatmap, card)
            for number, (region, shape) in enumerate(zip(regions, outlines, strict=True), start=1)
        ),
        "tiles": len(tiles.tiles),
        "mpp": (frame.mpp_x + frame.mpp_y) / 2,
        "geometry": Geometry(
            bounds_px=frame.bounds,
            mpp_xy=(frame.mpp_x, frame.mpp_y),
            mpp_source=survey.facts.scale_source,
            cell_um=plan.grid.cell_um,
        ),
    }
    if card.classes:
        fields["area_mm2"] = _by_class(card, heatmap.class_areas_mm2())
    if card.values and shares.any():
        fields["values"] = _describe_values(heatmap, card)
    if damage:
        fields |= {"status": "incomplete", "error": incomplete_error(blank.slide, damage)}
    elif verdict:
        fields |= _label(verdict, heatmap, card)
    return Analysis(
        blank.model_copy(update=fields), card, survey, heatmap, tiles, outlines, analysed, unreadable, hidden, read
    )


def find_damage(survey: Survey, losses: Losses) -> tuple[list[str], list[Box]]:
    """What is wrong with the file, and the areas lost to it."""
    holes = [box for box in losses.absent if _shows_tissue(survey, box)]
    findings = sorted(losses.findings)
    if holes:
        findings.append("the file lacks tiles where it shows tissue")
    return findings, [*losses.unreadable, *holes]


def incomplete_error(slide: object, damage: list[str]) -> str:
    return f"{slide}: was not read whole, so it has no label: {'; '.join(damage)}. {COPY_AGAIN}"


def _review_reasons(
    plan: Plan, quality: Quality, hidden: dict[str, Mask], card: Card, verdict: Verdict | None, damage: list[str]
) -> list[str]:
    """Where a look could change the answer, as codes of `wsi_engine.analysis.review.REASONS`."""
    reasons = []
    if damage:
        reasons.append("incomplete")
    elif verdict:
        reasons += verdict.review_reasons
    if quality.looks_like_he is False:
        reasons.append("not_he")
    # Whatever is hidden cannot make the most severe label worse.
    is_worst = verdict and card.lesion_classes and verdict.label == len(card.classes) - 1
    if not is_worst:
        reasons += hiding_kinds(plan.survey, hidden, quality.tissue_mm2)
        if verdict and card.lesion_classes and quality.tissue_mm2 < least_tissue_mm2(card, plan.scope):
            reasons.append("too_small")
    if plan.survey.facts.doubts:
        reasons.append("doubtful_scan")
    return reasons


def _label(verdict: Verdict, heatmap: Heatmap, card: Card) -> dict[str, Any]:
    voters = heatmap.values[verdict.voters]
    return {
        "label": card.classes[verdict.label],
        "carcinoma": verdict.label >= card.first_carcinoma if card.carcinoma_classes else None,
        # Rounded down, so that a score just short of a half does not reach it.
        "score": None if verdict.score is None else math.floor(verdict.score * 1e6) / 1e6,
        "probabilities": _means(card, voters),
        "votes": _votes(card, voters),
        "deciding_region": 1 if verdict.label >= card.first_lesion else None,
    }


def _describe(number: int, region: Region, shape: BaseGeometry, heatmap: Heatmap, card: Card) -> RegionSummary:
    voters = heatmap.values[region.tiles]
    return RegionSummary(
        id=number,
        label=card.classes[region.label],
        counts=region.counts,
        area_mm2=round(region.area_mm2, 6),
        diameter_mm=round(diameter_mm(shape, heatmap.grid.frame), 4),
        confidence=round(region.confidence, 6),
        probabilities=_means(card, voters),
        votes=_votes(card, voters),
        tile_counts=dict(zip(card.classes, tile_counts(voters).tolist(), strict=True)),
        bounds_px=shape.bounds,
    )


def _describe_values(heatmap: Heatmap, card: Card) -> dict[str, ValueSummary]:
    on_tissue = heatmap.shares > 0
    means = np.average(heatmap.cells[on_tissue], axis=0, weights=heatmap.shares[on_tissue].astype(float))
    figures = np.column_stack([means, heatmap.values.min(axis=0), heatmap.values.max(axis=0)])
    rounded = np.char.mod("%.7g", figures).astype(float).tolist()
    return {
        name: ValueSummary(mean=mean, min=low, max=high)
        for name, (mean, low, high) in zip(card.values, rounded, strict=True)
    }


def _by_class(card: Card, values: Sequence[float]) -> dict[str, float]:
    return {name: round(value, 6) for name, value in zip(card.classes, values, strict=True)}


def _means(card: Card, voters: Floats) -> dict[str, float]:
    return _by_class(card, voters.mean(axis=0, dtype=np.float64).tolist())


def _votes(card: Card, voters: Floats) -> dict[Fusion, str]:
    return {rule: card.classes[vote(voters, rule)] for rule in get_args(Fusion)}


def _shows_tissue(survey: Survey, box: Box) -> bool:
    """Whether the overview has stained tissue here. Converters leave out blank tiles, even of a lumen or of fat."""
    place = survey.place(box, survey.tissue.shape)
    tissue = np.any([mask[place] for mask in (survey.tissue, *survey.hidden.values())], axis=0)
    if not tissue.size or tissue.mean() < 0.5:
        return False
    picture = survey.picture[survey.place(box, survey.picture.shape)]
    return bool(is_stained(picture, survey.facts.glass_rgb).mean() > 0.6)
