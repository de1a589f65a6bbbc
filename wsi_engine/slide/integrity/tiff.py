"""Signs that a TIFF is not whole. Files that were cut short, padded with zeros or left half written often open."""

import math
import re
import struct
from collections.abc import Iterator

import numpy as np
from tifffile import COMPRESSION, TiffFile, TiffPage

_MAX_PAGES = 10_000
_TAIL_BYTES = 64
_PICTURE = re.compile(r"(?<![a-z])(label|macro|overview|thumbnail)(?![a-z]|-[a-z])", re.IGNORECASE)


def names_a_picture(name: str) -> bool:
    """Whether an image's name or description calls it a label, or another picture that goes with a scan."""
    name = name.partition("|")[0]  # Aperio's fields follow
    return bool(_PICTURE.search(name if len(name) < 300 else "".join(re.findall("<ImageType>(.*?)<", name))))


def all_pages(tiff: TiffFile) -> Iterator[TiffPage]:
    """Every image directory, sub-directories included."""
    for _, page in zip(range(_MAX_PAGES), tiff.pages, strict=False):
        yield page.aspage()
        if page.subifds:
            yield from (child.aspage() for child in page.aspage().pages or ())


def find_damage(tiff: TiffFile) -> tuple[str, ...]:
    file = tiff.filehandle
    pages = list(all_pages(tiff))
    if not pages or _chain_is_broken(tiff) or any(len(page.subifds or ()) != len(page.pages or ()) for page in pages):
        return ("the file ends before its last image",)
    for page in pages:
        ends = np.add(page.dataoffsets, page.databytecounts, dtype=np.int64)[np.flatnonzero(page.databytecounts)]
        if ends.max(initial=0) > file.size:
            return ("the file is cut short",)
        if names_a_picture(page.description) and ends.max(initial=0) < file.size - _TAIL_BYTES:
            continue  # de-identifying a slide wipes its label
        if not len(ends):
            return ("one of the file's images was never written",)
        if (
            page.is_tiled
            and len(ends) % math.ceil(page.imagewidth / page.tilewidth)
            and all(page.databytecounts[: len(ends)])
        ):
            return ("its tiles stop in the middle of a row, as if its writer had not finished",)
        # Raw pixels may be black, but not for a whole row of a scan; no compressed stream ends in a run of zeros.
        length = max(page.databytecounts) if page.compression == COMPRESSION.NONE else _TAIL_BYTES
        length = min(length, 1 << 20, int(ends.max()))
        file.seek(int(ends.max()) - length)
        if page.samplesperpixel > 1 and not file.read(length).strip(b"\0"):
            return ("the file's image data ends in zeros",)
    return ()


def _chain_is_broken(tiff: TiffFile) -> bool:
    """tifffile stops quietly at a directory that it cannot reach; in a whole file the last one points nowhere."""
    layout, file, last = tiff.tiff, tiff.filehandle, tiff.pages[-1]
    file.seek(last.offset)
    (tags,) = struct.unpack(layout.tagnoformat, file.read(layout.tagnosize))
    file.seek(last.offset + layout.tagnosize + tags * layout.tagsize)
    return not tags or file.read(layout.offsetsize) != bytes(layout.offsetsize)
