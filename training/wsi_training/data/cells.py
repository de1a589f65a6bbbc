"""Labels for a map's cells, from labels of whole images or coarse outlines: nuclei say where such a label applies."""

from dataclasses import dataclass
from enum import IntEnum

import cv2
import numpy as np

from wsi_engine.common.arrays import Floats, Pixels
from wsi_engine.model import Card
from wsi_engine.slide.annotations import rasterise
from wsi_training.data.augment import DENSITY, nuclear_dye
from wsi_training.data.fields import Field
from wsi_training.data.labels import Vocabulary

REDUCTION = 4
"""Cell labels are kept for every fourth pixel of a field."""
_BLUR_UM = 16
_RICH, _POOR = 0.45, 0.12


class Role(IntEnum):
    """How a cell takes part in the loss."""

    IGNORED = 0
    SURE = 1
    """It has its label."""
    LIKELY = 2
    """It is rich in nuclei, in a lesion. The best-scoring of these have the label; the rest are POSSIBLE."""
    POSSIBLE = 3
    """It has its label or is normal."""
    HARD = 4
    """It is rich in nuclei, but need not be a lesion. The worst-scoring of these count more."""


@dataclass(frozen=True)
class CellLabels:
    """Arrays that span a field, at one in `REDUCTION` of its pixels."""

    labels: Pixels
    """Indices into the vocabulary, whose first label is normal."""
    roles: Pixels


def nuclear_richness(pixels: Pixels, mpp: float) -> Floats:
    """How densely nuclei lie, where 1 is the densest twentieth of this image."""
    dye = nuclear_dye(DENSITY[pixels])
    low, high = np.percentile(dye[::2, ::2], (15, 99))
    nuclei = (dye > low + 0.45 * (high - low)).astype(np.float32)
    size = [max(1, side // REDUCTION) for side in pixels.shape[1::-1]]
    blurred = cv2.GaussianBlur(
        cv2.resize(nuclei, size, interpolation=cv2.INTER_AREA), (0, 0), _BLUR_UM / mpp / REDUCTION
    )
    return np.asarray(blurred / max(float(np.percentile(blurred, 95)), 1e-3), np.float32)


def label_cells(field: Field, card: Card, exact: bool) -> CellLabels:
    """With `exact`, every pixel has the label that was drawn over it, whatever its nuclei."""
    meanings = Vocabulary(card.classes, card.carcinoma_classes).meanings
    names = list(meanings)
    richness = nuclear_richness(field.pixels, card.mpp / field.step)
    labels, roles = np.zeros((2, *richness.shape), np.uint8)
    areas = {field.label: np.ones(richness.shape, bool)}
    if field.outlines is not None:
        height, width = field.pixels.shape[:2]
        areas = {
            label: rasterise(outline, (width, height), richness.shape) for label, outline in field.outlines.items()
        }
    for label, inside in areas.items():
        labels[inside], roles[inside] = names.index(label), Role.SURE
        if card.classes[0] in meanings[label]:
            roles[inside & (richness > _RICH)] = Role.HARD
        elif not exact:
            roles[inside] = np.where(richness[inside] > _RICH, Role.LIKELY, Role.POSSIBLE)
        if not exact:
            poor = inside & (richness < _POOR)
            labels[poor], roles[poor] = 0, Role.SURE
    return CellLabels(labels, roles)
