"""JPEG and JPEG 2000 streams: what their headers say, and decoding that refuses damaged data."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, cast

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from wsi_engine.common.arrays import Pixels
from wsi_engine.slide.base import TileError

JPEG_START = b"\xff\xd8"
JPEG_2000_START = b"\xff\x4f\xff\x51"
_END = b"\xff\xd9"
_MARKER = re.compile(rb"\xff[\xc0-\xfe]")
_FRAMES, _LOSSLESS, _SCAN, _JFIF, _ADOBE = (0xC0, 0xC1, 0xC2), 0xC3, 0xDA, 0xE0, 0xEE
_ADOBE_SEGMENT = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"
"""Its next byte says whether the components are YCbCr."""
_ZERO_RUN = bytes(1024)


def jpeg_start(tables: bytes | None, *, is_ycbcr: bool) -> bytes:
    """What goes before `jpeg_body` of a tile, to make a whole stream whose components are taken as we say."""
    return JPEG_START + _ADOBE_SEGMENT + bytes([is_ycbcr]) + (jpeg_body(tables)[:-2] if tables else b"")


def jpeg_body(stream: bytes) -> bytes:
    """A stream less its start and the application segments after that, which may name another colour space."""
    if not stream.startswith(JPEG_START):
        raise ValueError("a tile is no JPEG stream")
    at = 2
    while b"\xff\xe0" <= stream[at : at + 2] <= b"\xff\xef":
        at += 2 + int.from_bytes(stream[at + 2 : at + 4])
    return stream[at:]


def jpeg_says_ycbcr(stream: bytes) -> bool | None:
    """Whether a colour JPEG's own header calls for YCbCr or for RGB. Aperio's say neither."""
    segments = {segment[1]: segment[4:] for segment in _jpeg_segments(stream)}
    frame = next((segments[kind] for kind in _FRAMES if kind in segments), b"")
    if len(set(frame[7::3])) > 1 or _JFIF in segments:  # only chroma is ever subsampled
        return True
    if _ADOBE in segments:
        return segments[_ADOBE][11:12] == b"\x01"
    return False if frame[6::3] == b"RGB" else None


def is_ordinary_jpeg(stream: bytes) -> bool:
    """Whether it is neither lossless nor of 12 bits."""
    return not any(
        each[1] == _LOSSLESS or (each[1] in _FRAMES and each[4:5] == b"\x0c") for each in _jpeg_segments(stream)
    )


def decode_jpeg(stream: bytes, **options: Any) -> Pixels:
    """Raises ValueError for corrupt data, which libjpeg would only warn of, and fill with grey."""
    try:
        return cast(Pixels, simplejpeg.decode_jpeg(stream, strict=True, **options))
    except ValueError as error:
        if "extraneous bytes" not in str(error):
            raise
    # Some cameras and scanners leave bytes between the header's segments, or zeros before the end marker.
    data = JPEG_START + b"".join(_jpeg_segments(stream)).rpartition(_END)[0].rstrip(b"\0")
    for zeros in range(3):  # the data itself may end in some
        with suppress(ValueError):
            return cast(Pixels, simplejpeg.decode_jpeg(data + bytes(zeros) + _END, strict=True, **options))
    raise ValueError("corrupt JPEG data")


def _jpeg_segments(stream: bytes) -> Iterator[bytes]:
    """Each segment of the header, with its marker. The last runs on to the end of the stream."""
    at = 2
    while marker := _MARKER.search(stream, at):
        start = marker.start()
        at = len(stream) if stream[start + 1] == _SCAN else start + 2 + int.from_bytes(stream[start + 2 : start + 4])
        yield stream[start:at]


def jpeg_2000_shape(stream: bytes) -> tuple[int, int, int]:
    """The height, the width and the number of components that a stream claims."""
    start = stream.index(JPEG_2000_START) + 8
    right, bottom, left, top, components = struct.unpack_from(">4I16xH", stream, start)
    return bottom - top, right - left, components


def check_jpeg_2000(stream: bytes) -> None:
    """Refuse zeroed data, which OpenJPEG decodes without a word."""
    start = max(0, stream.find(JPEG_2000_START))
    if stream.rfind(_END) < len(stream) - 16 or stream.find(_ZERO_RUN, start) >= 0:
        raise TileError("a JPEG 2000 stream is cut short or partly zeroed")


def decode_tile(codec: str, stream: bytes, tile_px: tuple[int, int], **options: Any) -> NDArray[Any]:
    """Decode with one of imagecodecs' image codecs, as (y, x, sample). A stream cannot claim more than its tile."""
    import imagecodecs

    width, height = tile_px
    if codec == "jpeg2k" and np.prod(jpeg_2000_shape(stream), dtype=float) > width * height * 4:
        raise ValueError("a tile has the wrong size")
    room = np.empty(width * height * 8, np.uint8).data  # four samples of 16 bits
    return np.atleast_3d(getattr(imagecodecs, f"{codec}_decode")(stream, out=room, **options))
