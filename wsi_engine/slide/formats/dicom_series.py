"""A DICOM series as a slide. pydicom reads its tags, and the frames are decoded like any other stored tiles."""

import math
import struct
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.pixels.utils import expand_ybr422

from wsi_engine.common.arrays import Indices
from wsi_engine.errors import SlideError
from wsi_engine.geometry.grid import Box
from wsi_engine.slide.base import Reader, SlideInfo, TileError
from wsi_engine.slide.formats.codecs import check_jpeg_2000, decode_tile
from wsi_engine.slide.formats.dicom import read_header, series_in
from wsi_engine.slide.formats.dicom_frames import Instance, join_items, read_instance
from wsi_engine.slide.formats.direct import DirectReader, StoredImage, pyramid, stated_downsample, tile_counts
from wsi_engine.slide.formats.focal_planes import sharpest_plane
from wsi_engine.slide.integrity.levels import false_levels, without_levels
from wsi_engine.slide.scale import number

_OTHER_SCAN = "A file of this DICOM series shows something else than its finest one, and was not analysed."


class DicomImage(StoredImage):
    """One focal plane of one level. Its frames may lie in several files."""

    def __init__(self, parts: Sequence[Instance], tiles: Indices, frames: Indices) -> None:
        """`frames` has a column for each of these tiles: the number of its part, its offset and its byte count."""
        first = parts[0]
        table = np.zeros((3, 1, math.prod(tile_counts(first.size_px, first.tile_px))), np.int64)
        table[:, 0, tiles] = frames
        super().__init__(first.file, first.size_px, first.tile_px, table[1], table[2])
        self._files, self._part_of = [part.file for part in parts], table[0, 0]
        self._codec, self._colours = first.codec, first.tags.PhotometricInterpretation
        self._dtype = np.dtype(f"<u{first.tags.BitsAllocated // 8}")
        self._is_planar = first.codec == "rle" or first.tags.get("PlanarConfiguration") == 1
        is_lossy_jpeg = first.tags.file_meta.TransferSyntaxUID in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
        if is_lossy_jpeg and self._dtype.itemsize == 1:
            self._use_jpeg(None, tagged_ycbcr=self._colours != "RGB")
            return
        if self._dtype.itemsize > 1:
            self._find_bits()
        # YBR_ICT and YBR_RCT name a transform that a JPEG 2000 decoder undoes, if the stream has it.
        self._is_ycbcr = self._shows_ycbcr(stated=self._colours.startswith("YBR_FULL") and self._codec != "jpegxl")

    def prefetch(self, tiles: Sequence[tuple[int, int]]) -> None:
        indices = np.array([row * self.columns + column for column, row in tiles], int)
        for part, file in enumerate(self._files):
            own = indices[self._part_of[indices] == part]
            file.prefetch(zip(self._offsets[0, own].tolist(), self._counts[0, own].tolist(), strict=True))

    def segments(self, index: int) -> list[bytes]:
        frame = self._files[self._part_of.item(index)].read(self._offsets.item(index), self._counts.item(index))
        if not frame:
            return []
        stream = frame if self._codec == "raw" else join_items(frame)
        if self._codec == "jpeg2k":
            check_jpeg_2000(stream)
        if not stream.lstrip(b"\0"):
            raise TileError("a frame is all zeros")
        return [stream]

    def _samples(self, segments: list[bytes], index: int) -> NDArray[Any]:
        (stream,), (width, height) = segments, self.tile_px
        if self._codec == "jpeg":
            samples = decode_tile("jpeg8", stream, self.tile_px, colorspace="RGB", outcolorspace="RGB")
        elif self._codec not in ("raw", "rle"):
            samples = decode_tile(self._codec, stream, self.tile_px)
        else:
            if self._codec == "rle":
                import imagecodecs

                stream = bytes(imagecodecs.dicomrle_decode(stream, self._dtype))
            elif self._colours == "YBR_FULL_422":
                stream = expand_ybr422(stream, self._dtype.itemsize * 8)
            flat = np.frombuffer(stream, self._dtype, width * height * 3)
            samples = flat.reshape(3, height, width) if self._is_planar else flat.reshape(height, width, 3)
        if samples.shape == (3, height, width):
            return np.ascontiguousarray(samples.transpose(1, 2, 0))
        if samples.shape[2] != 3:
            raise ValueError("a frame has no colour")
        return samples


