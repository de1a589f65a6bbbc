"""The report's pictures, as data URIs. Users' names stay out of them: the page shows those, as plain text."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike
from sklearn.manifold import TSNE
from threadpoolctl import threadpool_limits

from wsi_engine.common.arrays import Floats, Pixels
from wsi_engine.outputs.pages.rendering import data_uri
from wsi_engine.outputs.painting import fit, to_jpeg

MAX_MAPS = 32
_MAP_PX = 160
_EDGED = [withStroke(linewidth=2.3, foreground="#0006")]
"""Yellow is a class's colour, and would be lost on white."""


def roc_plot(curves: Sequence[tuple[list[float], list[float]]], colours: Sequence[str]) -> str:
    axes = _unit_axes("1 - specificity", "Sensitivity")
    axes.plot([0, 1], [0, 1], color="#bbb", linewidth=0.8, linestyle="--")
    for curve, colour in zip(curves, colours, strict=True):
        axes.plot(*curve, color=colour, path_effects=_EDGED)
    return _svg(axes)


def precision_recall_plot(curves: Sequence[tuple[list[float], list[float]]], colours: Sequence[str]) -> str:
    axes = _unit_axes("Sensitivity", "Precision")
    for curve, colour in zip(curves, colours, strict=True):
        axes.plot(*curve, color=colour, path_effects=_EDGED, drawstyle="steps-post")
    return _svg(axes)


def line_plot(steps: ArrayLike, series: Sequence[ArrayLike], colours: Sequence[str]) -> str:
    """Lines that pass over the steps at which a series is NaN."""
    axes = _axes(4.6, 3)
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    for values, colour in zip(series, colours, strict=True):
        points = np.array([steps, values], dtype=float)
        x, y = points[:, np.isfinite(points[1])]
        axes.plot(x, y, color=colour, marker="." if len(x) <= 30 else None)
    return _svg(axes)


def tsne_plot(features: Floats, colours: Sequence[str]) -> str:
    """Rows of features laid out in a plane, a colour for each."""
    perplexity = min(30, (len(features) - 1) / 3)
    with threadpool_limits(1):  # on a busy machine, OpenMP's threads spend seconds waiting for each other
        points = TSNE(perplexity=perplexity, init="random", random_state=0).fit_transform(features)
    axes = _axes(5, 4.4)
    axes.scatter(points[:, 0], points[:, 1], c=list(colours), s=14, linewidths=0.3, edgecolors="#0008")
    axes.set_axis_off()
    return _svg(axes)


def picture(image: Pixels, longest_px: int) -> str:
    return data_uri("jpeg", to_jpeg(fit(image, min(longest_px, max(image.shape[:2])))))


def activation_pictures(maps: Floats) -> list[str]:
    """The first channels of C x H x W activations, each stretched over its own range."""
    pictures = []
    for channel in np.nan_to_num(maps[:MAX_MAPS].astype(np.float64)):
        low, high = np.percentile(channel, [0.5, 99.5])
        shares = np.clip((channel - low) / max(high - low, 1e-12), 0, 1)
        pictures.append(picture(np.dstack([(255 * shares).astype(np.uint8)] * 3), _MAP_PX))
    return pictures


def _axes(width_in: float, height_in: float) -> Axes:
    axes = Figure(figsize=(width_in, height_in), layout="constrained").add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#eee")
    return axes


def _unit_axes(x_name: str, y_name: str) -> Axes:
    axes = _axes(3.3, 3.2)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xlabel=x_name, ylabel=y_name)
    return axes


def _svg(axes: Axes) -> str:
    figure, buffer = axes.figure, io.BytesIO()
    assert isinstance(figure, Figure)
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return data_uri("svg+xml", buffer.getvalue())
