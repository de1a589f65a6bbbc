"""One file of a DICOM series: where its frames lie, in the file and on the slide."""

import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydicom import FileDataset, encaps, uid

from wsi_engine.common.arrays import Indices
from wsi_engine.slide.base import EXPORT, check_size, check_tile_size, not_brightfield, unsupported
from wsi_engine.slide.files import SharedFile
from wsi_engine.slide.formats.dicom import read_tags, stated_mpp
from wsi_engine.slide.formats.direct import tile_counts

_CODECS: dict[str, Sequence[str]] = {
    "raw": [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian],
    "jpeg": [uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1],
    "jpegls": uid.JPEGLSTransferSyntaxes,
    "jpeg2k": uid.JPEG2000TransferSyntaxes,
    "jpegxl": [f"1.2.840.10008.1.2.4.{number}" for number in (110, 111, 112)],
    "rle": uid.RLETransferSyntaxes,
}
_ITEM, _LAST_ITEM = b"\xfe\xff\x00\xe0", b"\xfe\xff\xdd\xe0"
_ITEM_HEADER_BYTES = 8
_MAX_TAG_BYTES = 1 << 29
# Elements by their encoded tag and, in explicit syntaxes, their type.
_PIXEL_DATA = re.compile(rb"\xe0\x7f\x10\x00(?:O[BW]\0\0)?(.{4})", re.DOTALL)
_EXTENDED_OFFSETS = re.compile(rb"\xe0\x7f\x01\x00OV\0\0(.{4})", re.DOTALL)
_COLUMN, _ROW = (
    re.compile(rb"\x48\x00" + element + rb"\x02(?:SL\x04\0|\x04\0\0\0)(.{4})", re.DOTALL)
    for element in (b"\x1e", b"\x1f")
)
_DEPTH = re.compile(rb"\x40\x00\x4a\x07(?:DS.\0|.\0\0\0) *([-+.\deE]+)", re.DOTALL)


@dataclass(frozen=True, eq=False)
class Instance:
    """The arrays have an entry for each frame."""

    file: SharedFile
    tags: FileDataset
    codec: str
    size_px: tuple[int, int]
    tile_px: tuple[int, int]
    offsets: Indices
    byte_counts: Indices
    tiles: Indices
    """The number of the frame's tile, row by row."""
    depths: Indices
    """Sorts the frames of one tile by focal plane."""
    is_whole: bool

    @property
    def mpp(self) -> tuple[float, float] | None:
        return stated_mpp(self.tags)


