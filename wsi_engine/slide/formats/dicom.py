"""Which DICOM files make one slide."""

import struct
import warnings
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

_WHOLE_SLIDE_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.6"
_TAGS = ["SOPClassUID", "SeriesInstanceUID", "ImageType", "TotalPixelMatrixColumns"]


@dataclass(frozen=True)
class Header:
    series: str
    """Empty for a DICOM file that is no part of a slide."""
    scan_width_px: int
    """0 for a label or overview picture."""
    resampled: bool = False


def is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def read_header(path: Path) -> Header | None:
    """None for a file that is not DICOM, or whose header is damaged."""
    try:
        stat = path.stat()
        return _read_header(path, stat.st_size, stat.st_mtime_ns) if path.is_file() else None
    except OSError:
        return None


@lru_cache(maxsize=100_000)
def _read_header(path: Path, _size: int, _time_ns: int) -> Header | None:
    if not is_dicom(path):
        return None
    import pydicom
    from pydicom.errors import BytesLengthException, InvalidDicomError

    try:
        with warnings.catch_warnings(action="ignore"):
            tags = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=list(_TAGS))
            if tags.SOPClassUID != _WHOLE_SLIDE_CLASS:
                return Header("", 0)
            width_px = int(tags.TotalPixelMatrixColumns) * ("VOLUME" in tags.ImageType)
            return Header(str(tags.SeriesInstanceUID), width_px, "RESAMPLED" in tags.ImageType)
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


def find_damage(path: Path, opened_width_px: int) -> tuple[str, ...]:
    """OpenSlide passes over a file of the series that it cannot parse, and offers a coarser level as level 0."""
    header = read_header(path)
    if header is None or header.scan_width_px > opened_width_px:
        return ("the finest level of the DICOM series cannot be read",)
    return ()


def find_doubts(path: Path) -> tuple[str, ...]:
    """`path` is the finest file of its series."""
    doubt = "The finest level of this DICOM series is a smaller copy; the file of the scan itself may be missing."
    return (doubt,) if (header := read_header(path)) and header.resampled else ()
