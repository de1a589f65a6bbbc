"""The areas that a slide's QuPath annotations give to each label."""

from collections import defaultdict
from pathlib import Path

import shapely

from wsi_engine.errors import UsageError
from wsi_engine.geometry.grid import Box
from wsi_engine.model import Card
from wsi_engine.slide.annotations import in_slide_pixels, read_annotations
from wsi_training.data.labels import Vocabulary


def labelled_areas(path: Path, card: Card, bounds: Box | None = None) -> dict[str, shapely.Geometry]:
    """Areas that do not overlap, in slide pixels. Where annotations do, the more severe label wins.

    Unclassified annotations are passed over. Classes that end in `*`, which QuPath ignores, are cut out of the rest.
    The slide's `bounds` place ASAP's outlines.
    """
    vocabulary = Vocabulary(card.classes, card.carcinoma_classes)
    drawn, ignored, unknown = defaultdict(list), [], set()
    for annotation in read_annotations(path):
        if annotation.label is None:
            continue
        outline = in_slide_pixels(annotation.outline, bounds) if annotation.on_canvas and bounds else annotation.outline
        if label := vocabulary.find(annotation.label):
            drawn[label].append(outline)
        elif annotation.label.endswith("*"):
            ignored.append(outline)
        else:
            unknown.add(repr(annotation.label))
    if unknown or not drawn:
        cause = f"unknown classes: {', '.join(sorted(unknown))}" if unknown else "no annotation has a class"
        raise UsageError(f"{path}: {cause}. In QuPath, classify each as one of: {', '.join(vocabulary.meanings)}.")
    areas: dict[str, shapely.Geometry] = {}
    taken = shapely.union_all(ignored)
    for label in sorted(drawn, key=lambda name: -min(map(card.classes.index, vocabulary.meanings[name]))):
        whole = shapely.union_all(drawn[label])
        areas[label], taken = whole.difference(taken), taken.union(whole)
    return areas
