"""Drawn tissue, on which two forms of one model are compared where there is no slide."""

import cv2
import numpy as np

from wsi_engine.common.arrays import Floats, Pixels
from wsi_engine.model.card import Card
from wsi_engine.stain.spec import EOSIN, HAEMATOXYLIN

_MAX_TILES = 12
_MAX_PX = 8 * 1024 * 1024
_DYES = np.array([HAEMATOXYLIN, EOSIN], np.float32)


def drawn_tiles(card: Card) -> list[Pixels]:
    return draw_tiles(card.tile_px, card.mpp)


def draw_tiles(size: tuple[int, int], mpp: float) -> list[Pixels]:
    """Twelve tiles of this width and height, or fewer if they are large.

    They show nuclei in stroma with holes, from sparse to crowded, so that a model is neither idle nor certain on all.
    """
    rng = np.random.default_rng(0)
    count = np.clip(_MAX_PX // (size[0] * size[1]), 3, _MAX_TILES)

    def field(grain_um: float) -> Floats:
        cells = [min(side, 2 + int(side * mpp / grain_um)) for side in reversed(size)]
        return np.asarray(cv2.resize(rng.standard_normal(cells, np.float32), size, interpolation=cv2.INTER_CUBIC))

    def draw(crowding: float) -> Pixels:
        tissue = np.clip(4 * field(50) + rng.uniform(-1, 8), 0, 1)
        nuclei = np.clip(4 * (field(rng.uniform(3, 7)) + field(40) / 2 + crowding), 0, 1)
        haematoxylin = 0.1 + nuclei * (rng.uniform(0.7, 1.4) + field(1) / 5)
        eosin = rng.uniform(0.2, 0.7) * (1 + field(8) / 3 + field(1.5) / 4)
        density = (np.dstack([haematoxylin, eosin]).clip(0) * tissue[..., None]) @ _DYES
        return np.asarray(245 * np.exp(-density), np.uint8)

    return [draw(crowding) for crowding in np.linspace(-2.5, 0.3, count)]
