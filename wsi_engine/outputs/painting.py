"""Drawing results over a picture of the slide."""

from typing import Any, cast

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from wsi_engine.analysis import Analysis
from wsi_engine.arrays import Mask, Pixels, Rgb
from wsi_engine.outputs.colours import INK, UNREADABLE, class_colours

_LESION_OPACITY = 0.5
_HEALTHY_OPACITY = 0.14
_HATCH_PX = 8


def mask_on(mask: Mask, picture: Pixels) -> NDArray[np.uint8]:
    """A mask of the slide at the picture's size, as 0 and 255. Even one of its pixels stays in sight."""
    size = picture.shape[1::-1]
    if mask.shape[0] > picture.shape[0]:
        return np.where(cv2.resize(mask.view(np.uint8) * 255, size, interpolation=cv2.INTER_AREA), 255, 0).astype(
            np.uint8
        )
    return cast(
        NDArray[np.uint8], cv2.threshold(cv2.resize(mask.view(np.uint8) * 255, size), 127, 255, cv2.THRESH_BINARY)[1]
    )


def cells_on(analysis: Analysis, values: NDArray[Any], picture: Pixels) -> NDArray[Any]:
    """Spread a value for each heatmap cell over the pixels of the picture."""
    columns, rows = (
        np.searchsorted(edges, (np.arange(count) + 0.5) * edges[-1] / count, side="right") - 1
        for edges, count in zip(analysis.heatmap.grid.cell_edges(), picture.shape[1::-1], strict=True)
    )
    return np.asarray(values.take(columns, axis=1).take(rows, axis=0))


def paint_classes(analysis: Analysis, picture: Pixels) -> Pixels:
    """Tint the analysed tissue with each cell's class: faintly where healthy, so that what was left out shows."""
    classes, card = analysis.heatmap.cell_classes(), analysis.card
    opacity = np.where(classes >= card.first_lesion, _LESION_OPACITY, _HEALTHY_OPACITY * (classes >= 0))[..., None]
    colours = np.array(list(class_colours(card).values()))[classes]
    kept = cells_on(analysis, np.rint((1 - opacity) * np.full(3, 255)).astype(np.uint8), picture)
    added = cells_on(analysis, np.rint(colours * opacity).astype(np.uint8), picture)
    tinted = cv2.add(cv2.multiply(picture, kept, scale=1 / 255), added)
    return cast(Pixels, cv2.copyTo(tinted, mask_on(analysis.analysed, picture), picture.copy()))


def paint_left_out(analysis: Analysis, picture: Pixels) -> None:
    """Hatch ink and unreadable areas, in place."""
    for mask, colour in ((analysis.survey.ink, INK), (analysis.unreadable, UNREADABLE)):
        if mask.any():
            hatch(picture, mask_on(mask, picture), colour)


def hatch(picture: Pixels, mask: NDArray[np.uint8], colour: Rgb) -> None:
    rows, columns = np.nonzero(mask)
    stripes = (rows + columns) % _HATCH_PX < _HATCH_PX // 2
    picture[rows, columns] = np.where(stripes[:, None], colour, 255)
    cv2.drawContours(picture, cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0], -1, colour)


def paint_outlines(analysis: Analysis, picture: Pixels) -> None:
    """Outline each region in place: boldly if it counts towards the label, and the most severe on top."""
    bounds, colours = analysis.heatmap.grid.frame.bounds, class_colours(analysis.card)
    scale = np.array(picture.shape[1::-1]) / (bounds.width, bounds.height)
    for region, outline in zip(analysis.summary.regions[::-1], analysis.outlines[::-1], strict=True):
        rings = [
            np.rint(shapely.get_coordinates(ring) * scale).astype(np.int32)
            for ring in shapely.get_rings(shapely.get_parts(outline))
        ]
        if region.counts:
            cv2.polylines(picture, rings, True, (30, 30, 30), 4)
        cv2.polylines(picture, rings, True, colours[region.label], 2 if region.counts else 1)
