"""A slide's result in Python. The summary is at hand; outlines, heatmap and tiles are read when first asked for."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import ConfigDict, Field
from shapely.geometry import shape
from shapely.geometry.base import BaseGeometry

from wsi_engine.common import names
from wsi_engine.common.arrays import Floats, Indices
from wsi_engine.common.files import UNREADABLE, size_bytes
from wsi_engine.common.remote.path import as_path
from wsi_engine.common.text import encodable
from wsi_engine.errors import SlideError, UsageError, explain, needs_extra
from wsi_engine.geometry.grid import Box
from wsi_engine.options import PathLike
from wsi_engine.outputs import words
from wsi_engine.summary import RegionSummary, Scope, Status, Summary, ValueSummary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NOTEBOOK_PX = 900


class Region(RegionSummary):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    outline: BaseGeometry = Field(repr=False)
    """A polygon or multipolygon, in the frame of `bounds_px`."""


@dataclass(frozen=True, repr=False)
class Result:
    summary: Summary
    """All of `summary.json`."""

    @property
    def status(self) -> Status:
        return self.summary.status

    @property
    def error(self) -> str | None:
        return self.summary.error

    @property
    def label(self) -> str | None:
        """None unless the status is "ok" and the model has classes. It speaks only of its `scope`."""
        return self.summary.label

    @property
    def scope(self) -> Scope | None:
        return self.summary.scope

    @property
    def carcinoma(self) -> bool | None:
        """None without a label, or if the model knows no carcinoma."""
        return self.summary.carcinoma

    @property
    def needs_review(self) -> bool:
        return self.summary.needs_review

    @property
    def review_reasons(self) -> tuple[str, ...]:
        """Short codes; empty unless `needs_review`."""
        return self.summary.review_reasons

    @property
    def score(self) -> float | None:
        """The evidence of carcinoma (of any lesion, if the model knows none), from 0 to 1. The label turns at 0.5."""
        return self.summary.score

    @property
    def classes(self) -> tuple[str, ...]:
        """From least to most severe."""
        return self.summary.model.labels

    @property
    def probabilities(self) -> dict[str, float] | None:
        """The mean over the tiles of the region that decided the label; of all tissue where none did."""
        return self.summary.probabilities

    @property
    def area_mm2(self) -> dict[str, float]:
        return self.summary.area_mm2

    @property
    def values(self) -> dict[str, ValueSummary]:
        """The `mean`, `min` and `max` of each number that a `values` model gives."""
        return self.summary.values

    @property
    def slide(self) -> Path:
        return as_path(self.summary.slide)

    @property
    def output(self) -> Path:
        """The slide's folder of results."""
        return Path(self.summary.output)

    @cached_property
    def regions(self) -> tuple[Region, ...]:
        """Lesions: those that count first, then the more severe, then the larger."""
        with self._reading(names.REGIONS_GEOJSON) as path:
            features = json.loads(path.read_bytes())["features"]
            return tuple(
                Region(**dict(region), outline=shape(feature["geometry"]))
                for region, feature in zip(self.summary.regions, features, strict=True)
            )

    @cached_property
    def heatmap(self) -> Floats:
        """(rows, columns, channels), from the slide's bounds in cells of `geometry.cell_um`; NaN off tissue."""
        import zarr

        with self._reading(names.HEATMAP) as path:
            return np.moveaxis(np.asarray(zarr.open_array(path / "0", mode="r", zarr_format=2)[:]), 0, -1)

    @cached_property
    def tiles(self) -> NDArray[np.void]:
        """`tiles.csv` as a structured array, which `pandas.DataFrame` takes as it is."""
        columns = [(name, "i8") for name in ("minx", "miny", "width", "height")]
        columns += [(name, "f4") for name in self.summary.model.columns]
        with self._reading(names.TILES_CSV) as path:
            if not self.summary.tiles:
                return np.empty(0, columns)
            return np.loadtxt(path, columns, delimiter=",", skiprows=1, ndmin=1, encoding="utf-8")

    @cached_property
    def features(self) -> Floats:
        """The embeddings of a `features` model, as (tiles, features)."""
        return self._dataset("features")

    @cached_property
    def coords(self) -> Indices:
        """The left and top of each tile in `features`, in level-0 pixels as OpenSlide counts."""
        return self._dataset("coords")

    def _dataset(self, name: str) -> NDArray[Any]:
        import h5py

        with self._reading(names.FEATURES) as path, h5py.File(path) as file:
            return np.asarray(file[name])

    def plot(self) -> Image.Image:
        """The heatmap over the slide, with the label and a legend. A notebook shows it; `.save()` stores it."""
        name = names.THUMBNAIL if self.summary.model.features and not self.summary.model.head else names.OVERLAY
        with self._reading(name) as path, Image.open(path) as image:
            return image.copy()

    def figure(
        self,
        name: str | None = None,
        *,
        crop: tuple[float, float, float, float] | None = None,
        opacity: float = 0.5,
        width_mm: float = 120,
        dpi: int = 300,
    ) -> "Figure":
        """A Matplotlib figure of a class's probability, or of a value, over the tissue. `.savefig()` stores it.

        By default it shows any carcinoma; for a model that knows none, the most severe class or the first value. `crop`
        is left, top, right and bottom, as a region's `bounds_px` is. The tissue is read from the slide again.
        """
        with needs_extra("figures", "A figure"):
            from wsi_engine.outputs.figure import draw_figure
        box = None if crop is None else Box(*map(round, crop))
        return draw_figure(self.summary, self.heatmap, name, box, opacity, width_mm, dpi)

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        """One of this result's files: never a later run's, nor one that is not whole."""
        if name not in self.summary.files:
            if self.summary.files:
                raise UsageError(f"{self.slide}: has no {name}, since its model gives {self.summary.model.output}.")
            if self.status == "ok":
                raise SlideError(f"{self.slide}: has no {name}, since it is a file of features. Run its slide.")
            raise SlideError(f"{self.slide}: has no {name}, since it is {self.status}. {words.reason(self.summary)}")
        path = self.output / name
        try:
            if Summary.read(self.output).key != self.summary.key:
                raise SlideError(
                    f"{self.output}: a later run has replaced this result. Load it from previous/, or run it again."
                )
            if size_bytes(path) != self.summary.files[name]:
                raise ValueError("it is not as it was written")
            yield path
        except UNREADABLE as error:
            raise SlideError(f"{path}: cannot be read ({explain(error)}). Run the slide again.") from error

    def __repr__(self) -> str:
        return f"<Result of {words.slide_name(self.summary)}: {words.headline(self.summary)}>"

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        from wsi_engine.outputs.pages.rendering import data_uri, render
        from wsi_engine.outputs.painting import fit, to_jpeg

        summary, picture, note = self.summary, None, words.reason(self.summary)
        try:
            picture = data_uri("jpeg", to_jpeg(fit(np.asarray(self.plot()), _NOTEBOOK_PX)))
        except SlideError as error:
            note = note or str(error)
        lines = [*words.value_lines(summary), *words.notes(summary)]
        context = {"name": words.slide_name(summary), "headline": words.headline(summary), "note": note}
        return encodable(render("notebook", context | {"summary": summary, "picture": picture, "lines": lines}))


def load(path: PathLike) -> Result:
    """Open a stored result by the slide's folder or its `summary.json`, wherever that lies now."""
    folder = Path(path).expanduser().absolute()
    folder = (folder.parent if folder.name == names.SUMMARY_FILE else folder).resolve()
    try:
        summary = Summary.read(folder)
    except OSError as error:
        cause = "holds a whole run" if (folder / names.RESULTS_MARK).is_dir() else f"holds no result ({explain(error)})"
        raise UsageError(f"{path}: {cause}. Give one slide's folder, such as results/NAME.") from error
    except UNREADABLE as error:
        file = folder / names.SUMMARY_FILE
        raise UsageError(
            f"{file}: is damaged, or not of this release ({explain(error)}). Run the slide again."
        ) from error
    return Result(summary.model_copy(update={"output": str(folder)}))
