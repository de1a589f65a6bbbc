"""Choosing a reader. This is the boundary at which the libraries' errors become ours."""

import errno
import logging
from pathlib import Path

from wsi_engine.errors import NotASlideError, SlideError, TransientError, WsiEngineError, explain
from wsi_engine.slide.base import COPY_AGAIN, Reader
from wsi_engine.slide.formats import dicom
from wsi_engine.slide.formats.image import JPEG_MAGIC, PNG_MAGIC, open_image

IMAGE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg"})
SLIDE_SUFFIXES = frozenset(
    {".avs", ".bif", ".btf", ".czi", ".dcm", ".mrxs", ".ndpi", ".ptif", ".qptiff", ".scn", ".svs", ".svslide"}
    | {".tf2", ".tf8", ".tif", ".tiff", ".vms", ".vmu"}
)
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PASSING = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE, errno.EHOSTDOWN)


def open_slide(path: Path) -> Reader:
    """Open a slide or image, or raise SlideError. The caller closes it."""
    # These log what they find wrong with a file; we find it too, and say it once.
    for library in ("tifffile", "imagecodecs"):
        if not (logger := logging.getLogger(library)).handlers:
            logger.addHandler(logging.NullHandler())
            logger.propagate = False
    try:
        return _open(path)
    except WsiEngineError:
        raise
    except FileNotFoundError as error:
        raise SlideError(f"{path}: no such file. Check the path.") from error
    except PermissionError as error:
        raise SlideError(f"{path}: permission denied. Ask for the right to read it.") from error
    except Exception as error:  # a parser that meets random bytes may raise anything
        if isinstance(error, OSError) and error.errno in (errno.ELOOP, errno.ENOTDIR, errno.ENAMETOOLONG):
            raise SlideError(f"{path}: {explain(error)}. Check the path.") from error
        if isinstance(error, OSError) and error.errno in _PASSING:
            raise TransientError(
                f"{path}: cannot be read ({explain(error)}). Check the disk, and run again."
            ) from error
        raise SlideError(f"{path}: is damaged or cut short ({explain(error)}). {COPY_AGAIN}") from error


def _open(path: Path) -> Reader:
    # Listing it raises if it was the folder's permissions that ended the search here.
    if path.is_dir() and next(path.iterdir(), None) is None:
        raise NotASlideError(f"{path}: is an empty folder. Check the path, or that its share is mounted.")
    if path.exists() and not path.is_file():
        raise NotASlideError(f"{path}: is neither a slide's file nor one of our tile stores. Convert it to OME-TIFF.")
    with path.open("rb") as file:
        magic = file.read(4)
    suffix = path.suffix.lower()
    if path.name.startswith("._"):
        raise NotASlideError(f"{path}: is macOS's note on another file, not a slide. Give the file without the '._'.")
    # A .mrxs file is itself a JPEG: a preview, which must not pass for the slide when its data folder is missing.
    if magic.startswith((PNG_MAGIC, JPEG_MAGIC)) and suffix != ".mrxs":
        return open_image(path, is_png=magic == PNG_MAGIC)
    is_tiff = magic in _TIFF_MAGIC

    import openslide

    from wsi_engine.slide.formats.scanner import open_scanner_file
    from wsi_engine.slide.formats.tiff import open_tiff

    if openslide.OpenSlide.detect_format(path) not in (None, "generic-tiff"):
        try:
            return open_scanner_file(path)
        except openslide.OpenSlideError as error:
            if "no pyramid levels" in str(error).lower():
                raise SlideError(
                    f"{path}: its DICOM series has only a label or preview here. Put all its files in one folder."
                ) from error
            if not (is_tiff and "compression" in str(error).lower()):
                raise
            return open_tiff(path)
    # Other makers' files are TIFFs too (.vsi), but hold only previews.
    if is_tiff and suffix in SLIDE_SUFFIXES | IMAGE_SUFFIXES | {""}:
        return open_tiff(path)
    if suffix == ".mrxs":
        raise SlideError(f"{path}: its data folder {path.stem!r} is missing or incomplete. Copy it beside the file.")
    header = dicom.read_header(path)
    if header and not header.series:
        raise NotASlideError(f"{path}: is a DICOM file, but not of a whole slide. Give a whole-slide series.")
    if suffix in SLIDE_SUFFIXES | IMAGE_SUFFIXES:
        cause = "is not a slide, or is damaged: no reader knows its content" if magic else "is empty"
        raise SlideError(f"{path}: {cause}. {COPY_AGAIN}")
    raise NotASlideError(f"{path}: is not a slide or image in a format that we read. Convert it to OME-TIFF.")
