"""Bubbles: air under the coverslip, known by its rim."""

from typing import cast

import cv2
import numpy as np

from wsi_engine.common.arrays import Floats, Pixels
from wsi_engine.tissue.shapes import Plane, closed, grown, mean, minus, pieces, span_px, within

_RIM_UM = 140
_LEAST_WIDTH_UM = 320
"""A smaller ring is as likely to be a gland, and hides too little to matter."""
_SECTORS = 24


def find_bubbles(overview: Pixels, mpp: float) -> Plane:
    """The insides of dark, grey lines that follow an ellipse. The lining of a duct is coloured, and less even."""
    red, green, blue = cast(tuple[Plane, ...], cv2.split(overview))
    value = np.maximum(np.maximum(red, green), blue)
    around = closed(value, span_px(_RIM_UM, mpp))
    chroma = value - np.minimum(np.minimum(red, green), blue)
    # Stain adds colour as it darkens, and a rim takes colour away.
    usual = mean(chroma, span_px(2 * _RIM_UM, mpp))
    rims = within(minus(minus(around, value), around // 3), 1) & within(minus(usual - usual // 4 + 6, chroma), 1)
    bubbles, least_px = np.zeros_like(value), _LEAST_WIDTH_UM / mpp
    for box, rim in pieces(closed(rims, 3), max(20, 3 * least_px), margin_px=3):
        points = np.argwhere(rim)[:, ::-1] + (box[1].start, box[0].start)
        if ellipse := _ellipse_along(points.astype(np.float32), least_px):
            cv2.ellipse(bubbles, ellipse, (255,), cv2.FILLED)
            bubbles[box] |= grown(rim, 7)
    return bubbles


def _ellipse_along(points: Floats, least_px: float) -> cv2.typing.RotatedRect | None:
    """The ellipse that these (x, y) points trace for at least half of its way, if they do."""
    kept = points = points[:: len(points) // 2000 + 1]
    for _ in range(3):  # dust and nuclei that touch the rim are dropped from the fit
        centre, axes, degrees = ellipse = cv2.fitEllipseDirect(kept)
        if not least_px <= min(axes) <= max(axes) <= 2.5 * min(axes):
            return None
        turned = ((points - centre) @ (1, 1j)) * np.exp(-1j * np.radians(degrees))
        on_circle = 2 * (turned.real / axes[0] + 1j * turned.imag / axes[1])
        errors = np.abs(np.abs(on_circle) - 1)
        kept = points[errors <= np.percentile(errors, 85)]
    near = errors < 0.04 + 3 / min(axes)
    sectors = np.unique((np.angle(on_circle[near]) / (2 * np.pi) * _SECTORS) // 1)
    return ellipse if near.mean() > 0.7 and len(sectors) >= _SECTORS / 2 else None
