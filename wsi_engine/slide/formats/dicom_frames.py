"""Where the JPEG tiles of a DICOM series lie in its files."""

import math
import struct
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pydicom
from pydicom import encaps, uid

from wsi_engine.slide.formats.dicom import read_header, series_in
from wsi_engine.slide.formats.direct import SharedFile, StoredImage, jpeg_start

_ENCAPSULATED_PIXELS = b"\xe0\x7f\x10\x00OB\x00\x00\xff\xff\xff\xff"
_ITEM_HEADER_BYTES = 8


def jpeg_images(path: Path, files: ExitStack) -> list[StoredImage]:
    """The levels that hold each tile as one JPEG frame, row by row. All others are left to OpenSlide."""
    own, images = read_header(path), []
    for part in series_in(path.parent).get(own.series, []) if own else []:
        if (header := read_header(part)) and header.scan_width_px:
            with (
                warnings.catch_warnings(action="ignore"),
                suppress(struct.error, AttributeError, TypeError, ValueError),
            ):
                images.append(_image(files.enter_context(part.open("rb"))))
    return images if len({image.size_px for image in images}) == len(images) else []


def _image(file: BinaryIO) -> StoredImage:
    tags = pydicom.dcmread(file, stop_before_pixels=True)
    size_px, tile_px = (tags.TotalPixelMatrixColumns, tags.TotalPixelMatrixRows), (tags.Columns, tags.Rows)
    plain = (uid.JPEGBaseline8Bit, "TILED_FULL", 3, _ENCAPSULATED_PIXELS)
    found = (tags.file_meta.TransferSyntaxUID, tags.DimensionOrganizationType, tags.SamplesPerPixel, file.read(12))
    if found != plain or not math.prod(tile_px):
        raise ValueError("the frames are not a full grid of colour JPEGs")
    listed = encaps.parse_basic_offsets(file)
    items = np.array(listed, np.int64) + file.tell() if listed else np.array(encaps.parse_fragments(file)[1], np.int64)
    if not len(items):
        raise ValueError("there are no frames")
    file.seek(int(items[-1]) + 4)
    counts = np.append(np.diff(items) - _ITEM_HEADER_BYTES, struct.unpack("<I", file.read(4)))
    start = jpeg_start(is_rgb=tags.PhotometricInterpretation == "RGB")
    return StoredImage(SharedFile(file), size_px, tile_px, (items[None] + _ITEM_HEADER_BYTES, counts[None]), start)
