"""A figure for a paper: one class's probability over the tissue, with a colour bar and a scale bar."""

import math
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from wsi_engine.common.arrays import Floats, Pixels
from wsi_engine.errors import UsageError
from wsi_engine.geometry.grid import Box, square
from wsi_engine.outputs.detail import TILE_PX, Detail
from wsi_engine.outputs.painting import scale_bar
from wsi_engine.outputs.words import class_name
from wsi_engine.summary import Summary

MAX_PIXELS = 50_000_000
_KEY_IN, _EDGE_IN = 0.7, 0.08
"""The room beside the picture for the colour bar, and around both."""


def draw_figure(
    summary: Summary, heatmap: Floats, name: str | None, crop: Box | None, opacity: float, width_mm: float, dpi: int
) -> Figure:
    """As `Result.figure` describes it."""
    assert summary.geometry is not None
    values, (low, high), title = _layer(summary, heatmap, name)
    bounds, mpp = Box(*summary.geometry.bounds_px), summary.geometry.mpp_xy
    whole = Box(0, 0, bounds.width, bounds.height)
    box = whole if crop is None else crop.intersect(whole)
    if box.is_empty:
        raise UsageError(f"The crop holds none of the slide. Give left, top, right and bottom within {tuple(whole)}.")
    if not (0 <= opacity <= 1 and 40 <= width_mm <= 1000 and 10 <= dpi <= 2400):
        raise UsageError("Give an opacity from 0 to 1, a width from 40 to 1000 mm, and from 10 to 2400 dpi.")
    width_in = width_mm / 25.4 - _KEY_IN - _EDGE_IN
    height_in = width_in * box.height * mpp[1] / (box.width * mpp[0])
    if width_in * height_in * dpi**2 > MAX_PIXELS:
        raise UsageError(f"The figure would have over {MAX_PIXELS // 10**6} megapixels. Lower its width or its dpi.")

    inner_in = max(height_in, 1.6)
    size = np.array([width_mm / 25.4, inner_in + 2 * _EDGE_IN])
    figure, scale = Figure(tuple(size), dpi), np.tile(size, 2)
    axes = figure.add_axes(tuple([_EDGE_IN, _EDGE_IN + (inner_in - height_in) / 2, width_in, height_in] / scale))
    axes.set_axis_off()
    pixels, extent = _tissue(Detail(summary, linger_s=1), box, max(1, box.width / (width_in * dpi)))
    axes.imshow(pixels, extent=extent, aspect="auto", interpolation="none")
    cell_x, cell_y = np.array(summary.geometry.cell_um) / mpp
    extent = (0, values.shape[1] * cell_x, len(values) * cell_y, 0)
    layer = axes.imshow(
        values, "viridis", vmin=low, vmax=high, alpha=opacity, extent=extent, aspect="auto", interpolation="nearest"
    )
    axes.set(xlim=(box.left, box.right), ylim=(box.bottom, box.top))

    key = figure.add_axes(tuple([2 * _EDGE_IN + width_in, _EDGE_IN, 0.1, inner_in] / scale))
    figure.colorbar(layer, key, alpha=1).set_label(title, size=8, parse_math=False)
    key.tick_params(labelsize=7)
    length_um, text = scale_bar(box.width * mpp[0] / 4)
    share, edge = length_um / mpp[0] / box.width, withStroke(linewidth=2, foreground="white")
    bar = axes.fill_between(
        [0.03, 0.03 + share], 0.08 / inner_in, 0.11 / inner_in, color="black", linewidth=0, transform=axes.transAxes
    )
    bar.set_path_effects([edge])
    text = f"{length_um:g} µm" if length_um < 1000 else text
    axes.text(0.03, 0.15 / inner_in, text, size=8, transform=axes.transAxes, path_effects=[edge])
    return figure


def _layer(summary: Summary, heatmap: Floats, name: str | None) -> tuple[Floats, tuple[float, float], str]:
    """The cells' values, the ends of their scale, and its title."""
    model, ranges = summary.model, summary.display_ranges()
    names = list(ranges)
    if name is None:
        name = "carcinoma" if model.carcinoma_classes else names[-1 if model.classes else 0]
    if name in names:
        title = f"Probability of {class_name(name)}" if model.classes else class_name(name)
        return heatmap[..., names.index(name)], ranges[name], title
    if name == "carcinoma" and model.carcinoma_classes:
        return heatmap[..., -len(model.carcinoma_classes) :].sum(axis=-1), (0, 1), "Probability of carcinoma"
    choices = dict.fromkeys([*names, "carcinoma"] if model.carcinoma_classes else names)
    raise UsageError(f"The model {model.name} gives no {name!r}. Choose one of: {', '.join(choices)}.")


def _tissue(detail: Detail, box: Box, step: float) -> tuple[Pixels, tuple[float, float, float, float]]:
    """A picture that covers the box, and where it lies. It is read in pieces, since a file may have no small level."""
    frame = replace(detail.frame, step_x=step, step_y=step)
    cover = Box(int(box.left / step), int(box.top / step), math.ceil(box.right / step), math.ceil(box.bottom / step))
    pixels, side = np.empty((cover.height, cover.width, 3), np.uint8), min(TILE_PX, math.ceil(8192 / step))
    for place in cover.squares(side, side):
        part = square(*place, side, side).intersect(cover)
        pixels[part.within(cover)] = detail.read(frame, part)
    return pixels, (cover.left * step, cover.right * step, cover.bottom * step, cover.top * step)