def count_scenes(path: Path) -> int:
    return len(_scans(path))


def open_scene(path: Path, scene: int) -> Reader:
    with ExitStack() as files, warnings.catch_warnings(action="ignore"):
        by_size: dict[tuple[int, ...], list[Instance]] = {}
        scans, damage = _scans(path), []
        for part in scans[scene]:
            try:
                instance = read_instance(path, files.enter_context(part.open("rb")))
            except (struct.error, AttributeError, EOFError, TypeError, ValueError):
                if not by_size:
                    raise
                damage.append("a file of the DICOM series cannot be read")
                continue
            by_size.setdefault(instance.size_px + instance.tile_px + _spacing_key(instance), []).append(instance)
            if not instance.is_whole:
                damage.append("a file of the DICOM series is cut short")
        levels = sorted(by_size.values(), key=lambda parts: (-parts[0].size_px[0], parts[0].mpp or ()))
        if _lacks_frames(levels[0]):
            damage.append("the finest level of the DICOM series lacks frames or files")
        base, images, notes = levels[0][0], [], []
        for parts in levels:
            planes = _planes(parts)
            # Each level by itself: files of one plane each come in no order.
            plane, note = sharpest_plane(path, planes)
            images.append(planes[plane])
            notes.append(note)
            planes[plane].downsample = stated_downsample(images[0], planes[plane], base.mpp, parts[0].mpp)
        lens: Any = next(iter(base.tags.get("OpticalPathSequence", [])), {})
        info = SlideInfo(
            path,
            "dicom",
            "direct",
            pyramid(images),
            Box(0, 0, *base.size_px),
            base.mpp,
            number(str(lens.get("ObjectiveLensPower"))),
            damage=tuple(dict.fromkeys(damage)),
            notes=notes[0],
            scenes=len(scans),
        )
        false = false_levels(DirectReader(info, images, files), images[0].busiest_boxes())
        if any("RESAMPLED" not in levels[stored][0].tags.ImageType for stored in false):
            info = replace(info, doubts=(_OTHER_SCAN,))
        return DirectReader(without_levels(info, false), images, files.pop_all())


def _spacing_key(instance: Instance) -> tuple[int, ...]:
    """Tells apart small levels that are padded to one size."""
    return tuple(round(10 * math.log(abs(mpp))) for mpp in instance.mpp or ())


def _scans(path: Path) -> list[list[Path]]:
    """The files of each scan in the series of this file, finest first."""
    own = read_header(path)
    parts = series_in(path.parent).get(own.series, []) if own else []
    headers = {part: header for part in parts if (header := read_header(part))}
    found: dict[str, list[Path]] = {}
    for part, header in headers.items():
        if header.scan_width_px:
            found.setdefault(header.pyramid, []).append(part)
    if "" in found:  # then the identifiers do not tell which file belongs where
        return [[part for part, header in headers.items() if header.scan_width_px]]
    if scans := list(found.values()) or [[part] for part, header in headers.items() if header.is_fine_overview]:
        return scans
    raise SlideError(f"{path}: its DICOM series has only a label or preview here. Put all its files in one folder.")


def _lacks_frames(parts: Sequence[Instance]) -> bool:
    first, frames = parts[0], sum(len(part.tiles) for part in parts)
    is_full = first.tags.get("DimensionOrganizationType") == "TILED_FULL"
    tiles = math.prod(tile_counts(first.size_px, first.tile_px))
    return (is_full and frames % tiles > 0) or len(parts) < int(first.tags.get("InConcatenationTotalNumber") or 0)


def _planes(parts: Sequence[Instance]) -> list[DicomImage]:
    """The focal planes of a level: the n-th has the n-th frame of each tile, or its last where it has fewer."""
    tiles, depths = (np.concatenate([getattr(part, name) for part in parts]) for name in ("tiles", "depths"))
    frames = np.hstack([[np.full(len(part.tiles), n), part.offsets, part.byte_counts] for n, part in enumerate(parts)])
    order = np.lexsort((depths, tiles))
    stored, firsts, counts = np.unique(tiles[order], return_index=True, return_counts=True)
    return [
        DicomImage(parts, stored, frames[:, order[firsts + np.minimum(plane, counts - 1)]])
        for plane in range(counts.max())
    ]
