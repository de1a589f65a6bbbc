"""What the page is told of a slide, and what becomes of the decisions that it sends. This module knows no HTTP."""

from pathlib import Path
from typing import Annotated, Any

import shapely
from pydantic import BaseModel, Field, FiniteFloat
from shapely.geometry.base import BaseGeometry

from wsi_engine.errors import UsageError
from wsi_engine.outputs import words
from wsi_engine.outputs.colours import class_colours, to_hex
from wsi_engine.outputs.decisions import add_decision, read_decisions, read_review, region_outlines, remove_decision
from wsi_engine.summary import Summary


class Change(BaseModel):
    """Gives a class to a region, an earlier decision or a new outline. Without a class, it undoes the decision."""

    key: str
    """Of the result that the page shows."""
    label: str | None = None
    region: int | None = None
    decision: str | None = None
    outline: Annotated[list[tuple[FiniteFloat, FiniteFloat]], Field(min_length=3, max_length=20_000)] | None = None


def describe(folder: Path) -> dict[str, Any]:
    """The findings are the regions, worst first, and then the decisions that are not of a region."""
    summary, review = Summary.read(folder), read_review(folder)
    outlines, by_region = region_outlines(folder, summary), review.by_region if review else {}
    decisions = read_decisions(folder, summary)
    of_regions = {each.id for number, each in by_region.items() if each.outline.equals(outlines[number])}
    findings = [
        {
            "region": region.id,
            "label": region.label,
            "title": f"region {region.id}, {words.class_name(region.label)}, {words.area(region.area_mm2)} mm²",
            "decision": by_region[region.id].id if region.id in by_region else None,
        }
        | _place(outlines[region.id])
        for region in words.worst_first(summary)
    ]
    findings += [
        {"title": "your outline", "decision": each.id} | _place(each.outline)
        for each in decisions
        if each.id not in of_regions
    ]
    model = summary.model
    return {
        "key": summary.key,
        "classes": [
            {"label": label, "name": words.class_name(label), "colour": to_hex(colour)}
            for label, colour in class_colours(model).items()
        ],
        "findings": findings,
        "decisions": {each.id: {"label": each.label, "kind": each.kind} for each in decisions},
        "outcome": review and review.sentence,
    }


def _place(outline: BaseGeometry) -> dict[str, Any]:
    """In slide pixels: its bounds, and its path in SVG's notation."""
    rings = (shapely.get_coordinates(ring)[:-1] for ring in shapely.get_rings(shapely.get_parts(outline)))
    return {
        "box": outline.bounds,
        "path": "".join("M" + " ".join(f"{x:.0f} {y:.0f}" for x, y in ring) + "Z" for ring in rings),
    }


def apply(folder: Path, change: Change) -> None:
    summary, label = Summary.read(folder), change.label
    if change.key != summary.key or summary.geometry is None:
        raise UsageError("A later run has replaced this result. Reload the page.")
    if label is None:
        remove_decision(folder, str(change.decision))
        return
    if label not in summary.model.classes:
        raise UsageError(f"The model has no class {label!r}.")
    kind, outline = "added", None
    if change.outline:
        left, top, right, bottom = summary.geometry.bounds_px
        drawn = shapely.make_valid(shapely.Polygon(change.outline), method="structure", keep_collapsed=False)
        # On a grid, which leaves no lines, and no slivers that QuPath's rounding could make invalid.
        parts = shapely.get_parts(
            shapely.intersection(drawn, shapely.box(0, 0, right - left, bottom - top), grid_size=1)
        )
        outline = shapely.union_all([part for part in parts if part.area])
    elif region := next((each for each in summary.regions if each.id == change.region), None):
        outline = region_outlines(folder, summary)[region.id]
        kind = (
            "confirmed"
            if label == region.label
            else "dismissed"
            if label == summary.model.classes[0]
            else "reclassified"
        )
    else:
        outline = next((each.outline for each in read_decisions(folder, summary) if each.id == change.decision), None)
    if outline is None or not outline.area:
        raise UsageError("That outlines no part of the slide. Draw it again.")
    add_decision(folder, summary, outline, label, kind)
