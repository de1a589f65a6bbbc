"""The areas that a slide's annotations, or its mask, give to each label."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import shapely
from PIL import Image
from shapely.geometry.base import BaseGeometry

from wsi_engine.errors import UsageError, explain
from wsi_engine.geometry.grid import Box
from wsi_engine.model import Card
from wsi_engine.slide.annotations import Annotation, in_slide_pixels, read_annotations
from wsi_training.data.labels import Vocabulary

_UNLABELLED = 255


def labelled_areas(path: Path, card: Card, bounds: Box | None = None) -> dict[str, BaseGeometry]:
    """Areas that do not overlap, in slide pixels. Where annotations do, a person's wins, and then the more severe.

    Unclassified annotations are passed over. Classes that end in `*`, which QuPath ignores, are cut out of the rest.
    The slide's `bounds` place ASAP's outlines.
    """
    vocabulary = Vocabulary(card.classes, card.carcinoma_classes)
    drawn, ignored, unknown = defaultdict(list), [], set()
    for annotation in _read_mask(path, card) if path.suffix.lower() == ".png" else read_annotations(path):
        if annotation.label is None:
            continue
        outline = in_slide_pixels(annotation.outline, bounds) if annotation.on_canvas and bounds else annotation.outline
        if label := vocabulary.find(annotation.label):
            drawn[annotation.by_engine, label].append(outline)
        elif annotation.label.endswith("*"):
            ignored.append(outline)
        else:
            unknown.add(repr(annotation.label))
    if unknown or not drawn:
        cause = f"unknown classes: {', '.join(sorted(unknown))}" if unknown else "no annotation has a class"
        raise UsageError(f"{path}: {cause}. In QuPath, classify each as one of: {', '.join(vocabulary.meanings)}.")
    areas: dict[str, BaseGeometry] = {}
    taken = shapely.union_all(ignored)
    severity = {label: min(map(card.classes.index, classes)) for label, classes in vocabulary.meanings.items()}
    for by_engine, label in sorted(drawn, key=lambda key: (key[0], -severity[key[1]])):
        whole = shapely.union_all(drawn[by_engine, label])
        areas[label] = shapely.union_all([areas.get(label), whole.difference(taken)])
        taken = taken.union(whole)
    return dict(sorted(areas.items(), key=lambda item: -severity[item[0]]))


def _read_mask(path: Path, card: Card) -> list[Annotation]:
    """A pixel's value is the index of its class on the card, or 255 for none."""
    try:
        with Image.open(path) as image:
            mask = np.asarray(image)
    except (OSError, Image.DecompressionBombError) as error:
        raise UsageError(f"{path}: {explain(error)}. Give a PNG mask, or outlines as GeoJSON.") from error
    if mask.ndim != 2 or not np.isin(mask, [*range(len(card.classes)), _UNLABELLED]).all():
        codes = ", ".join(f"{index} for {name}" for index, name in enumerate(card.classes))
        raise UsageError(
            f"{path}: is not a mask of classes. Save one channel, with {codes}, and {_UNLABELLED} for none."
        )
    annotations = []
    for index, name in enumerate(card.classes):
        rows, edges = np.nonzero(np.diff(mask == index, axis=1, prepend=False, append=False))
        if len(rows):
            runs = shapely.box(edges[::2], rows[::2], edges[1::2], rows[::2] + 1)
            annotations.append(Annotation(shapely.union_all(runs), name))
    return annotations
