"""Folds: bands where the section lies double."""

from collections.abc import Iterator
from typing import cast

import cv2
import numpy as np

from wsi_engine.common.arrays import Pixels, Rgb
from wsi_engine.tissue.shapes import Plane, grown, opened, pieces, plane_of, span_px, within

_STEP_UM = 16
_NARROWEST_UM = 48
_REACHES_UM = (500, 1300)
_LEAST_LENGTH_UM = 1000
"""A shorter band is as likely to be a duct."""
_DENSITY_LEVELS = 80
"""An optical density of 1, in a plane of bytes."""
_SOLID = 0.15 * _DENSITY_LEVELS


def find_folds(overview: Pixels, mpp: float, tissue: Plane, glass_rgb: Rgb) -> Plane:
    """Long bands with about twice the stain of the tissue beside them, in the same colour.

    Epithelium and carcinoma are darker than their stroma too, but bluer.
    """
    step = max(1, round(_STEP_UM / mpp))
    mpp *= step
    image = cv2.medianBlur(np.ascontiguousarray(cv2.blur(overview, (step, step))[::step, ::step]), 3)
    table = np.log(np.array(glass_rgb) / np.arange(0.5, 256)[:, None]) * _DENSITY_LEVELS
    density = cast(Pixels, cv2.LUT(image, table.clip(0, 255).astype(np.uint8)[None]))
    narrowest = span_px(_NARROWEST_UM, mpp)
    folds = np.zeros(density.shape[:2], np.uint8)
    for dense in _denser_than_around(density, mpp):
        dense = opened(dense & tissue[::step, ::step], narrowest)
        for box, band in pieces(dense, narrowest * _LEAST_LENGTH_UM / mpp, margin_px=6):
            if _is_band(band, _LEAST_LENGTH_UM / mpp) and _is_doubled(density[box], band):
                folds[box] |= band
    fine = cv2.resize(grown(folds, 3), None, fx=step, fy=step, interpolation=cv2.INTER_NEAREST)
    return cast(Plane, fine)[: len(tissue), : tissue.shape[1]]


def _denser_than_around(density: Pixels, mpp: float) -> Iterator[Plane]:
    """For each reach: all such pixels, then only those of the same colour, for a fold may run into epithelium."""
    red, green, _ = cast(tuple[Plane, ...], cv2.split(density))
    # Clefts are smoothed and fat is passed over, or their pallor would be taken for the level of the tissue around.
    solid = [cast(Plane, cv2.medianBlur(each, 5)) for each in (red, green)]
    hollow = grown(within(solid[1], 0, _SOLID), 3)
    for reach_um in _REACHES_UM:
        red_around, around = (opened(each | hollow, span_px(reach_um, mpp)) for each in solid)
        dense = within(green, 3 * _SOLID) & plane_of(cv2.convertScaleAbs(green, alpha=1 / 1.7) > around)
        yield dense
        yield dense & plane_of(red.astype(np.uint16) * around < (red_around + (around // 6).astype(np.uint16)) * green)


def _is_band(band: Plane, least_px: float) -> bool:
    """Far longer than wide, of an even width, and straight or gently curved."""
    points = np.argwhere(band).astype(float)
    points -= points.mean(axis=0)
    across, along = (points @ np.linalg.eigh(points.T @ points)[1]).T
    length_px = np.ptp(along) + 1
    width_px = len(points) / length_px
    if length_px < max(least_px, 3 * width_px):
        return False
    # The pixels of a perfect band lie evenly across its width.
    scatter = np.std(across - np.polyval(np.polyfit(along, across, 3), along)) * 12**0.5
    return bool(scatter < 1.22 * width_px)


def _is_doubled(density: Pixels, band: Plane) -> bool:
    """Whether the stain steps up at once all along its sides. A bundle of muscle or collagen frays."""
    beside, edge = ~grown(band, 3) & within(density[..., 1], _SOLID), (band & grown(~band, 3)) > 0
    weighted = np.dstack([density, np.ones_like(band)])
    inner, outer = (
        cv2.boxFilter(weighted & part[..., None], cv2.CV_32F, (9, 9), normalize=False)[edge] for part in (band, beside)
    )
    has_side = outer[:, 3] >= 9
    if has_side.sum() < 0.4 * len(has_side) + 1:
        return False
    double, single = (sums[has_side, :3] / sums[has_side, 3:] + 1 for sums in (inner, outer))
    cosines = (double * single).sum(axis=1) / np.linalg.norm(double, axis=1) / np.linalg.norm(single, axis=1)
    least, usual = np.percentile(double[:, 1] / single[:, 1], [25, 50])
    return bool(least > 1.55 and usual > 1.7 and np.median(cosines) > np.cos(np.radians(4.5)))
