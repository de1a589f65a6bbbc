"""The images that a TIFF holds, each with its pages sorted into focal planes and colours."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import cast
from xml.etree import ElementTree

import numpy as np
from tifffile import TiffFile, TiffFrame, TiffPage, TiffPageSeries

from wsi_engine.slide.base import unsupported
from wsi_engine.slide.colour import rgb_order
from wsi_engine.slide.formats.tiff_scale import StatedScale, ome_scale, page_scale
from wsi_engine.slide.integrity.tiff import all_pages


@dataclass(frozen=True, eq=False)
class Candidate:
    """An image that may be a scan, a level of one, or a picture that goes with one."""

    name: str
    planes: list[list[TiffPage | TiffFrame]]
    """For each focal plane its page, or one page a channel."""
    scale: StatedScale
    is_level: bool = False
    """Whether the file says that it is a smaller copy of another image."""
    level_of: "Candidate | None" = None
    """That image, where the file says which."""

    @property
    def page(self) -> TiffPage:
        return cast(TiffPage, self.planes[0][0].keyframe)

    @property
    def size_px(self) -> tuple[int, int]:
        return self.page.imagewidth, self.page.imagelength

    @property
    def area_px(self) -> int:
        return math.prod(self.size_px)


def find_images(path: Path, tiff: TiffFile) -> list[Candidate]:
    """In the file's order."""
    names_axes = tiff.is_shaped and any({"Z", "C"} & set(each.get("axes", "")) for each in tiff.shaped_metadata or ())
    if not (tiff.is_ome or tiff.is_imagej or names_axes):
        pages = [page for page in all_pages(tiff) if page.imagewidth and page.imagelength]
        # Some writers mark every page as reduced.
        full_px = max((page.imagewidth for page in pages), default=0)
        return [
            Candidate(
                page.description,
                [[page]],
                page_scale(tiff, page),
                is_level=(page.is_reduced or page.is_subifd) and page.imagewidth < full_px,
            )
            for page in pages
        ]
    root = ElementTree.fromstring(tiff.ome_metadata or "<OME/>")
    described, found = root.findall(".//{*}Pixels"), []
    for series in tiff.series:
        page = series.keyframe
        scale, axes, order = page_scale(tiff, page), series.axes, _imagej_order(tiff)
        size = [str(page.imagewidth), str(page.imagelength)]
        pixels = next((each for each in described if [each.get("SizeX"), each.get("SizeY")] == size), None)
        if pixels is not None:
            described.remove(pixels)
            stated, order = ome_scale(root, pixels), _ome_order(pixels)
            scale = StatedScale(stated.mpp or scale.mpp, stated.power)
            if pixels.get("SizeC") == str(len(series)):
                axes = axes.replace("I", "C")  # without TiffData elements, tifffile sees only a run of pages
        levels = [_sorted_pages(path, level, axes, order) for level in series.levels]
        for planes, *smaller in zip(*levels, strict=True):
            found.append(base := Candidate(series.name, planes, scale))
            found += [Candidate(series.name, each, scale, is_level=True, level_of=base) for each in smaller]
    return found


def _sorted_pages(
    path: Path, level: TiffPageSeries, axes: str, order: list[int]
) -> list[list[list[TiffPage | TiffFrame]]]:
    """By picture, focal plane and channel. Each time point, and each channel that is in colour, is a picture."""
    pages = [page for page in level if page is not None]
    shape = level.shape[: len(level.shape) - len(level.keyframe.shape)]
    if len(pages) != math.prod(shape):
        raise unsupported(path, "has planes that are missing or in other files")
    axes = axes[: len(shape)]
    inner = "ZC" if level.keyframe.samplesperpixel == 1 else "Z"
    sizes = {axis: size for axis, size in zip(axes, shape, strict=True) if axis in inner}
    last = [axes.index(axis) for axis in inner if axis in axes]
    numbers = np.moveaxis(np.arange(len(pages)).reshape(shape), last, range(-len(last), 0))
    numbers = numbers.reshape(-1, sizes.get("Z", 1), sizes.get("C", 1))
    if sizes.get("C") in (3, 4):  # a fourth is alpha
        numbers = numbers[..., order]
    return [[[pages[number] for number in plane] for plane in picture] for picture in numbers.tolist()]


def _ome_order(pixels: ElementTree.Element) -> list[int]:
    channels = pixels.findall("{*}Channel")
    colours = [(int(each.get("Color", -1)) % 2**32).to_bytes(4)[:3] for each in channels]
    return rgb_order([each.get("Name", "") for each in channels], [list(colour) for colour in colours])


def _imagej_order(tiff: TiffFile) -> list[int]:
    metadata = tiff.imagej_metadata or {}
    return rgb_order(
        metadata.get("Labels", [])[:3],
        [np.reshape(table, (3, -1))[:, -1].tolist() for table in metadata.get("LUTs", [])[:3] if np.size(table) == 768],
    )
