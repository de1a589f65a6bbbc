"""Which DICOM files make one slide."""

import struct
import warnings
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from wsi_engine.slide.base import MAX_SCAN_MPP

if TYPE_CHECKING:
    from pydicom import FileDataset

_WHOLE_SLIDE_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.6"
_PER_FRAME_GROUPS = 0x52009230


@dataclass(frozen=True)
class Header:
    series: str
    """Empty for a DICOM file that is no part of a slide."""
    scan_width_px: int = 0
    """0 for a label or overview picture."""
    pyramid: str = ""
    """Tells the scans of one series apart, where it has several."""
    is_fine_overview: bool = False
    """Called an overview, but with the scale of a scan. Bio-Formats writes a scan that has no pyramid so."""


def read_tags(file: BinaryIO) -> "FileDataset":
    """The tags before those of each frame, which take pydicom many seconds on a large slide. The file is left there."""
    from pydicom.filereader import read_partial

    return read_partial(file, stop_when=lambda tag, *_: tag >= _PER_FRAME_GROUPS)


def stated_mpp(tags: "FileDataset") -> tuple[float, float] | None:
    for group in tags.get("SharedFunctionalGroupsSequence", []):
        for measures in group.get("PixelMeasuresSequence", []):
            if (spacing := measures.get("PixelSpacing")) and all(spacing):
                return float(spacing[1]) * 1000, float(spacing[0]) * 1000  # that of the rows comes first
    width_mm, height_mm = tags.get("ImagedVolumeWidth"), tags.get("ImagedVolumeHeight")
    if width_mm and height_mm:
        return width_mm * 1000 / tags.TotalPixelMatrixColumns, height_mm * 1000 / tags.TotalPixelMatrixRows
    return None


def read_header(path: Path) -> Header | None:
    """None for a file that is not DICOM, or whose header is damaged."""
    try:
        stat = path.stat()
        return _read_header(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) if path.is_file() else None
    except OSError:
        return None


@lru_cache(maxsize=100_000)
def _read_header(path: Path, *_version: int) -> Header | None:
    with path.open("rb") as file:
        if file.read(132)[128:] != b"DICM":
            return None
        from pydicom.errors import BytesLengthException, InvalidDicomError

        file.seek(0)
        try:
            with warnings.catch_warnings(action="ignore"):
                tags = read_tags(file)
                if tags.SOPClassUID != _WHOLE_SLIDE_CLASS:
                    return Header("")
                series, pyramid = str(tags.SeriesInstanceUID), str(tags.get("PyramidUID", ""))
                if "VOLUME" in tags.ImageType:
                    return Header(series, int(tags.TotalPixelMatrixColumns), pyramid)
                mpp = stated_mpp(tags) if "OVERVIEW" in tags.ImageType else None
                return Header(series, is_fine_overview=bool(mpp and max(mpp) <= MAX_SCAN_MPP))
        except (
            InvalidDicomError,
            BytesLengthException,
            struct.error,
            AttributeError,
            EOFError,
            NotImplementedError,
            TypeError,
            ValueError,
        ):
            return None


def series_in(folder: Path) -> dict[str, list[Path]]:
    """The files of each slide in a folder, with its finest level first."""
    found: dict[str, list[tuple[int, Path]]] = {}
    for path in folder.iterdir():
        if (header := read_header(path)) and header.series:
            found.setdefault(header.series, []).append((-header.scan_width_px, path))
    return {series: [path for _, path in sorted(files)] for series, files in found.items()}
