"""`decisions.geojson`: what a person decided about a slide. No run writes it.

A decision is an outline with a class, in slide pixels. It names no region, since a rerun numbers them anew.
"""

import json
import logging
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import shapely
from filelock import FileLock
from shapely.errors import ShapelyError
from shapely.geometry import mapping, shape
from shapely.geometry.base import BaseGeometry

from wsi_engine.common.files import UNREADABLE, write_text
from wsi_engine.common.names import DECISIONS, REGIONS_GEOJSON, RESULTS_MARK, SUMMARY_FILE
from wsi_engine.errors import UsageError, explain
from wsi_engine.outputs.colours import class_colours
from wsi_engine.outputs.words import class_name
from wsi_engine.summary import Summary

_log = logging.getLogger(__name__)
_COVERED = 0.8
"""A decision holds for a region of which it covers this share."""


@dataclass(frozen=True)
class Decision:
    id: str
    outline: BaseGeometry
    label: str
    kind: str
    """One of confirmed, dismissed, reclassified and added."""


@dataclass(frozen=True)
class Review:
    """What a slide's decisions make of its present result."""

    label: str | None
    decisions: int
    regions: int
    by_region: dict[int, Decision]

    @property
    def sentence(self) -> str:
        decided = f", {len(self.by_region)} of {self.regions} regions decided" if self.regions else ""
        return f"After review: {class_name(self.label or 'no label')}{decided}"


def read_decisions(folder: Path, summary: Summary) -> list[Decision]:
    """The oldest first, without those that were made on another file of this name."""
    marks = set(_marks(summary))
    return [each for each, own, _ in _read(folder) if not (own and marks) or own & marks]


def add_decision(folder: Path, summary: Summary, outline: BaseGeometry, label: str, kind: str) -> None:
    """It replaces an earlier decision on the same outline."""
    properties = {
        "objectType": "annotation",
        "name": kind,
        "classification": {"name": label, "color": class_colours(summary.model)[label]},
        "metadata": {
            "decision": kind,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "model": summary.model.name,
            "slide": " ".join(_marks(summary)),
        },
    }
    feature = {"type": "Feature", "id": str(uuid.uuid4()), "geometry": mapping(outline), "properties": properties}
    with _lock(folder):
        _write(folder, [*(old for each, _, old in _read(folder) if not each.outline.equals(outline)), feature])


def remove_decision(folder: Path, decision_id: str) -> None:
    with _lock(folder):
        _write(folder, [feature for each, _, feature in _read(folder) if each.id != decision_id])


def region_outlines(folder: Path, summary: Summary) -> dict[int, BaseGeometry]:
    """By the regions' ids."""
    features = json.loads((folder / REGIONS_GEOJSON).read_bytes())["features"] if summary.regions else []
    return {region.id: shape(each["geometry"]) for region, each in zip(summary.regions, features, strict=True)}


def read_review(folder: Path) -> Review | None:
    """None where nothing was decided. A damaged file must not end a run that lists its slide, so it is only logged."""
    try:
        stats = [(folder / name).stat() for name in (DECISIONS, SUMMARY_FILE)]
        return _review(folder, tuple((stat.st_mtime_ns, stat.st_ino, stat.st_size) for stat in stats))
    except FileNotFoundError:
        return None
    except UNREADABLE as error:
        _log.warning("The decisions on %s are not shown: %s", folder.name, explain(error))
        return None


@lru_cache(maxsize=1024)
def _review(folder: Path, _version: object) -> Review | None:
    summary = Summary.read(folder)
    # A slide-level head has no regions, so decisions on another model's say nothing of its label.
    if summary.model.head or not (decisions := read_decisions(folder, summary)):
        return None
    tree, by_region = shapely.STRtree([each.outline for each in decisions]), {}
    for number, outline in region_outlines(folder, summary).items():
        for at in sorted(tree.query(outline)):  # the latest wins
            if decisions[at].outline.intersection(outline).area >= _COVERED * outline.area:
                by_region[number] = decisions[at]
    return Review(_label(summary, decisions, by_region), len(decisions), len(summary.regions), by_region)


def _label(summary: Summary, decisions: list[Decision], by_region: dict[int, Decision]) -> str | None:
    """The most severe class among the decisions, and the regions that nobody has decided on."""
    model = summary.model
    grave = model.alarming
    labels = {each.label for each in decisions} & set(model.lesion_classes)
    # A carcinoma too small to count beside a larger one might have counted alone.
    outranked = set(grave) & set(model.classes[: model.classes.index(summary.label) + 1] if summary.label else ())
    labels |= {
        each.label for each in summary.regions if each.id not in by_region and (each.counts or each.label in outranked)
    }
    if summary.label is None:  # a slide that was not read whole cannot be cleared
        return max(labels & set(grave), key=model.classes.index, default=None)
    healthy = model.classes[0] if summary.label in model.lesion_classes else summary.label
    return max(labels, key=model.classes.index, default=healthy)


def _marks(summary: Summary) -> list[str]:
    """Either tells the slide's file from another: a copy keeps the first, and a Zarr on the web the second."""
    return [summary.file.fingerprint, summary.file.status] if summary.file else []


def _read(folder: Path) -> list[tuple[Decision, set[str], dict[str, Any]]]:
    """Each decision with the marks of its slide, and the feature as it is stored."""
    path, found = folder / DECISIONS, []
    try:
        for at, feature in enumerate(json.loads(path.read_bytes())["features"] if path.exists() else ()):
            facts = feature["properties"].get("metadata", {})
            outline = shapely.make_valid(shape(feature["geometry"]), method="structure", keep_collapsed=False)
            label = feature["properties"]["classification"]["name"]
            decision = Decision(str(feature.get("id", at)), outline, str(label), str(facts.get("decision", "added")))
            found.append((decision, set(facts.get("slide", "").split()), feature))
    except (*UNREADABLE, TypeError, AttributeError, ShapelyError) as error:
        raise UsageError(f"{path}: cannot be read ({explain(error)}). Correct it, or move it away.") from error
    return found


def _write(folder: Path, features: list[dict[str, Any]]) -> None:
    write_text(folder / DECISIONS, json.dumps({"type": "FeatureCollection", "features": features}) + "\n")


def _lock(folder: Path) -> Any:
    return FileLock(folder.parent / RESULTS_MARK / "decisions.lock")
