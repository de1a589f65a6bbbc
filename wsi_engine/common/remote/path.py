"""A URL as a `Path`, so that finding, opening and knowing a slide again are the same code wherever it lies."""

import hashlib
import os
import posixpath
import stat
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

from wsi_engine.common.remote import calls
from wsi_engine.common.remote.address import Address, parse_url
from wsi_engine.common.remote.client import Entry, RefusedError
from wsi_engine.common.remote.file import RemoteFile
from wsi_engine.errors import TransientError


def as_path(given: str | os.PathLike[str]) -> Path:
    """What a user gave: a URL, or a local path in which `~` is the home folder."""
    if isinstance(given, RemotePath):
        return RemotePath(given.address)
    address = parse_url(os.fspath(given))
    return RemotePath(address) if address else Path(given).expanduser()


class RemotePath(Path):
    """Read-only, with those of Path's methods that reading slides takes. As text it shows no login and no query.

    It asks the server once, and then stands for that version of the object, in other processes too, until `refresh`.
    A fault of the server raises TransientError and never OSError, which callers would take for a missing file.
    """

    def __new__(cls, *_: object) -> Self:
        return object.__new__(cls)  # pathlib's own parsing would merge the slashes, and differs between Pythons

    def __init__(self, address: Address, entry: Entry | None = None, folder: "RemotePath | None" = None) -> None:
        self.address = address
        self._folder = folder
        self._fault: TransientError | None = None
        self._is_listed_folder = False
        if entry:
            self.entry = entry

    def __reduce__(self) -> tuple[Any, ...]:
        return RemotePath, (self.address, vars(self).get("entry"))

    def __str__(self) -> str:
        return str(self.address)

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and self.address == other.address

    def __hash__(self) -> int:
        return hash(self.address)

    def __lt__(self, other: object) -> bool:
        return unquote(str(self)) < unquote(str(other))

    def __gt__(self, other: object) -> bool:
        return unquote(str(self)) > unquote(str(other))

    def __truediv__(self, relative: str | os.PathLike[str]) -> Any:
        address = self.address.joined(os.fspath(relative))
        return RemotePath(address, None, self if address.joined("..") == self.address else None)

    @property
    def name(self) -> str:
        return posixpath.basename(self.address.key) or self.address.host

    @property
    def parent(self) -> Any:
        return self._folder or RemotePath(self.address.joined(".."))

    def with_suffix(self, suffix: str) -> Any:
        return RemotePath(self.address.joined(f"../{self.stem}{suffix}"))

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Any:
        """The same place, of which nothing is known yet."""
        return RemotePath(self.address)

    def refresh(self) -> None:
        """Ask the server anew what lies here."""
        for name in ("entry", "_listing"):
            vars(self).pop(name, None)
        self._folder = self._fault = None

    @cached_property
    def entry(self) -> Entry | None:
        """None for a folder, or where nothing lies."""
        if self._fault:  # the retries take seconds, and several callers ask
            raise self._fault
        if self._folder and "_listing" in vars(self._folder) and not self.address.is_web:
            return (self._folder._listing or {}).get(self.name)
        try:
            return calls.stat(self.address)
        except TransientError as error:
            self._fault = error
            raise

    @cached_property
    def _listing(self) -> dict[str, Entry | None] | None:
        found = calls.listing(self.address)
        return None if found is None else dict(found)

    def is_file(self, **_: bool) -> bool:
        return self.entry is not None and (self.entry.size > 0 or not self.is_dir())

    def is_dir(self, **_: bool) -> bool:
        # Few web servers list a Zarr.
        if self._is_listed_folder or (self.address.is_web and self.suffix.lower() == ".zarr"):
            return True
        try:
            if self.entry and self.entry.size:
                return False
        except RefusedError:
            # A policy may allow only what is below a prefix, and so not the prefix's own name.
            if self.address.is_web or not self._listing:
                raise
            self.entry = None
        return bool(self._listing)

    def exists(self, **_: bool) -> bool:
        return self.is_dir() or self.is_file()

    def stat(self, **_: bool) -> os.stat_result:
        """The times are a hash of the ETag, so they change when it does, and only then."""
        entry = Entry(0, "") if self.is_dir() else self._found()
        version = int.from_bytes(hashlib.sha256(ascii(entry.etag).encode()).digest()[:16])
        fields = (stat.S_IFREG if entry.etag else stat.S_IFDIR, 0, 0, 1, 0, 0, entry.size, 0, 0, 0)
        return os.stat_result(fields, {"st_mtime_ns": version, "st_ctime_ns": version})

    def iterdir(self) -> Any:
        return self._children()

    def _children(self) -> Iterator["RemotePath"]:
        if self._listing is None:
            raise TransientError(f"{self}: the server has no index page here, which a folder or DICOM series needs.")
        for name, entry in self._listing.items():
            child = RemotePath(self.address.joined(name), entry, self)
            if name.endswith("/"):
                child.entry, child._is_listed_folder = None, True
            yield child

    def files_below(self) -> "dict[str, RemotePath] | None":
        """As they are now, at any depth, by relative name. None on a web server, which has no such listing."""
        if self.address.is_web:
            return None
        found = calls.listing(self.address, recursive=True) or []
        return {name: RemotePath(self.address.joined(name), entry) for name, entry in found}

    def open(self, mode: str = "rb", *_: Any, **__: Any) -> Any:
        if mode != "rb":
            raise ValueError(f"{self}: can only be read as bytes.")
        entry = self._found()
        if entry.has_ranges or entry.size <= calls.MAX_REQUEST_BYTES:
            return RemoteFile(self.address, entry)
        with self.copied() as folder:
            return (folder / self.name).open("rb")

    def copied(self, beside: Sequence[Path] = ()) -> AbstractContextManager[Path]:
        """A local folder with this file, and with those of the others that exist in or below its folder."""
        from wsi_engine.common.remote.cache import copied

        start, files = f"{self.parent.address.key}/".lstrip("/"), {self.name: (self.address, self._found())}
        for part in beside:
            if isinstance(part, RemotePath) and part.address.key.startswith(start) and part.is_file():
                files[part.address.key.removeprefix(start)] = part.address, part._found()
        if os.sep != "/" and any({os.sep, ":"} & set(name) for name in files):
            raise TransientError(f"{self}: has a name that no file here can have. Rename it.")
        return copied(files)

    def _found(self) -> Entry:
        if self.entry is None:
            raise FileNotFoundError(2, "No such file", str(self))
        return self.entry
