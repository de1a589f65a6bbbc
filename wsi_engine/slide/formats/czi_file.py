"""The container of a CZI file: its directory of subblocks, their pixels, and its metadata.

Zeiss's pylibCZIrw refuses some JPEG XR files and needs a path; czifile has no current release for Python 3.11.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from wsi_engine.geometry.grid import Box
from wsi_engine.slide.base import TileError, check_size, not_brightfield, unsupported
from wsi_engine.slide.files import SharedFile
from wsi_engine.slide.formats.codecs import decode_jpeg, decode_tile

_SEGMENT = struct.Struct("<16sqq")
"""Every segment starts with its kind, the bytes that it has room for, and those that it uses."""
_ENTRY = struct.Struct("<2siqii6xi")
_DIMENSION = struct.Struct("<4sii4xi")
_PIXEL_TYPES = {3: ("u1", 3), 4: ("<u2", 3), 9: ("u1", 4)}
"""Those in colour: the type of a sample, and how many a pixel has, blue first."""
_RAW, _JPEG, _JPEG_XR, _ZSTD, _ZSTD_WITH_HEADER = 0, 1, 4, 5, 6
_DOWNSAMPLES = sorted({base**power for base in (2, 3) for power in range(13)})


@dataclass(frozen=True, eq=False)
class Subblock:
    position: int
    pixel_type: int
    compression: int
    is_elsewhere: bool
    box: Box
    """In full-size pixels, from the file's own origin."""
    size_px: tuple[int, int]
    downsample: int
    scene: tuple[int, ...]
    """Its scene, and its time point, channel and any other dimension that makes it a picture of its own."""
    depth: int
    order: int
    """Where subblocks overlap, the higher is on top."""
    byte_count: int = 0

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(_PIXEL_TYPES[self.pixel_type][0])


class CziFile:
    def __init__(self, path: Path, file: SharedFile) -> None:
        self._path, self._file = path, file
        directory_at, self._metadata_at, self._is_pending = struct.unpack("<qqi", file.read(_SEGMENT.size + 52, 20))
        listed = sorted(_entries(self._segment(directory_at, b"ZISRAWDIRECTORY")), key=lambda each: each.position)
        ends = [each.position for each in listed[1:]] + [
            min(at for at in (directory_at, self._metadata_at, 1 << 62) if at > listed[-1].position)
        ]
        self._subblocks = [
            replace(each, byte_count=max(1, min(end, file.size) - each.position))
            for each, end in zip(listed, ends, strict=True)
        ]

    def _segment(self, position: int, kind: bytes) -> bytes:
        if not 0 < position <= self._file.size - _SEGMENT.size:
            raise TileError("a part of it is missing")
        found, room, used = _SEGMENT.unpack(self._file.read(position, _SEGMENT.size))
        if found.rstrip(b"\0") != kind:
            raise TileError("a part of it is not where it is listed")
        return self._file.read(position + _SEGMENT.size, used or room)

    def metadata(self) -> ElementTree.Element:
        if not self._metadata_at:
            return ElementTree.Element("ImageDocument")
        segment = self._segment(self._metadata_at, b"ZISRAWMETADATA")
        return ElementTree.fromstring(segment[256 : 256 + int.from_bytes(segment[:4], "little")].rstrip(b"\0"))

    def scenes(self) -> list[list[Subblock]]:
        """The subblocks of each scene in colour; of a file with none, all as one."""
        found: dict[tuple[int, ...], list[Subblock]] = {}
        for subblock in self._subblocks:
            if subblock.pixel_type in _PIXEL_TYPES:
                found.setdefault(subblock.scene, []).append(subblock)
        return [found[scene] for scene in sorted(found)] or [self._subblocks]

    def check(self, subblocks: Sequence[Subblock]) -> None:
        """Refuse a scene that we cannot decode."""
        for each in subblocks:
            if each.pixel_type not in _PIXEL_TYPES:
                raise not_brightfield(self._path, "its channels are grey, or not of 8 or 16 bits")
            if each.compression not in (_RAW, _JPEG, _JPEG_XR, _ZSTD, _ZSTD_WITH_HEADER):
                raise unsupported(self._path, f"uses CZI compression {each.compression}")
            if each.is_elsewhere:
                raise unsupported(self._path, "is a CZI in several files")
            check_size(self._path, *each.size_px, tiled=False)

    def find_damage(self) -> tuple[str, ...]:
        if self._is_pending:
            return ("its writer had not finished",)
        try:
            self._segment(self._subblocks[-1].position, b"ZISRAWSUBBLOCK")
        except TileError:
            return ("the file is cut short",)
        return ()

    def decode(self, subblock: Subblock) -> NDArray[Any]:
        """Its samples, as RGB."""
        segment = self._segment(subblock.position, b"ZISRAWSUBBLOCK")
        metadata_bytes, data_bytes, dimensions = struct.unpack_from("<i4xq28xi", segment)
        start = max(256, 16 + _ENTRY.size + dimensions * _DIMENSION.size) + metadata_bytes
        data, (width, height) = segment[start : start + data_bytes], subblock.size_px
        if not data[-(1 << 16) :].strip(b"\0") and subblock.compression != _RAW:
            raise ValueError("a subblock ends in zeros")
        if subblock.compression == _JPEG:
            return decode_jpeg(data, buffer=np.empty(width * height * 3, np.uint8))
        if subblock.compression == _JPEG_XR:  # ZEN writes some streams a pixel larger than it lists them
            samples = decode_tile("jpegxr", data, (width + 1, height + 1))[:height, :width, :3]
            if (samples.shape[2], samples.dtype) != (3, subblock.dtype):
                raise ValueError("a subblock has other samples than it lists")
            return samples
        shape = (height, width, _PIXEL_TYPES[subblock.pixel_type][1])
        if subblock.compression != _RAW:
            header = data[: data[0]] if subblock.compression == _ZSTD_WITH_HEADER else b""
            data = bytes(imagecodecs.zstd_decode(data[len(header) :], out=math.prod(shape) * subblock.dtype.itemsize))
            if header[1:3] == b"\x01\x01" and subblock.dtype.itemsize == 2:  # all the low bytes come first
                data = np.frombuffer(data, np.uint8).reshape(2, -1).T.tobytes()
        return np.frombuffer(data, subblock.dtype, math.prod(shape)).reshape(shape)[..., 2::-1].copy()


def _entries(directory: bytes) -> Iterator[Subblock]:
    at = 128
    for _ in range(int.from_bytes(directory[:4], "little")):
        schema, pixel_type, position, part, compression, count = _ENTRY.unpack_from(directory, at)
        if schema != b"DV":
            raise ValueError("its directory cannot be read")
        at += _ENTRY.size
        listed = _DIMENSION.iter_unpack(directory[at : at + count * _DIMENSION.size])
        dimensions = {name.rstrip(b"\0"): values for name, *values in listed}
        at += count * _DIMENSION.size
        (x, width, stored_width), (y, height, stored_height) = dimensions[b"X"], dimensions[b"Y"]
        size_px = (stored_width or width, stored_height or height)
        ratio = max(width, height) / max(size_px)
        downsample = 1 if ratio == 1 else min(_DOWNSAMPLES, key=lambda each: abs(math.log(each / ratio)))
        depth, order, *scene = (dimensions.get(bytes([name]), [0])[0] for name in b"ZMSTCRIHV")
        box = Box(x, y, x + width, y + height)
        yield Subblock(
            position, pixel_type, compression, part != 0, box, size_px, downsample, tuple(scene), depth, order
        )
