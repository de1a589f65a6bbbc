"""The colours of every output, from Okabe and Ito's palette, which colour-blind readers can tell apart."""

import colorsys

from wsi_engine.arrays import Rgb
from wsi_engine.model import Card

INK: Rgb = (120, 120, 120)
UNREADABLE: Rgb = (0, 0, 0)
_FIRST_HEALTHY: Rgb = (0, 158, 115)
_FROM_MOST_SEVERE: tuple[Rgb, ...] = (
    (213, 94, 0),
    (240, 228, 66),
    (0, 114, 178),
    (204, 121, 167),
    (86, 180, 233),
    (230, 159, 0),
)


def class_colours(card: Card) -> dict[str, Rgb]:
    """A colour for each class, in the card's order. Past seven classes the palette runs out, and hues are spread."""
    last = len(card.classes) - 1
    return {name: _colour(last - index) if index else _FIRST_HEALTHY for index, name in enumerate(card.classes)}


def _colour(rank: int) -> Rgb:
    if rank < len(_FROM_MOST_SEVERE):
        return _FROM_MOST_SEVERE[rank]
    red, green, blue = colorsys.hsv_to_rgb(rank * 0.382 % 1, 0.7, 0.45 + 0.2 * (rank % 3))
    return round(red * 255), round(green * 255), round(blue * 255)


def to_hex(colour: Rgb) -> str:
    return "#{:02x}{:02x}{:02x}".format(*colour)
