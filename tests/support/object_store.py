"""A folder served on loopback, as S3, Google's and Azure's stores and as a web site, with delay and faults."""

import base64
import os
import socket
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from html import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

KEY_ID, SECRET = "dummy-key-id", "dummy-secret-value"
SIGNATURE = "dummy-signature-value"


class Request(NamedTuple):
    key: str
    sent_bytes: int
    started: float
    ended: float


class ObjectStore(ThreadingHTTPServer):
    """The bucket `bucket`, and the same files under /web/ and, for links with SIGNATURE, under /signed/."""

    request_queue_size = 256

    def __init__(self, folder, delay_s=0.0, page=2):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.delay_s, self.page = Path(folder), delay_s, page
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.has_ranges = self.has_etags = True
        self.fault = lambda key, start, stop: None
        """May give an HTTP status, "drop" for no answer, or "cut" for half of one."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up on answers that they do not want."""

    def environment(self):
        """Ours without any cloud's own settings. Every endpoint is this server, those for credentials too."""
        ours = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "GOOGLE_", "AZURE_"))}
        host, nowhere = self.url.removeprefix("http://"), str(self.folder.parent / "no-such-file")
        return {name: value for name, value in ours.items() if not name.lower().endswith("_proxy")} | {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_METADATA_ENDPOINT": self.url,
            "AWS_CONFIG_FILE": nowhere,
            "AWS_SHARED_CREDENTIALS_FILE": nowhere,
            "GOOGLE_BASE_URL": self.url,
            "GOOGLE_BEARER_TOKEN": KEY_ID,
            "GCE_METADATA_HOST": host,
            "GCE_METADATA_IP": host,
            "AZURE_STORAGE_CONNECTION_STRING": (
                f"AccountName={KEY_ID};AccountKey={base64.b64encode(SECRET.encode()).decode()};BlobEndpoint={self.url}"
            ),
            "AZURE_MSI_ENDPOINT": self.url,
            "NETRC": nowhere,
        }

    def sent_bytes(self):
        return sum(each.sent_bytes for each in self.requests)

    def rounds(self):
        """The longest chain of requests of which each began after the one before had ended."""
        count, free = 0, 0
        for each in sorted(self.requests, key=lambda each: each.ended):
            if each.started >= free:
                count, free = count + 1, each.ended
        return count


def _etag(path):
    return f"{path.stat().st_mtime_ns:x}-{path.stat().st_size:x}"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.started = time.monotonic()
        time.sleep(self.server.delay_s)
        url = urlsplit(self.path)
        area, _, self.key = unquote(url.path)[1:].partition("/")
        query, path = dict(parse_qsl(url.query)), self.server.folder / self.key
        self.span = (0, 0)
        if area == "signed" and (SIGNATURE not in url.query or self.command != "GET" or "+" in url.path):
            return self.answer(403, self.path.encode())
        if area == "bucket" and KEY_ID not in self.headers.get("Authorization", ""):
            return self.answer(403, str(self.headers).encode())
        if area == "bucket" and not self.key:
            return self.answer(200, self.listing(query).encode())
        if area in ("bucket", "web", "signed") and path.is_file():
            return self.file(path)
        if area == "web" and path.is_dir() and not url.path.endswith("/"):
            return self.answer(301, Location=f"{url.path}/")
        if area == "web" and path.is_dir():
            names = ["../", "?C=N", *(quote(each.name) + "/" * each.is_dir() for each in path.iterdir())]
            page = "".join(f'<a href="{name}">x</a>' for name in names)
            return self.answer(200, page.encode(), **{"Content-Type": "text/html"})
        return self.answer(404)

    do_HEAD = do_GET

    def file(self, path):
        size, headers = path.stat().st_size, {}
        if self.server.has_etags:
            headers = {"ETag": f'"{_etag(path)}"', "Last-Modified": formatdate(0, usegmt=True)}
        if self.command == "HEAD":
            return self.answer(200, length=size, **headers)
        status, start, stop = 200, 0, size
        if self.server.has_ranges and (wanted := self.headers.get("Range")):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            if first >= size:
                return self.answer(416)
            status, start, stop = 206, first, min(last + 1, size)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self.span = (start, stop)
        with path.open("rb") as file:
            return self.answer(status, os.pread(file.fileno(), stop - start, start), **headers)

    def listing(self, query):
        folder, prefix, is_azure = self.server.folder, query.get("prefix", ""), "comp" in query
        keys = {path.relative_to(folder).as_posix() for path in (folder / prefix).rglob("*") if path.is_file()}
        if "delimiter" in query:
            keys |= {f"{prefix}{path.name}/" for path in (folder / prefix).glob("*") if path.is_dir()}
            keys = {prefix + "".join(key.removeprefix(prefix).partition("/")[:2]) for key in keys}
        start = int(query.get("marker" if is_azure else "continuation-token", 0))
        stop, items = start + self.server.page, []
        for key in sorted(keys)[start:stop]:
            name, etag, size = escape(key), _etag(folder / key), (folder / key).stat().st_size
            if key.endswith("/") and is_azure:
                items.append(f"<BlobPrefix><Name>{name}</Name></BlobPrefix>")
            elif key.endswith("/"):
                items.append(f"<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>")
            elif is_azure:
                items.append(
                    f"<Blob><Name>{name}</Name><Properties><Last-Modified>{formatdate(0, usegmt=True)}</Last-Modified>"
                    f"<Etag>{etag}</Etag><Content-Length>{size}</Content-Length><Content-Type>x</Content-Type>"
                    "</Properties></Blob>"
                )
            else:
                items.append(
                    f"<Contents><Key>{name}</Key><LastModified>1970-01-01T00:00:00Z</LastModified>"
                    f"<ETag>&quot;{etag}&quot;</ETag><Size>{size}</Size></Contents>"
                )
        token = "NextMarker" if is_azure else "NextContinuationToken"
        more = f"<{token}>{stop}</{token}>" if stop < len(keys) else ""
        if is_azure:
            return f"<EnumerationResults><Blobs>{''.join(items)}</Blobs>{more}</EnumerationResults>"
        return f"<ListBucketResult>{''.join(items)}{more}</ListBucketResult>"

    def answer(self, status, body=b"", length=None, **headers):
        fault = self.server.fault(self.key, *self.span)
        if isinstance(fault, int):  # real stores echo the request too
            status, body, length, headers = fault, f"{self.path} {self.headers}".encode(), None, {}
        self.server.requests.append(Request(self.key, len(body), self.started, time.monotonic()))
        if fault != "drop":
            self.send_response(status)
            for name, value in (headers | {"Content-Length": length or len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)
        if fault in ("drop", "cut"):
            self.close_connection = True
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)