def read_instance(path: Path, file: BinaryIO) -> Instance:
    tags, shared = read_tags(file), SharedFile(file)
    syntax = tags.file_meta.TransferSyntaxUID
    codec = next((name for name, syntaxes in _CODECS.items() if syntax in syntaxes), None)
    if not codec:
        raise unsupported(path, f"uses the DICOM transfer syntax {syntax.name}", EXPORT)
    if tags.SamplesPerPixel != 3:
        raise not_brightfield(path, f"it has {tags.SamplesPerPixel} sample(s) a pixel, not RGB")
    size_px, tile_px = (tags.TotalPixelMatrixColumns, tags.TotalPixelMatrixRows), (tags.Columns, tags.Rows)
    check_size(path, *size_px, tiled=True)
    check_tile_size(path, *tile_px)
    frames, (columns, rows) = int(tags.get("NumberOfFrames", 1)), tile_counts(size_px, tile_px)
    if not 0 < frames < shared.size // _ITEM_HEADER_BYTES or columns * rows > 50_000_000:
        raise ValueError("the number of its frames is impossible")
    rest = _read_to_pixels(file)
    if codec == "raw":
        samples = 2 if tags.PhotometricInterpretation == "YBR_FULL_422" else 3
        counts = np.full(frames, math.prod(tile_px) * samples * tags.BitsAllocated // 8)
        offsets = file.tell() + np.arange(frames) * counts
        is_whole = offsets[-1] + counts[-1] <= shared.size and any(_read_at(file, int(offsets[-1]), int(counts[-1])))
    else:
        offsets, counts, is_whole = _find_items(file, rest, frames)

    x, y = (np.frombuffer(b"".join(each.findall(rest)), "<i4").astype(np.int64) - 1 for each in (_COLUMN, _ROW))
    if tags.get("DimensionOrganizationType") == "TILED_FULL" or not len(x):
        depths, tiles = np.divmod(np.arange(frames) + tags.get("ConcatenationFrameOffsetNumber", 0), columns * rows)
    else:
        if not len(x) == len(y) == frames:
            raise ValueError("its frames and their positions differ in number")
        if (x % tile_px[0]).any() or (y % tile_px[1]).any() or min(x.min(), y.min()) < 0:
            raise unsupported(path, "has frames that lie on no grid", EXPORT)
        if x.max() >= columns * tile_px[0] or y.max() >= rows * tile_px[1]:
            raise ValueError("a frame lies outside the image")
        tiles, stated = y // tile_px[1] * columns + x // tile_px[0], [float(z) for z in _DEPTH.findall(rest)]
        depths = np.unique(stated, return_inverse=True)[1] if len(stated) == frames else np.zeros(frames, np.int64)
    return Instance(shared, tags, codec, size_px, tile_px, offsets, counts, tiles, depths, bool(is_whole))


def _read_to_pixels(file: BinaryIO) -> bytes:
    """The encoded tags from here to the pixel data, at whose value the file is left."""
    start, rest = file.tell(), b""
    while len(rest) < _MAX_TAG_BYTES and (more := file.read(max(1 << 16, len(rest)))):
        rest += more
        # The offsets in this table could spell anything.
        table = _EXTENDED_OFFSETS.search(rest)
        found = _PIXEL_DATA.search(rest, table.end() + int.from_bytes(table[1], "little") if table else 0)
        if found and len(rest) >= found.start() + 12:
            file.seek(start + found.end())
            return rest[: found.start()]
    raise ValueError("it has no pixel data")


def _find_items(file: BinaryIO, rest: bytes, frames: int) -> tuple[Indices, Indices, bool]:
    """Each compressed frame's offset and byte count, with the headers of its items, and whether the last is there."""
    listed = np.array(encaps.parse_basic_offsets(file), np.int64)
    if table := _EXTENDED_OFFSETS.search(rest):
        listed = np.frombuffer(rest, "<i8", int.from_bytes(table[1], "little") // 8, table.end())
    # A basic table's 32 bits overflow in a file of more than 4 GB.
    is_listed = len(listed) == frames and (np.diff(listed) > 0).all()
    offsets = (listed[:-1] + file.tell()).tolist() if is_listed else []
    at, items = file.tell() + (int(listed[-1]) if is_listed else 0), []
    while (head := _read_at(file, at, _ITEM_HEADER_BYTES + 4)).startswith(_ITEM) and len(head) >= _ITEM_HEADER_BYTES:
        items.append((at, head[_ITEM_HEADER_BYTES:]))
        at += _ITEM_HEADER_BYTES + struct.unpack_from("<I", head, 4)[0]
    if len(offsets) + len(items) > frames:  # a frame may be split into items: only its first begins as a stream does
        items = [item for item in items if item[1][:3] == items[0][1][:3]][: frames - len(offsets)]
    offsets += [offset for offset, _ in items]
    is_whole = head.startswith(_LAST_ITEM) and len(offsets) == frames
    # Frames that were not found get a place past the end of the file.
    edges = np.array([*offsets, at, *range(1 << 60, (1 << 60) + frames - len(offsets))], np.int64)
    return edges[:-1], np.minimum(np.diff(edges), 1 << 40), is_whole


def _read_at(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def join_items(frame: bytes) -> bytes:
    """A compressed frame's stream, from its items."""
    at, parts = 0, []
    while frame.startswith(_ITEM, at):
        start = at + _ITEM_HEADER_BYTES
        at = start + int.from_bytes(frame[start - 4 : start], "little")
        parts.append(frame[start:at])
    return b"".join(parts)
