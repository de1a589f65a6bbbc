"""One version of an object as an open file. Its bytes come in pages, and neighbouring pages in one request."""

import io
import itertools
import os
import threading
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from wsi_engine.common.remote import calls
from wsi_engine.common.remote.address import Address
from wsi_engine.common.remote.client import Entry
from wsi_engine.errors import TransientError

_PAGE_BYTES = 16 << 10
_KEPT_PAGES = (96 << 20) // _PAGE_BYTES
_MAX_PREFETCHED = _KEPT_PAGES // 4
_MAX_JOINED = calls.MAX_REQUEST_BYTES // _PAGE_BYTES
_Request = tuple[int, Future[bytes]]
"""The offset of its first byte, and the answer."""
_PAGES: OrderedDict[tuple[str, int], _Request] = OrderedDict()
"""Those of all files that were last used or are on their way, since a slide is opened several times."""
_LOCK = threading.Lock()


class RemoteFile(io.RawIOBase):
    """`read_at` and `prefetch` are safe to call from many threads."""

    def __init__(self, address: Address, entry: Entry) -> None:
        self.name, self.size = address.key, entry.size
        self.parsed: list[tuple[int, int]] = []
        """The offset and byte count of each `read` so far."""
        self._address, self._entry, self._id = address, entry, f"{address} {entry}"
        self._position = self._ahead = self._ahead_end = 0
        self._fault: TransientError | None = None

    def __exit__(self, *_: object) -> None:
        """tifffile and pydicom pass over a failed read, and would describe another file than this."""
        self.close()
        if self._fault:
            raise self._fault

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = int(offset) + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError("an offset is negative")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        try:
            content = self.read_at(self._position, self.size if size is None or size < 0 else int(size))
        except TransientError as error:
            self._fault = error
            raise
        self.parsed.append((self._position, len(content)))
        self._position += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        content = self.read(len(view))
        view[: len(content)] = content
        return len(content)

    def read_at(self, offset: int, count: int) -> bytes:
        """Fewer bytes than asked for only at the end of the file."""
        if self._fault:
            raise self._fault
        stop, pages = min(offset + count, self.size), self._pages(offset, count)
        requests = self._request([*pages, *self._read_ahead(pages)])
        parts = []
        for page in pages:
            first, answer = requests[page]
            start, end = max(offset, page * _PAGE_BYTES), min(stop, (page + 1) * _PAGE_BYTES)
            parts.append(memoryview(answer.result())[start - first : end - first])
        return b"".join(parts)

    def prefetch(self, spans: Iterable[tuple[int, int]]) -> None:
        """Ask for the bytes at each (offset, count), or for as many as can be kept, and do not wait for them."""
        pages = (page for span in spans for page in self._pages(*span))
        self._request(itertools.islice(pages, _MAX_PREFETCHED))

    def _pages(self, offset: int, count: int) -> range:
        stop = min(offset + count, self.size)
        return range(offset // _PAGE_BYTES, (stop - 1) // _PAGE_BYTES + 1) if 0 <= offset < stop else range(0)

    def _read_ahead(self, pages: range) -> range:
        """Twice as far each time that reading goes on from the last request, as it does through strips and tags."""
        if all((self._id, page) in _PAGES for page in pages):
            return range(0)
        goes_on = pages.start - 2 <= self._ahead_end <= pages.stop
        self._ahead = min(2 * self._ahead + 1, _MAX_JOINED) if goes_on else 0
        self._ahead_end = pages.stop + self._ahead
        return self._pages(pages.stop * _PAGE_BYTES, self._ahead * _PAGE_BYTES)

    def _request(self, pages: Iterable[int]) -> dict[int, _Request]:
        wanted = sorted(set(pages))
        if wanted and not self._entry.has_ranges:
            wanted = list(self._pages(0, self.size))
        with _LOCK:
            found = {page: kept for page in wanted if (kept := _PAGES.get((self._id, page))) and not _failed(kept[1])}
            missing = [page for page in wanted if page not in found]
            for run in _runs(missing if self._entry.has_ranges or not missing else wanted):
                start, stop = run[0] * _PAGE_BYTES, min((run[-1] + 1) * _PAGE_BYTES, self.size)
                answer = calls.POOL.submit(calls.read, self._address, self._entry, start, stop)
                found |= dict.fromkeys(run, (start, answer))
            for page, request in found.items():
                _PAGES[self._id, page] = request
                _PAGES.move_to_end((self._id, page))
            while len(_PAGES) > _KEPT_PAGES:
                _PAGES.popitem(last=False)
        return found


def _failed(answer: Future[bytes]) -> bool:
    return answer.done() and answer.exception() is not None


def _runs(pages: list[int]) -> list[list[int]]:
    runs: list[list[int]] = []
    for page in pages:
        if runs and runs[-1][-1] == page - 1 and len(runs[-1]) < _MAX_JOINED:
            runs[-1].append(page)
        else:
            runs.append([page])
    return runs
