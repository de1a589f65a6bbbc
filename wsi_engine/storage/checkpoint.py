"""The survey and the finished blocks of a slide in progress, kept so that a rerun need not repeat them."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar
from zlib import crc32

from pydantic import TypeAdapter

from wsi_engine.analysis.survey import Survey
from wsi_engine.common.files import UNREADABLE, remove

_T = TypeVar("_T")


class Journal:
    """It holds the work for one key. Opening it for another discards what it had."""

    def __init__(self, folder: Path, key: str) -> None:
        self.folder = folder / key
        for other in folder.glob("*"):
            if other != self.folder:
                remove(other)
        self.folder.mkdir(parents=True, exist_ok=True)

    def survey(self) -> Survey | None:
        with suppress(*UNREADABLE):
            return Survey.load(self.folder / "survey.npz")
        return None

    def keep_survey(self, survey: Survey) -> None:
        survey.save(self.folder / "survey.npz")


class Log(Generic[_T]):
    """Records in a file that only grows. Each line has a checksum, so one that was cut short is passed over."""

    def __init__(self, path: Path, record: TypeAdapter[_T]) -> None:
        self._path = path
        self._record = record

    def __iter__(self) -> Iterator[_T]:
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            if line[8:] and line[:8] == _checksum(line[8:]):
                yield self._record.validate_json(line[8:])

    def append(self, record: _T) -> None:
        text = self._record.dump_json(record)
        with self._path.open("ab") as file:
            file.write(b"\n" + _checksum(text) + text)  # the break first, to end a line that was cut short


def _checksum(text: bytes) -> bytes:
    return b"%08x" % crc32(text)
