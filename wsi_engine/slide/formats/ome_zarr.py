"""OME-Zarr, versions 0.1 to 0.5: one image, or the series that bioformats2raw writes."""

import itertools
import math
import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from wsi_engine.common.arrays import Pixels
from wsi_engine.common.remote.path import RemotePath
from wsi_engine.errors import NotASlideError, TransientError, explain
from wsi_engine.geometry.grid import Box
from wsi_engine.slide.base import (
    MAX_SCAN_MPP,
    Level,
    Reader,
    SlideInfo,
    TileError,
    check_size,
    check_tile_size,
    not_brightfield,
    unsupported,
)
from wsi_engine.slide.colour import rgb_order, to_rgb, used_bits
from wsi_engine.slide.formats.direct import DirectReader, TiledImage, pyramid, stated_downsample, tile_counts
from wsi_engine.slide.formats.focal_planes import sharpest_plane
from wsi_engine.slide.formats.zarr_files import RemoteZarr, file_sizes
from wsi_engine.slide.integrity.tiff import names_a_picture
from wsi_engine.slide.scale import micrometres, pair


class ZarrImage(TiledImage):
    """One plane of one array. Its chunks are the tiles."""

    def __init__(
        self, path: Path, array: "zarr.Array[Any]", axes: str, plane: dict[str, int], order: list[int], bits: int | None
    ) -> None:
        """`axes` has a letter for each of the array's, and `plane` an index for each but c, y and x."""
        self._array, self._axes, self._plane, self._order = array, axes, plane, order
        shape, chunk = dict(zip(axes, array.shape, strict=True)), dict(zip(axes, array.chunks, strict=True))
        size_px, tile_px = (shape["x"], shape["y"]), (min(chunk["x"], shape["x"]), min(chunk["y"], shape["y"]))
        if shape.get("c") not in (3, 4):  # a fourth is alpha
            raise not_brightfield(path, f"it has {shape.get('c', 1)} channel(s), not RGB")
        if array.dtype.kind != "u" or array.dtype.itemsize > 2:
            raise unsupported(path, f"has {array.dtype} samples", "Save it as 8- or 16-bit RGB.")
        check_size(path, *size_px, tiled=True)
        check_tile_size(path, *tile_px)
        columns, rows = tile_counts(size_px, tile_px)
        if columns * rows > 4_000_000:
            raise unsupported(path, "has more than 4 million chunks a plane", "Save it with larger chunks.")
        # A file holds a chunk, or a shard of several.
        stored = self._stored = dict(zip(axes, array.shards or array.chunks, strict=True))
        files = (math.ceil(3 / stored["c"]), *tile_counts(size_px, (stored["x"], stored["y"]))[::-1])
        sizes = np.reshape(file_sizes(path, array.store_path, self._keys(np.ndindex(files))), files)
        self.is_remote = isinstance(array.store, RemoteZarr)
        sizes = sizes.take(np.arange(rows) * chunk["y"] // stored["y"], axis=1)
        sizes = sizes.take(np.arange(columns) * chunk["x"] // stored["x"], axis=2)
        self._lacks_a_colour = np.asarray(sizes.any(axis=0) & ~sizes.all(axis=0))
        super().__init__(size_px, tile_px, sizes.sum(axis=0))
        self.bits = bits or 8
        if not bits and array.dtype.itemsize == 2:
            self.bits = used_bits([self._samples(box) for box in self.busiest_boxes()])

    def _keys(self, places: Iterable[tuple[int, ...]]) -> list[str]:
        """Of the files at these (channel, row, column)."""
        at = {axis: index // self._stored[axis] for axis, index in self._plane.items()}
        keys = []
        for place in places:
            at |= zip("cyx", place, strict=True)
            keys.append(self._array.metadata.encode_chunk_key(tuple(at[axis] for axis in self._axes)))
        return keys

    def prefetch(self, tiles: Sequence[tuple[int, int]]) -> None:
        """Not shards, which hold far more than these tiles."""
        if isinstance(store := self._array.store, RemoteZarr) and not self._array.shards:
            channels = range(math.ceil(3 / self._stored["c"]))
            places = ((channel, row, column) for column, row in tiles for channel in channels)
            store.prefetch([f"{self._array.path}/{key}" for key in self._keys(places)])

    def _samples(self, box: Box) -> NDArray[Any]:
        """A box in this image's own pixels, as (y, x, RGB)."""
        at: dict[str, slice | int] = {
            "c": slice(max(self._order) + 1),
            "y": slice(box.top, box.bottom),
            "x": slice(box.left, box.right),
            **self._plane,
        }
        try:
            samples = np.asarray(self._array[tuple(at[axis] for axis in self._axes)])
        except (OSError, TransientError):
            raise
        except Exception as error:  # each codec has errors of its own
            raise TileError(explain(error)) from error
        kept = [axis for axis in self._axes if axis in "cyx"]
        return np.dstack(list(samples.transpose([kept.index(axis) for axis in "cyx"])[self._order]))

    def read_tile(self, level: Level, column: int, row: int) -> Pixels | None:
        # Zarr reads a missing chunk as its fill value, and writes none that has only that.
        if not self.byte_counts[row, column]:
            return None
        if self._lacks_a_colour[row, column] and not self._array.fill_value:
            raise TileError("a chunk is missing")
        samples = self._samples(level.tile_box(column, row))
        return to_rgb(samples, self.bits) if samples.any() else None


def count_scenes(path: Path) -> int:
    return len(_scenes(path))


def open_scene(path: Path, scene: int) -> Reader:
    scenes = _scenes(path)
    group, time = scenes[scene]
    multiscale = _attributes(group)["multiscales"][0]
    axes, datasets = _axes(multiscale), multiscale["datasets"]
    if not {"x", "y"} <= set(axes) <= set("tczyx"):
        raise unsupported(path, "has other axes than t, c, z, y and x", "Save it with those.")
    channels = _attributes(group).get("omero", {}).get("channels", [])
    colours = [list(bytes.fromhex(each.get("color", "").lstrip("#")[:6])) for each in channels]
    order = rgb_order([each.get("label") or "" for each in channels], colours)
    arrays = [_array(group, dataset) for dataset in datasets]

    def image(array: "zarr.Array[Any]", depth: int, bits: int | None) -> ZarrImage:
        plane = {axis: index for axis, index in (("t", time), ("z", depth)) if axis in axes}
        return ZarrImage(path, array, axes, plane, order, bits)

    first = image(arrays[0], 0, None)
    planes = [first, *(image(arrays[0], depth, first.bits) for depth in range(1, _length(arrays[0], axes, "z")))]
    depth, notes = sharpest_plane(path, planes)
    images = [planes[depth]]
    for array, dataset in zip(arrays[1:], datasets[1:], strict=True):
        images.append(image(array, depth * _length(array, axes, "z") // len(planes), first.bits))
        scales = (_scale(each, axes) for each in (datasets[0], dataset))
        images[-1].downsample = stated_downsample(images[0], images[-1], *scales)
    info = SlideInfo(
        path,
        "ome-zarr",
        "zarr",
        pyramid(images),
        Box(0, 0, *images[0].size_px),
        _mpp(multiscale),
        plain=len(images) == 1,
        damage=() if images[0].byte_counts.any() else ("its finest level was never written",),
        doubts=_find_doubts(images, arrays[0]),
        notes=notes,
        scenes=len(scenes),
    )
    return DirectReader(info, images, ExitStack()).without_false_levels()


def _find_doubts(images: list[ZarrImage], base: "zarr.Array[Any]") -> tuple[str, ...]:
    """A smaller level shows whether missing chunks were glass."""
    if images[0].byte_counts.all() or base.fill_value or any(image.byte_counts.any() for image in images[1:]):
        return ()
    return ("Some of its chunks are missing: they were not scanned, or not copied.",)


def _scenes(path: Path) -> list[tuple[zarr.Group, int]]:
    """The group and the time point of each scan."""
    groups = []
    with warnings.catch_warnings(action="ignore"), suppress(FileNotFoundError, zarr.errors.ContainsArrayError):
        root = zarr.open_group(RemoteZarr(path) if isinstance(path, RemotePath) else path, mode="r")
        if "multiscales" in _attributes(root):
            groups = [root]
        else:
            series = itertools.takewhile(lambda each: each is not None, (root.get(str(n)) for n in itertools.count()))
            groups = [each for each in series if isinstance(each, zarr.Group)]
    images = [(group, _attributes(group)["multiscales"][0]) for group in groups if "multiscales" in _attributes(group)]
    if not images:
        raise NotASlideError(f"{path}: is neither an OME-Zarr image nor one of our tile stores. Give one of those.")
    scans = [each for each in images if not names_a_picture(each[1].get("name") or "")] or images[:1]
    scans = [each for each in scans if (mpp := _mpp(each[1])) and max(mpp) <= MAX_SCAN_MPP] or scans
    return [
        (group, time)
        for group, multiscale in scans
        for time in range(_length(_array(group, multiscale["datasets"][0]), _axes(multiscale), "t"))
    ]


def _attributes(group: zarr.Group) -> dict[str, Any]:
    attributes: dict[str, Any] = dict(group.attrs)
    return dict(attributes.get("ome", attributes))


def _array(group: zarr.Group, dataset: dict[str, Any]) -> "zarr.Array[Any]":
    array = group.get(dataset["path"])
    if not isinstance(array, zarr.Array):
        raise ValueError("one of its levels is missing")
    return array


def _axes(multiscale: dict[str, Any]) -> str:
    """A letter for each. Before version 0.4 they were only names, and before 0.3 always these five."""
    axes = multiscale.get("axes", "tczyx")
    return "".join((axis if isinstance(axis, str) else axis["name"])[0].lower() for axis in axes)


def _length(array: "zarr.Array[Any]", axes: str, axis: str) -> int:
    return array.shape[axes.index(axis)] if axis in axes else 1


def _scale(owner: dict[str, Any], axes: str) -> tuple[float, float] | None:
    """That of x and y in a dataset, or in a whole multiscale."""
    for step in owner.get("coordinateTransformations", []):
        if "scale" in step and {"x", "y"} <= set(axes):
            return pair(step["scale"][axes.index("x")], step["scale"][axes.index("y")])
    return None


def _mpp(multiscale: dict[str, Any]) -> tuple[float, float] | None:
    axes = _axes(multiscale)
    if not (own := _scale(multiscale["datasets"][0], axes)):
        return None
    shared = _scale(multiscale, axes) or (1, 1)
    x, y = (micrometres(multiscale["axes"][axes.index(axis)].get("unit", "")) for axis in "xy")
    return pair(own[0] * shared[0] * x, own[1] * shared[1] * y)
