"""Where TIFFs state their scale: OME-XML, an Aperio or ImageJ description, or the resolution tags."""

import re
from xml.etree import ElementTree

from tifffile import RESUNIT, TiffFile, TiffPage

from wsi_engine.slide.scale import number, pair

_UM_IN = {
    "nm": 1e-3,
    "µm": 1.0,
    "μm": 1.0,
    "um": 1.0,
    "micron": 1.0,
    "microns": 1.0,
    "\\u00B5m": 1.0,
    "mm": 1e3,
    "cm": 1e4,
    "m": 1e6,
}
_UM_IN_TAG: dict[int, float] = {
    RESUNIT.INCH: 25_400,
    RESUNIT.CENTIMETER: 1e4,
    RESUNIT.MILLIMETER: 1e3,
    RESUNIT.MICROMETER: 1,
}


def stated_scale(tiff: TiffFile, page: TiffPage) -> tuple[tuple[float, float] | None, float | None]:
    """The um/px and the objective power that the file states for this page, plausible or not."""
    mpp, power = _from_ome(tiff.ome_metadata, page) if tiff.ome_metadata else _from_aperio(page.description)
    return mpp or _from_tags(tiff, page), power


def ome_mpp(tiff: TiffFile, page: TiffPage) -> tuple[float, float] | None:
    return _from_ome(tiff.ome_metadata, page)[0] if tiff.ome_metadata else None


def _from_ome(xml: str, page: TiffPage) -> tuple[tuple[float, float] | None, float | None]:
    root = ElementTree.fromstring(xml)
    powers = {each.get("NominalMagnification") for each in root.iterfind(".//{*}Objective")}
    power = number(powers.pop()) if len(powers) == 1 else None
    for pixels in root.iterfind(".//{*}Pixels"):
        if (number(pixels.get("SizeX")), number(pixels.get("SizeY"))) == (page.imagewidth, page.imagelength):
            x, y = (
                (number(pixels.get(key)) or 0) * _UM_IN.get(pixels.get(f"{key}Unit", "µm"), 0)
                for key in ("PhysicalSizeX", "PhysicalSizeY")
            )
            return pair(x, y), power
    return None, power


def _from_aperio(description: str) -> tuple[tuple[float, float] | None, float | None]:
    fields = dict(re.findall(r"\|(MPP|AppMag) = ([^|]*)", description))
    mpp = number(fields.get("MPP"))
    return pair(mpp, mpp), number(fields.get("AppMag"))


def _from_tags(tiff: TiffFile, page: TiffPage) -> tuple[float, float] | None:
    unit_um = _UM_IN.get((tiff.imagej_metadata or {}).get("unit", "")) or _UM_IN_TAG.get(page.resolutionunit)
    x, y = page.resolution
    if unit_um is None or "XResolution" not in page.tags or not (x and y):
        return None
    return pair(unit_um / x, unit_um / y)
