"""Choosing a reader. This is the boundary at which the libraries' errors become ours."""

import errno
import importlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, cast

from wsi_engine.common.names import STORE_MANIFEST, STORE_NAME
from wsi_engine.common.remote.path import RemotePath
from wsi_engine.errors import NotASlideError, SlideError, TransientError, UnsupportedError, WsiEngineError, explain
from wsi_engine.slide.base import CONVERT, COPY_AGAIN, EXPORT, MAX_SCENES, Reader, damaged, unsupported
from wsi_engine.slide.files import is_file, is_zarr
from wsi_engine.slide.formats import dicom

IMAGE_SUFFIXES = frozenset({".bmp", ".j2k", ".jp2", ".jpeg", ".jpf", ".jpg", ".jpx", ".png", ".webp"})
SLIDE_SUFFIXES = frozenset(
    {".avs", ".bif", ".btf", ".czi", ".dcm", ".mrxs", ".ndpi", ".ptif", ".qptiff", ".scn", ".svs", ".svslide"}
    | {".tf2", ".tf8", ".tif", ".tiff", ".vms", ".vmu"}
)
UNREAD_FORMATS = {
    ".i2syntax": ("Philips iSyntax", EXPORT),
    ".isyntax": ("Philips iSyntax", EXPORT),
    ".kfb": ("KFBIO", EXPORT),
    ".lif": ("Leica LIF", CONVERT),
    ".mds": ("Motic MDS", EXPORT),
    ".mdsx": ("Motic MDSX", EXPORT),
    ".nd2": ("Nikon ND2", CONVERT),
    ".sdpc": ("Sqray SDPC", EXPORT),
    ".tmap": ("UNIC TMAP", EXPORT),
    ".vsi": ("Olympus VSI", CONVERT),
    ".zvi": ("Zeiss ZVI", CONVERT),
}
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TRANSIENT_ERRNOS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE, errno.EHOSTDOWN)


class _Format(Protocol):
    """A module of `formats`."""

    def count_scenes(self, path: Path) -> int: ...

    def open_scene(self, path: Path, scene: int) -> Reader: ...


def open_slide(path: Path, scene: int | None = None) -> Reader:
    """Open a slide or image, or raise SlideError. The caller closes it.

    Scenes count from 0. Without one, a file that has several is refused, so that none is ever dropped.
    """
    with _as_our_errors(path):
        reader = _format_of(path).open_scene(path, scene or 0)
    if scene is None and reader.info.scenes > 1:
        reader.close()
        raise UnsupportedError(
            f"{path}: holds {reader.info.scenes} scenes, where one picture is needed. Save each as a file of its own."
        )
    return reader


def count_scenes(path: Path) -> int:
    """How many separate scans a file holds. This may decode pixels, and raises as `open_slide` does."""
    with _as_our_errors(path):
        count = _format_of(path).count_scenes(path)
    if count > MAX_SCENES:
        raise unsupported(path, f"holds more than {MAX_SCENES:,} scenes", "Export it in parts.")
    return count


@contextmanager
def _as_our_errors(path: Path) -> Iterator[None]:
    # These log what they find wrong with a file; we find it too, and say it once.
    for library in ("tifffile", "imagecodecs"):
        if not (logger := logging.getLogger(library)).handlers:
            logger.addHandler(logging.NullHandler())
            logger.propagate = False
    try:
        yield
    except WsiEngineError:
        raise
    except FileNotFoundError as error:
        raise SlideError(f"{path}: no such file. Check the path.") from error
    except PermissionError as error:
        raise SlideError(f"{path}: permission denied. Ask for the right to read it.") from error
    except Exception as error:  # a parser that meets random bytes may raise anything
        if isinstance(error, OSError) and error.errno in (errno.ELOOP, errno.ENOTDIR, errno.ENAMETOOLONG):
            raise SlideError(f"{path}: {explain(error)}. Check the path.") from error
        if isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS:
            raise TransientError(
                f"{path}: cannot be read ({explain(error)}). Check the disk, and run again."
            ) from error
        raise damaged(path, explain(error)) from error


def _format_of(path: Path) -> _Format:
    """Imported only now, since each has libraries that take a while to load."""
    return cast(_Format, importlib.import_module(f"wsi_engine.slide.formats.{_name_of_format(path)}"))


def _name_of_format(path: Path) -> str:
    if is_zarr(path):
        if isinstance(path, RemotePath) and (path.name == STORE_NAME or is_file(path / STORE_MANIFEST)):
            raise NotASlideError(f"{path}: is a tile store, which is read only from a disk. Copy it to one.")
        return "ome_zarr"
    # Listing it raises if it was the folder's permissions that ended the search here.
    if path.is_dir() and next(path.iterdir(), None) is None:
        raise NotASlideError(f"{path}: is an empty folder. Check the path, or that its share is mounted.")
    if path.exists() and not path.is_file():
        raise NotASlideError(f"{path}: is neither a slide's file nor one of our tile stores. Give one of those.")
    with path.open("rb") as file:
        start = file.read(16)
    suffix = path.suffix.lower()
    if path.name.startswith("._"):
        raise NotASlideError(f"{path}: is macOS's note on another file, not a slide. Give the file without the '._'.")
    if suffix in UNREAD_FORMATS:
        name, remedy = UNREAD_FORMATS[suffix]
        raise unsupported(path, f"is in the {name} format", remedy)
    # Before TIFF, since a DICOM file may be one too.
    if header := dicom.read_header(path):
        if not header.series:
            raise NotASlideError(f"{path}: is a DICOM file, but not of a whole slide. Give a whole-slide series.")
        return "dicom_series"
    if start.startswith(b"ZISRAWFILE"):
        return "czi"

    from wsi_engine.slide.formats.image import image_format

    # A .mrxs file is itself a JPEG: a preview, which must not pass for the slide when its data folder is missing.
    if image_format(start) and suffix != ".mrxs":
        return "image"

    from wsi_engine.slide.formats.openslide import vendor_of

    if vendor_of(path) not in (None, "generic-tiff", "dicom"):
        return "scanner"
    # Other makers' files are TIFFs too, but may hold only previews.
    if start.startswith(_TIFF_MAGIC) and suffix in SLIDE_SUFFIXES | IMAGE_SUFFIXES | {""}:
        return "tiff"
    if suffix == ".mrxs":
        raise SlideError(f"{path}: its data folder {path.stem!r} is missing or incomplete. Copy it beside the file.")
    if suffix in SLIDE_SUFFIXES | IMAGE_SUFFIXES:
        cause = "is not a slide, or is damaged: no reader knows its content" if start else "is empty"
        raise SlideError(f"{path}: {cause}. {COPY_AGAIN}")
    raise NotASlideError(
        f"{path}: is not a slide or image in a format that we read. If it is a scan, export it as TIFF."
    )
