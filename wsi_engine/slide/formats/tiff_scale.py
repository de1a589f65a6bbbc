"""Where TIFFs state their scale: OME-XML, an Aperio or ImageJ description, or the resolution tags."""

import math
import re
from dataclasses import dataclass, replace
from xml.etree.ElementTree import Element

from tifffile import RESUNIT, TiffFile, TiffPage

from wsi_engine.slide.base import MAX_SCAN_MPP, SlideInfo
from wsi_engine.slide.scale import micrometres, number, pair

_UM_IN_TAG: dict[int, float] = {
    RESUNIT.INCH: 25_400,
    RESUNIT.CENTIMETER: 1e4,
    RESUNIT.MILLIMETER: 1e3,
    RESUNIT.MICROMETER: 1,
}


@dataclass(frozen=True)
class StatedScale:
    """What a file states for one image, plausible or not."""

    mpp: tuple[float, float] | None
    power: float | None = None
    doubt: str | None = None

    def added_to(self, info: SlideInfo) -> SlideInfo:
        return replace(info, stated_mpp=self.mpp, objective_power=self.power, scale_doubt=self.doubt)


def ome_scale(root: Element, pixels: Element) -> StatedScale:
    """From OME-XML, for one of its Pixels elements."""
    powers = {each.get("NominalMagnification") for each in root.iterfind(".//{*}Objective")}
    x, y = (
        (number(pixels.get(key)) or 0) * micrometres(pixels.get(f"{key}Unit", "µm"))
        for key in ("PhysicalSizeX", "PhysicalSizeY")
    )
    return StatedScale(pair(x, y or x), number(powers.pop()) if len(powers) == 1 else None)


def page_scale(tiff: TiffFile, page: TiffPage) -> StatedScale:
    """From an Aperio description, else from the resolution tags."""
    fields = dict(re.findall(r"\|(MPP|AppMag) = ([^|]*)", page.description))
    mpp, power, tagged = number(fields.get("MPP")), number(fields.get("AppMag")), _from_tags(tiff, page)
    described = _other_described_size(page) if mpp or power else None
    if not described:
        return StatedScale(pair(mpp, mpp) or tagged, power)
    # A program has resized or cropped the image, and copied its description.
    if tagged and max(tagged) <= MAX_SCAN_MPP and not math.isclose(tagged[0], mpp or 0, rel_tol=0.02):
        return StatedScale(tagged)
    ratio = described[0] / page.imagewidth
    is_resized = abs(described[1] / ratio - page.imagelength) <= 2
    doubt = (
        f"Its description is of an image of {described[0]} x {described[1]} px, so it was taken to have been "
        f"{'resized' if is_resized else 'cropped'} since. Give --mpp to confirm its scale."
    )
    ratio = ratio if is_resized else 1
    return StatedScale(pair(mpp and mpp * ratio, mpp and mpp * ratio), power and power / ratio, doubt)


def _other_described_size(page: TiffPage) -> tuple[int, int] | None:
    """The size that an Aperio description gives its image, if the page has another."""
    latest = re.split("[;|]", page.description)[0]  # the file's history follows
    sizes = [(int(x), int(y)) for x, y in re.findall(r"(?<![(\d])([1-9]\d{0,8})x([1-9]\d{0,8})", latest)]
    own = sorted((page.imagewidth, page.imagelength))
    for size in sizes:
        if all(math.isclose(*sides, rel_tol=0.01) for sides in zip(sorted(size), own, strict=True)):
            return None
    return sizes[-1] if sizes else None


def _from_tags(tiff: TiffFile, page: TiffPage) -> tuple[float, float] | None:
    unit_um = micrometres(str((tiff.imagej_metadata or {}).get("unit"))) or _UM_IN_TAG.get(page.resolutionunit)
    x, y = page.resolution
    if unit_um is None or "XResolution" not in page.tags or not (x and y):
        return None
    return pair(unit_um / x, unit_um / y)
