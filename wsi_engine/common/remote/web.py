"""Web servers. obstore's client for them lists only by WebDAV, and refuses a server that has no ranges."""

import hashlib
import html
import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath
from urllib.parse import unquote, urljoin, urlsplit

import requests
from requests.adapters import HTTPAdapter

from wsi_engine.common.remote.address import Address
from wsi_engine.common.remote.client import CONNECTIONS, TIMEOUT_S, Entry, Listing, StatusError, bare_etag, changed
from wsi_engine.errors import TransientError

_SAMPLE_BYTES = 1 << 16
_LINK = re.compile(r"""(?i)<a\s[^>]*?href\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))""")


def _without_queries(record: logging.LogRecord) -> bool:
    record.msg, record.args = re.sub(r"\?\S+", "", record.getMessage()), ()
    return True


for _name in ("urllib3.connection", "urllib3.connectionpool"):
    logging.getLogger(_name).addFilter(_without_queries)


class WebClient:
    def __init__(self, scheme: str) -> None:
        self._session = requests.Session()
        self._session.headers["Accept-Encoding"] = "identity"
        self._session.mount(f"{scheme}://", HTTPAdapter(pool_maxsize=2 * CONNECTIONS))

    def stat(self, address: Address) -> Entry | None:
        """By GET, since a signed link is good for no other method."""
        with self._get(address, "0-0", allow=(404, 410, 416)) as answer:
            is_page = "html" in answer.headers.get("Content-Type", "") and not PurePosixPath(address.key).suffix
            if answer.status_code in (404, 410) or is_page or urlsplit(answer.url).path.endswith("/"):
                return None
            entry = Entry(0, "empty") if answer.status_code == 416 else _entry(address, answer)
            if entry.has_ranges:
                _ = answer.content  # so that the connection can be used again
        return entry if entry.etag else replace(entry, etag=self._checksum(address, entry))

    def list(self, address: Address, *, recursive: bool) -> Listing | None:
        """The links of a folder's page that lead directly below it."""
        with self._get(address, end="/", allow=(400, 403, 404, 405)) as answer:
            if not answer.ok or "html" not in answer.headers.get("Content-Type", ""):
                return None
            page = answer.content.decode(errors="replace")
        folder = urlsplit(answer.url)
        links = (urlsplit(urljoin(answer.url, html.unescape("".join(each)))) for each in _LINK.findall(page))
        below = re.compile(re.escape(unquote(folder.path)) + r"([^/]+/?)")
        names = {name[1] for link in links if link[:2] == folder[:2] and (name := below.fullmatch(unquote(link.path)))}
        return [(name, None) for name in sorted(names - {".", "..", "./", "../"})]

    def get(self, address: Address, entry: Entry, start: int, stop: int) -> Iterator[bytes]:
        with self._get(address, f"{start}-{stop - 1}" if entry.has_ranges else "") as answer:
            found = _entry(address, answer)
            if found.size != entry.size or found.etag not in ("", entry.etag):
                raise changed(address)
            # Some servers answer a range of the whole file with no range, but none may send other bytes.
            span = answer.headers.get("Content-Range", f"bytes 0-{found.size - 1}/")
            if not span.startswith(f"bytes {start}-{stop - 1}/"):
                raise ConnectionError
            yield from answer.iter_content(1 << 20)

    def _checksum(self, address: Address, entry: Entry) -> str:
        """In the place of an ETag and a date: of the file's two ends, or without ranges of all of it."""
        size, digest = entry.size, hashlib.sha256()
        ends = [(0, _SAMPLE_BYTES), (size - _SAMPLE_BYTES, size)]
        for span in ends if entry.has_ranges and size > _SAMPLE_BYTES else [(0, size)]:
            for piece in self.get(address, entry, *span):
                digest.update(piece)
        return digest.hexdigest()

    def _get(self, address: Address, span: str = "", end: str = "", allow: tuple[int, ...] = ()) -> requests.Response:
        url = f"{address.scheme}://{address.host}/{address.spelling}".rstrip("/")
        user, _, password = address.login.partition(":")
        try:
            answer = self._session.get(
                f"{url}{end}?{address.query}".removesuffix("?"),
                headers={"Range": f"bytes={span}"} if span else {},
                auth=(unquote(user), unquote(password)) if user else None,
                stream=True,
                timeout=TIMEOUT_S,
            )
        except requests.exceptions.SSLError as error:
            if "CERTIFICATE_VERIFY_FAILED" not in str(error):
                raise
            raise TransientError(
                f"{address}: the server's certificate is not trusted. Set REQUESTS_CA_BUNDLE to its authority's file."
            ) from None
        if answer.status_code not in (200, 206, *allow):
            answer.close()
            raise StatusError(answer.status_code)
        return answer


def _entry(address: Address, answer: requests.Response) -> Entry:
    headers, is_range = answer.headers, answer.status_code == 206
    size = headers.get("Content-Range", "").rpartition("/")[2] if is_range else headers.get("Content-Length", "")
    if not size.isdigit():
        raise TransientError(f"{address}: the server does not say how large it is. Download it, and give the file.")
    return Entry(int(size), bare_etag(headers.get("ETag")) or headers.get("Last-Modified", ""), is_range)
