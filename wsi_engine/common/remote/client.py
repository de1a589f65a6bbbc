"""What every kind of server offers, and the one place where its faults are retried and put into words."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

from wsi_engine.common.remote.address import Address
from wsi_engine.errors import TransientError, WsiEngineError

_R = TypeVar("_R")
CONNECTIONS = 32
TIMEOUT_S = 30
"""For a server that has fallen silent."""
_WAITS_S = (0, 0.1, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)
_REMEDIES = {
    301: "Set AWS_REGION to the bucket's region.",
    400: "Check the URL, the region and the credentials.",
    401: "Check the credentials, or whether the link has expired.",
    403: "Check the credentials, or whether the link has expired.",
    404: "Check the URL.",
}


@dataclass(frozen=True)
class Entry:
    """One version of an object."""

    size: int
    etag: str
    has_ranges: bool = True


Listing = list[tuple[str, Entry | None]]
"""Names below a prefix. Those of folders end in a slash. A web page tells nothing more about a file."""


class StatusError(Exception):
    """A server's answer, by its HTTP status alone."""

    def __init__(self, status: int) -> None:
        self.status = status


class RefusedError(TransientError):
    """Other credentials or settings may cure it, but waiting does not."""


class Client(Protocol):
    """Whatever these raise, except our own errors, is judged by `retried`."""

    def stat(self, address: Address) -> Entry | None:
        """None if there is no such object."""

    def list(self, address: Address, *, recursive: bool) -> Listing | None:
        """None where a web server has no page."""

    def get(self, address: Address, entry: Entry, start: int, stop: int) -> Iterator[bytes]:
        """These bytes of this version. A server without ranges is asked only for all of them."""


def retried(address: Address, request: Callable[[], _R]) -> _R:
    """Raises TransientError, which no reader takes for damage or for a missing file."""
    for wait_s in (*_WAITS_S, 0):
        try:
            return request()
        except (WsiEngineError, MemoryError):
            raise
        except Exception as error:  # noqa: BLE001 (each library has its own; all quote the signed request)
            status = error.status if isinstance(error, StatusError) else None
        if status and status < 500 and status not in (408, 429):
            raise RefusedError(
                f"{address}: the server refuses (HTTP {status}). {_REMEDIES.get(status, _REMEDIES[400])}"
            )
        time.sleep(wait_s)
    cause = f"the server keeps failing (HTTP {status})" if status else "no whole answer came from the server"
    raise TransientError(f"{address}: {cause}. Check the network and the credentials; a rerun goes on from here.")


def changed(address: Address) -> TransientError:
    return TransientError(f"{address}: was replaced or removed while it was read. Run again.")


def bare_etag(etag: str | None) -> str:
    """Listings and headers quote the same ETag differently."""
    return (etag or "").removeprefix("W/").strip('"')
