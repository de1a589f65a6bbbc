"""The layers of the report's viewer, all placed in the pixels of the slide's picture.

The heatmap travels as a pixel a cell and the browser enlarges it, which keeps the page small and quick to write.
"""

import io
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from shapely.geometry.base import BaseGeometry

from wsi_engine.analysis.record import Analysis
from wsi_engine.common.arrays import Mask, Pixels
from wsi_engine.outputs.pages.rendering import data_uri
from wsi_engine.outputs.painting import LeftOut, cells_on, class_tints, left_out, mask_on, outlined, rings, to_jpeg
from wsi_engine.outputs.words import shown_classes
from wsi_engine.summary import RegionSummary

_MAX_OUTLINES = 2000
_RAMP_STEPS = 101
"""A colour for each whole percent; the page reads a probability back from its colour."""


@dataclass(frozen=True)
class Outline:
    region: RegionSummary
    path: str
    """In SVG's notation."""
    corner: tuple[float, float]
    """Where its number stands."""


@dataclass(frozen=True)
class Layers:
    """Pictures are data URIs."""

    width: int
    height: int
    um_per_px: float
    slide_scale: tuple[float, float]
    """The picture's pixels in one of the slide's."""
    picture: str
    analysed: str
    cells_extent: tuple[float, float]
    """The last cells reach past the picture's edge."""
    classes: str
    probabilities: dict[str, str]
    ramp: list[list[int]]
    left_out: list[tuple[LeftOut, str]]
    outlines: list[Outline]


def make_layers(analysis: Analysis) -> Layers:
    picture, heatmap, card = analysis.survey.picture, analysis.heatmap, analysis.card
    (height, width), frame = picture.shape[:2], heatmap.grid.frame
    um_per_px = frame.bounds.width * frame.mpp_x / width
    scale = (width / frame.bounds.width, height / frame.bounds.height)
    rows, columns = heatmap.shares.shape
    extent = (
        columns * heatmap.grid.x.stride_px * frame.step_x * scale[0],
        rows * heatmap.grid.y.stride_px * frame.step_y * scale[1],
    )
    finer_than_picture = rows * columns > width * height

    def cell_map(indices: NDArray[Any], palette: NDArray[Any]) -> str:
        return _png(cells_on(analysis, indices, picture) if finer_than_picture else indices, palette.astype(np.uint8))

    steps = np.linspace(0, 255, _RAMP_STEPS).round().astype(np.uint8)
    ramp = cv2.applyColorMap(steps, cv2.COLORMAP_VIRIDIS).reshape(-1, 3)[:, ::-1]
    ramp_palette = np.vstack([np.column_stack([ramp, np.full(_RAMP_STEPS, 255)]), [0] * 4])
    return Layers(
        width=width,
        height=height,
        um_per_px=um_per_px,
        slide_scale=scale,
        picture=data_uri("jpeg", to_jpeg(picture)),
        analysed=_mask(analysis.analysed, picture),
        cells_extent=(width, height) if finer_than_picture else extent,
        classes=cell_map(heatmap.cell_classes, np.rint(class_tints(card) * [1, 1, 1, 255])),
        probabilities={
            card.classes[at]: cell_map(np.nan_to_num(np.rint(heatmap.cells[..., at] * 100), nan=-1), ramp_palette)
            for at in map(card.classes.index, shown_classes(analysis.summary))
        },
        ramp=ramp.tolist(),
        left_out=[(kind, _mask(kind.mask, picture)) for kind in left_out(analysis)],
        outlines=[_outline(analysis, *each) for each in outlined(analysis)[:_MAX_OUTLINES]],
    )


def _png(indices: NDArray[Any], palette: NDArray[np.uint8]) -> str:
    """The palette is RGBA, and -1 takes its last colour."""
    if len(palette) > 256:
        image = Image.fromarray(palette[indices])
    else:
        image = Image.fromarray((indices % len(palette)).astype(np.uint8))
        image.putpalette(palette.tobytes(), "RGBA")
    content = io.BytesIO()
    image.save(content, "PNG", compress_level=3)
    return data_uri("png", content.getvalue())


def _mask(mask: Mask, picture: Pixels) -> str:
    levels = mask_on(mask, picture)
    return data_uri("png", cv2.imencode(".png", levels, [cv2.IMWRITE_PNG_BILEVEL, 1])[1].tobytes())


def _outline(analysis: Analysis, region: RegionSummary, outline: BaseGeometry) -> Outline:
    edges = [ring.round(1).tolist() for ring in rings(analysis, outline, analysis.survey.picture)]
    path = "".join("M" + " ".join(f"{x:g} {y:g}" for x, y in ring[:-1]) + "Z" for ring in edges)
    top, left = min((y, x) for ring in edges for x, y in ring)
    return Outline(region, path, (left, top))
