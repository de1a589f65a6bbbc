"""The colours of every output: Okabe and Ito's palette, then three of Paul Tol's. Both are for colour-blind readers."""

import colorsys

import cv2
import numpy as np

from wsi_engine.common.arrays import Rgb
from wsi_engine.model import Card
from wsi_engine.model.card import Head
from wsi_engine.summary import ModelSummary

ARTEFACT_COLOURS: dict[str, Rgb] = {
    "ink": (120, 120, 120),
    "out_of_focus": (51, 34, 136),
    "folded": (136, 34, 85),
    "bubble": (17, 119, 51),
}
UNREADABLE: Rgb = (0, 0, 0)
OUTSIDE_ROI: Rgb = (226, 229, 233)
OUTLINE: Rgb = (25, 25, 25)
ANALYSED: Rgb = (86, 180, 233)
_PERCENTS = np.linspace(0, 255, 101).round().astype(np.uint8)
RAMP = cv2.applyColorMap(_PERCENTS, cv2.COLORMAP_VIRIDIS).reshape(-1, 3)[:, ::-1].astype(np.uint8)
"""A colour for each whole percent of a range. The report reads a number back from its colour."""
_FIRST_HEALTHY: Rgb = (0, 158, 115)
_FROM_MOST_SEVERE: tuple[Rgb, ...] = (
    (213, 94, 0),
    (240, 228, 66),
    (0, 114, 178),
    (204, 121, 167),
    (86, 180, 233),
    (51, 34, 136),
    (136, 34, 85),
    (230, 159, 0),
    (153, 153, 51),
)


def class_colours(model: Card | ModelSummary | Head) -> dict[str, Rgb]:
    """A colour for each class, in the model's order. Past ten classes the palette runs out, and hues are spread."""
    last = len(model.classes) - 1
    return {name: _colour(last - index) if index else _FIRST_HEALTHY for index, name in enumerate(model.classes)}


def channel_colours(card: Card) -> dict[str, Rgb]:
    """For a viewer of the heatmap's channels. No value is given the green of healthy tissue."""
    return class_colours(card) | {name: _colour(index) for index, name in enumerate(card.values)}


def _colour(rank: int) -> Rgb:
    if rank < len(_FROM_MOST_SEVERE):
        return _FROM_MOST_SEVERE[rank]
    red, green, blue = colorsys.hsv_to_rgb(rank * 0.382 % 1, 0.7, 0.45 + 0.2 * (rank % 3))
    return round(red * 255), round(green * 255), round(blue * 255)


def to_hex(colour: Rgb) -> str:
    return "#{:02x}{:02x}{:02x}".format(*colour)
