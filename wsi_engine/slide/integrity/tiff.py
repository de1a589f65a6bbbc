"""Signs that a TIFF is not whole. Files that were cut short, padded with zeros or left half written often open."""

import math
import re
import struct
from collections.abc import Iterator

import numpy as np
from tifffile import COMPRESSION, TiffFile, TiffPage

_MAX_PAGES = 10_000
_TAIL_BYTES = 64
_GLASS_BYTES_A_PX = 0.1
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


def find_damage(tiff: TiffFile, scan: TiffPage | None = None) -> tuple[str, ...]:
    """`scan` is level 0 of the scan that is to be read; by default the largest image."""
    file = tiff.filehandle
    pages = list(all_pages(tiff))
    if not pages or _chain_is_broken(tiff) or any(len(page.subifds or ()) != len(page.pages or ()) for page in pages):
        return ("the file ends before its last image",)
    scan = scan or max(pages, key=lambda page: page.imagewidth * page.imagelength)
    has_levels = sum(page.is_tiled for page in pages) > 1
    for page in pages:
        ends = np.add(page.dataoffsets, page.databytecounts, dtype=np.int64)[np.flatnonzero(page.databytecounts)]
        if ends.max(initial=0) > file.size:
            return ("the file is cut short",)
        if page.offset != scan.offset and (names_a_picture(page.description) or (scan.is_tiled and not page.is_tiled)):
            continue  # de-identifying a slide wipes its label and macro pictures
        if not len(ends):
            return ("one of the file's images was never written",)
        # Writers leave out glass. Where there are levels, each shows what another lacks.
        is_prefix = page.is_tiled and all(page.databytecounts[: len(ends)])
        if not has_levels and is_prefix and len(ends) % math.ceil(page.imagewidth / page.tilewidth):
            return ("its tiles stop in the middle of a row, as if its writer had not finished",)
        # Raw pixels may be black, but not for a whole row of a scan; no compressed stream ends in a run of zeros.
        length = max(page.databytecounts) if page.compression == COMPRESSION.NONE else _TAIL_BYTES
        length = min(length, 1 << 20, int(ends.max()))
        file.seek(int(ends.max()) - length)
        if page.samplesperpixel > 1 and not file.read(length).strip(b"\0") and not is_filled_with_black(page):
            return ("the file's image data ends in zeros",)
    if _has_lost_tiles(scan, pages, file.size):
        return ("its index has lost tiles that the file still holds",)
    return ()


def is_filled_with_black(page: TiffPage) -> bool:
    """Whether an uncompressed image is black at a top corner and at a bottom one, but not all the way between them.

    One run of lost bytes cannot do that, so its writer fills what was not scanned with zeros.
    """
    if page.compression != COMPRESSION.NONE or page.dtype is None:
        return False
    width, height, file = page.imagewidth, page.imagelength, page.parent.filehandle
    tile_width, tile_height = (page.tilewidth, page.tilelength) if page.is_tiled else (width, page.rowsperstrip)
    pixel_bytes = page.dtype.itemsize * page.shaped[-1]

    def is_black(x: int, y: int) -> bool:
        index = y // tile_height * math.ceil(width / tile_width) + x // tile_width
        file.seek(page.dataoffsets[index] + (y % tile_height * tile_width + x % tile_width) * pixel_bytes)
        return not any(file.read(pixel_bytes))

    if not all(is_black(0, y) or is_black(width - 1, y) for y in (0, height - 1)):
        return False
    first = tile_height if page.is_tiled else 1
    rows = range(first, height - first, height // 16 + 1)
    return not all(is_black(x, y) for y in rows for x in range(0, width, width // 16 + 1))


def _has_lost_tiles(scan: TiffPage, pages: list[TiffPage], file_size: int) -> bool:
    """Whether, where the index lists no tiles, the file holds bytes that nothing claims, and more than glass takes."""
    offsets, counts = np.array(scan.dataoffsets, np.int64), np.array(scan.databytecounts, np.int64)
    stored = np.flatnonzero(counts)
    if not scan.is_tiled or len(stored) in (0, len(counts)):
        return False
    claims = [np.array([(0, 8), (file_size, 0)])]
    for page in pages:
        claims.append(np.column_stack([page.dataoffsets, page.databytecounts])[np.flatnonzero(page.databytecounts)])
        claims.append(np.array([(tag.valueoffset, tag.valuebytecount) for tag in page.tags] + [(page.offset, 0)]))
    spans = np.concatenate(claims).astype(np.int64)
    starts, ends = np.sort(spans[:, 0]), np.sort(spans.sum(axis=1))
    # The absent tiles before the first stored one and after each, and the free bytes in the same places.
    absent = np.diff(stored, prepend=-1, append=len(counts)) - 1
    first, after = offsets[stored[0]], (offsets + counts)[stored]
    free = np.append(
        first - ends[np.searchsorted(ends, first, "right") - 1], starts[np.searchsorted(starts, after)] - after
    )
    glass = min(1.25 * float(np.percentile(counts[stored], 10)), _GLASS_BYTES_A_PX * scan.tilewidth * scan.tilelength)
    return bool(((absent > 0) & (free > absent * glass + 1024)).any())


def _chain_is_broken(tiff: TiffFile) -> bool:
    """tifffile stops quietly at a directory that it cannot reach; in a whole file the last one points nowhere."""
    layout, file, last = tiff.tiff, tiff.filehandle, tiff.pages[-1]
    file.seek(last.offset)
    (tags,) = struct.unpack(layout.tagnoformat, file.read(layout.tagnosize))
    file.seek(last.offset + layout.tagnosize + tags * layout.tagsize)
    return not tags or file.read(layout.offsetsize) != bytes(layout.offsetsize)
