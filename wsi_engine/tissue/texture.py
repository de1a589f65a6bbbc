"""The texture of tissue, measured cell by cell, and what it tells of focus and of pen in the colours of H&E."""

from dataclasses import dataclass
from itertools import pairwise
from typing import cast

import cv2
import numpy as np

from wsi_engine.common.arrays import Floats, Mask, Pixels, Rgb
from wsi_engine.tissue.shapes import Plane, closed, grown, opened, pieces, plane_of, touching

CELL_PX = 6
"""The side of a cell, in pixels of the overview."""
TEXTURE_MPP = 2.0
"""The scale, in um a pixel, at which the limits below were measured on real scans and photographs."""
_LEAST_DEPTH = 0.08
_NOISE = 0.0015
_LEAST_CELLS = 18
_LEAST_FLAT_CELLS = 45
"""A vessel full of serum is flat too, but seldom this large."""
_VEILS = ((0.65, 0.03, 0.2, 12), (0.5, 1, 0.2, 25), (0.65, 1, 0.2, 45), (0.8, 0.075, 0.17, 45), (0.88, 0.045, 0.15, 45))
"""From thick pen to thin: the most light and contrast under it, the least step at its edge, and the fewest cells."""


@dataclass(frozen=True)
class Texture:
    """A number for each cell, as a share of the glass's brightness. It is NaN where the cell was not looked at."""

    depth: Floats
    """How much darker than glass it is."""
    light: Floats
    """Its brightest pixel, in the colour that gets through least."""
    tint: Floats
    """How much more gets through of the colour that does so most."""
    fine: Floats
    """The contrast of things as small as nuclei."""
    medium: Floats
    coarse: Floats


def measure_texture(pixels: Pixels, side_px: int, glass_rgb: Rgb) -> Floats:
    """The fields of `Texture` as (field, rows, columns), for cells of this side."""
    green = pixels[..., 1].astype(np.float32) / glass_rgb[1]
    bands = [cv2.GaussianBlur(green, (0, 0), 0.7), cv2.GaussianBlur(green, (9, 9), 1.4)]
    bands += [cv2.blur(cv2.blur(bands[1], (side, side)), (side, side)) for side in (9, 27)]
    contrasts = [cell_means(cv2.absdiff(*pair), side_px) for pair in pairwise(bands)]
    brightest = cv2.dilate(pixels, np.ones((side_px, side_px), np.uint8), anchor=(0, 0))[::side_px, ::side_px]
    light = brightest / np.array(glass_rgb, np.float32)
    return np.stack([1 - cell_means(green, side_px), light.min(axis=2), np.ptp(light, axis=2), *contrasts])


def cell_means(plane: cv2.typing.MatLike, side_px: int) -> Floats:
    """The last cells of each row and column may be cut short."""
    whole = cv2.copyMakeBorder(plane, 0, -len(plane) % side_px, 0, -plane.shape[1] % side_px, cv2.BORDER_REFLECT)
    rows = whole.reshape(-1, side_px, whole.shape[1]).sum(axis=1, dtype=np.uint16 if plane.dtype == np.uint8 else None)
    return cast(
        Floats, rows.reshape(len(rows), -1, side_px).astype(np.float32) @ np.full(side_px, side_px**-2, np.float32)
    )


def softness(overview: Pixels, glass_rgb: Rgb) -> Floats:
    """Two hints from the overview, as (2, rows, columns): low where tissue may be blurred, and where it may be veiled.

    They depend on how the pyramid was made, so they only rank the places of one slide.
    """
    green = np.ascontiguousarray(overview[..., 1])
    smooth = cv2.GaussianBlur(green, (3, 3), 0)
    fine, medium = (cell_means(cv2.absdiff(smooth, other), CELL_PX) for other in (green, cv2.blur(smooth, (7, 7))))
    depth = (glass_rgb[1] - cell_means(green, CELL_PX)) / glass_rgb[1]
    hints = np.where(depth > _LEAST_DEPTH, [fine / (medium + 0.1), fine / np.maximum(depth, _LEAST_DEPTH) ** 2], np.inf)
    return np.stack([cv2.blur(np.minimum(hint, 1e4).astype(np.float32), (3, 3)) for hint in hints])


