"""Drawn tissue, on which two forms of one model are compared where there is no slide."""

import cv2
import numpy as np

from wsi_engine.common.arrays import Floats, Pixels
from wsi_engine.model.card import Card
from wsi_engine.stain.spec import EOSIN, HAEMATOXYLIN

_DRAWN = 12
_DYES = np.array([HAEMATOXYLIN, EOSIN], np.float32)


def drawn_tiles(card: Card) -> list[Pixels]:
    """Nuclei in stroma with holes, from sparse to crowded, so that a model is neither idle nor certain on all."""
    rng = np.random.default_rng(0)
    size = (card.tile_width_px, card.tile_height_px)

    def field(grain_um: float) -> Floats:
        cells = [min(side, 2 + int(side * card.mpp / grain_um)) for side in reversed(size)]
        return np.asarray(cv2.resize(rng.standard_normal(cells, np.float32), size, interpolation=cv2.INTER_CUBIC))

    def draw(crowding: float) -> Pixels:
        tissue = np.clip(4 * field(50) + rng.uniform(-1, 8), 0, 1)
        nuclei = np.clip(4 * (field(rng.uniform(3, 7)) + field(40) / 2 + crowding), 0, 1)
        haematoxylin = 0.1 + nuclei * (rng.uniform(0.7, 1.4) + field(1) / 5)
        eosin = rng.uniform(0.2, 0.7) * (1 + field(8) / 3 + field(1.5) / 4)
        density = (np.dstack([haematoxylin, eosin]).clip(0) * tissue[..., None]) @ _DYES
        return np.asarray(245 * np.exp(-density), np.uint8)

    return [draw(crowding) for crowding in np.linspace(-2.5, 0.3, _DRAWN)]
