"""OpenSlide reads only local files. These give it one for a remote slide, and leave a local slide as it is."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

from wsi_engine.common.remote.file import RemoteFile
from wsi_engine.common.remote.path import RemotePath
from wsi_engine.slide.files import companions

_NOT_KNOWN_BY_TIFF_TAGS = (".mrxs", ".ndpi", ".svslide", ".vms", ".vmu")


@contextmanager
def whole_copy(path: Path) -> Iterator[Path]:
    if not isinstance(path, RemotePath):
        yield path
        return
    with path.copied(companions(path)) as folder:
        yield folder / path.name


@contextmanager
def described_copy(path: Path) -> Iterator[Path]:
    """Enough to name a slide's format, and to describe a TIFF: its directories, with holes in the place of pixels."""
    if not isinstance(path, RemotePath) or path.suffix.lower() in _NOT_KNOWN_BY_TIFF_TAGS:
        with whole_copy(path) as copy:
            yield copy
        return
    with path.open("rb") as file, tempfile.TemporaryDirectory() as folder:
        if not isinstance(file, RemoteFile):  # its server has no ranges, so it is here already
            with whole_copy(path) as copy:
                yield copy
            return
        spans = _directories(file)
        file.prefetch(spans)
        with (copy := Path(folder, "slide.tif")).open("wb") as sparse:
            sparse.truncate(file.size)
            for offset, count in spans:
                if content := file.read_at(offset, count):
                    sparse.seek(offset)
                    sparse.write(content)
        yield copy


def _directories(file: RemoteFile) -> list[tuple[int, int]]:
    """The offsets and byte counts of a TIFF's header, directories and tags, as far as they can be parsed."""
    from tifffile import TiffFile

    from wsi_engine.slide.integrity.tiff import all_pages

    values: list[tuple[int, int]] = []
    # The reader says what is wrong with the file, and closing it raises if the server was at fault.
    with suppress(Exception), TiffFile(cast(BinaryIO, file), _multifile=False) as tiff:
        for page in all_pages(tiff):
            values += [(tag.valueoffset, tag.valuebytecount) for tag in page.tags]
        len(tiff.pages)  # reads each directory's link to the next
    return [*file.parsed, *values]