def find_blur(texture: Texture, stained: Mask) -> Plane:
    """Cells that have lost their finest detail but not the coarser, or that have lost all of it."""
    depth, fine, medium, coarse = texture.depth, texture.fine, texture.medium, texture.coarse

    def soft(slack: float) -> Plane:
        lost = (fine < 0.32 * slack * medium) & (fine < 0.032 * slack * depth)
        # Noise passes for fine detail where little else is left, so the next coarser pair is compared too.
        lost |= (medium < 0.5 * slack * coarse) & (fine < 0.014 * slack * depth)
        return plane_of(lost & (medium > _NOISE) & stained & (depth > _LEAST_DEPTH))

    flat = plane_of((fine < 0.008 * depth) & stained & (depth > 0.22))
    seeds = _large(opened(closed(soft(1), 3) & soft(1.25), 3), _LEAST_CELLS) | _large(
        opened(flat, 3), _LEAST_FLAT_CELLS
    )
    return touching(opened(closed(soft(1.25) | flat, 3), 3), seeds)


def find_veil(texture: Texture, white: float) -> Plane:
    """Cells under pen, whatever its hue. `white` is the lightest that the image gets.

    Even dense carcinoma has clefts that let nearly all light through, and much contrast for its darkness.
    """
    light = cast(
        Floats, cv2.morphologyEx(np.nan_to_num(texture.light, nan=1) / white, cv2.MORPH_CLOSE, np.ones((3, 3)))
    )
    contrast = texture.fine / np.maximum(np.maximum(texture.depth, 1 - light), _LEAST_DEPTH)
    opaque = _large(opened(plane_of((light < 0.35) | (light < 0.62) & (contrast < 0.011)), 3), _LEAST_CELLS)
    veil = touching(opened(plane_of(light < 0.55), 3) | opaque, opaque)
    is_shade = (light > 0.65) & (texture.tint < 0.07)  # a little less light, of no colour, hides nothing
    for most_light, most_contrast, least_step, least_cells in _VEILS:
        dimmed = opened(closed(plane_of((light < most_light) & (contrast < most_contrast)), 3), 3)
        for box, piece in pieces(dimmed, least_cells, margin_px=3):
            if is_shade[box][piece > 0].mean() > 0.5:
                continue
            # Any fragment of tissue ends at once where it lies on glass.
            around = texture.depth[box][(grown(piece, 5) & ~grown(piece, 3)) > 0]
            on_glass = np.count_nonzero(around > _LEAST_DEPTH) < 0.3 * around.size
            is_flat = np.median(contrast[box][piece > 0]) < 0.012
            if _is_stroke(light[box], piece, 0.35 if on_glass and not is_flat else least_step):
                veil[box] |= piece
    return veil


def without_blur(veil: Plane, texture: Texture, stained: Mask) -> Plane:
    """Dark tissue that is far out of focus passes for a veil. But it keeps its colour and its coarsest shapes."""
    pen = veil.copy()
    for box, piece in pieces(veil, _LEAST_CELLS, margin_px=1):
        core = (piece & ~grown(~piece, 5)) > 0
        fine, medium = texture.fine[box], texture.medium[box]
        # Pen dims detail of every size alike, and blur takes the finer first.
        is_soft = (medium < 0.65 * texture.coarse[box]) | (fine < 0.32 * medium) & (medium > 4 * _NOISE)
        is_soft &= (texture.light[box] > 0.3) & stained[box]
        if core.any() and is_soft[core].mean() > 0.6:
            pen[box] &= ~piece
    return pen


def showing_through(pen: Plane, texture: Texture) -> Plane:
    """The cells under pen in which something can be seen, as nothing can on bare glass."""
    return pen & grown(opened(pen & ~grown(~pen, 5) & plane_of(texture.medium > _NOISE * 1.4), 3), 5)


def _is_stroke(light: Floats, piece: Plane, least_step: float) -> bool:
    """Dense tissue can be as dim as thin pen. But pen ends at once, and dims the lightest places all alike."""
    core, outside = piece & ~grown(~piece, 3), grown(piece, 5) & ~grown(piece, 3)
    if not (outside.any() and core.any()):
        return False
    step = np.percentile(light[outside > 0], 25) - np.median(light[(piece & grown(~piece, 5)) > 0])
    usual, lightest = np.percentile(light[core > 0], [25, 95])
    return bool(step > least_step and lightest - usual < 0.4 * step)


def _large(plane: Plane, least_cells: int) -> Plane:
    _, labels, stats, _ = cv2.connectedComponentsWithStats(plane)
    return plane & plane_of((stats[:, cv2.CC_STAT_AREA] >= least_cells).take(np.asarray(labels, np.int32)))
