"""OME-Zarr as QuPath reads it: NGFF 0.4 on Zarr v2, channels first, Blosc, and one image a store."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import zarr
from numcodecs import Blosc

from wsi_engine.common.arrays import Rgb
from wsi_engine.outputs.colours import to_hex

_AXES = [{"name": "c", "type": "channel"}] + [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"]


def create_image(
    path: Path,
    channels: Mapping[str, Rgb],
    sizes_px: Sequence[tuple[int, int]],
    chunk_px: tuple[int, int],
    pixel_um: tuple[float, float],
    fill: np.uint8 | np.float32,
    ranges: Mapping[str, tuple[float, float]] | None = None,
) -> "list[zarr.Array[Any]]":
    """Create the empty levels, each half the one before, as (channels, height, width) arrays of the type of `fill`.

    `ranges` are what viewers display of each channel, by default 0 to 255.
    """
    datasets = [
        {
            "path": str(level),
            "coordinateTransformations": [{"type": "scale", "scale": [1.0, *(um * 2**level for um in pixel_um[::-1])]}],
        }
        for level in range(len(sizes_px))
    ]
    shown = []
    for name, rgb in channels.items():
        low, high = ranges[name] if ranges else (0, 255)
        window = {"min": low, "max": high, "start": low, "end": high}
        shown.append({"label": name, "color": to_hex(rgb)[1:].upper(), "window": window, "active": True})
    attributes = {
        "multiscales": [{"version": "0.4", "name": path.name, "axes": _AXES, "datasets": datasets}],
        "omero": {"version": "0.4", "channels": shown},
    }
    group = zarr.create_group(path, zarr_format=2, attributes=attributes)
    (path / "OME").mkdir()
    xml = _ome_xml(path.name, channels, sizes_px[0], pixel_um, "float" if fill.dtype.kind == "f" else "uint8")
    (path / "OME" / "METADATA.ome.xml").write_bytes(xml)
    return [
        group.create_array(
            str(level),
            shape=(len(channels), height, width),
            chunks=(len(channels), min(height, chunk_px[1]), min(width, chunk_px[0])),
            dtype=fill.dtype,
            fill_value=fill,
            compressors=Blosc("lz4", clevel=5, shuffle=Blosc.SHUFFLE),
            chunk_key_encoding={"name": "v2", "separator": "/"},
        )
        for level, (width, height) in enumerate(sizes_px)
    ]


def _ome_xml(
    name: str, channels: Mapping[str, Rgb], size_px: tuple[int, int], pixel_um: tuple[float, float], kind: str
) -> bytes:
    """QuPath takes the pixel size and the channels' names and colours from here alone."""
    root = ElementTree.Element("OME", xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06")
    image = ElementTree.SubElement(root, "Image", ID="Image:0", Name=name)
    facts = {"ID": "Pixels:0", "DimensionOrder": "XYZCT", "Type": kind, "BigEndian": "false", "Interleaved": "false"}
    facts |= {"SizeC": str(len(channels)), "SizeZ": "1", "SizeT": "1"}
    for axis, size, um in zip("XY", size_px, pixel_um, strict=True):
        facts |= {f"Size{axis}": str(size), f"PhysicalSize{axis}": str(um), f"PhysicalSize{axis}Unit": "µm"}
    pixels = ElementTree.SubElement(image, "Pixels", facts)
    for index, (label, rgb) in enumerate(channels.items()):
        colour = int.from_bytes(bytes([*rgb, 255]), signed=True)
        ElementTree.SubElement(
            pixels, "Channel", ID=f"Channel:0:{index}", Name=label, SamplesPerPixel="1", Color=str(colour)
        )
    ElementTree.SubElement(pixels, "MetadataOnly")
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))
