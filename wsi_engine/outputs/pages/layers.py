"""The layers of the report's viewer, all placed in the pixels of the slide's picture.

The heatmap travels as a pixel a cell and the browser enlarges it, which keeps the page small and quick to write.
"""

import io
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from shapely.geometry.base import BaseGeometry

from wsi_engine.analysis.record import Analysis
from wsi_engine.common.arrays import Mask, Pixels
from wsi_engine.outputs import painting
from wsi_engine.outputs.colours import RAMP
from wsi_engine.outputs.pages.rendering import data_uri
from wsi_engine.outputs.words import class_name, shown_channels
from wsi_engine.summary import RegionSummary


def make_layers(analysis: Analysis) -> dict[str, Any]:
    """Pictures are data URIs. `facts` is what the page's script reads."""
    picture, grid, summary = analysis.survey.picture, analysis.heatmap.grid, analysis.summary
    (height, width), bounds = picture.shape[:2], grid.frame.bounds
    ranges, names = summary.display_ranges(), shown_channels(summary)
    maps = [
        {"name": class_name(name), "range": ranges[name], "src": _png(*painting.channel_tints(analysis, name))}
        for name in names
    ]
    return {
        "picture": data_uri("jpeg", painting.to_jpeg(picture)),
        "analysed": _mask(analysis.analysed, picture),
        "cells_extent": painting.cell_px(analysis, picture) * analysis.heatmap.shares.shape[::-1],
        "heat": _png(*painting.cell_tints(analysis)),
        "left_out": [(kind, _mask(kind.mask, picture)) for kind in painting.left_out(analysis)],
        "outlines": [_outline(analysis, *each) for each in painting.outlined(analysis)],
        "facts": {
            "width": width,
            "height": height,
            "umPerPx": bounds.width * grid.frame.mpp_x / width,
            "slideScale": (width / bounds.width, height / bounds.height),
            "ramp": RAMP.tolist(),
            "maps": maps,
            "areValues": bool(summary.values),
        },
    }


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
    levels = painting.mask_on(mask, picture)
    return data_uri("png", cv2.imencode(".png", levels, [cv2.IMWRITE_PNG_BILEVEL, 1])[1].tobytes())


def _outline(analysis: Analysis, region: RegionSummary, outline: BaseGeometry) -> dict[str, Any]:
    """Its path in SVG's notation, and the corner where its number stands."""
    edges = [ring.round(1).tolist() for ring in painting.rings(analysis, outline, analysis.survey.picture)]
    path = "".join("M" + " ".join(f"{x:g} {y:g}" for x, y in ring[:-1]) + "Z" for ring in edges)
    top, left = min((y, x) for ring in edges for x, y in ring)
    return {"region": region, "path": path, "corner": (left, top)}
