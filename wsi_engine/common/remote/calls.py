"""The requests that we make, each retried, and the threads that make several at once."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from wsi_engine.common.remote.address import Address
from wsi_engine.common.remote.client import CONNECTIONS, Client, Entry, Listing, retried
from wsi_engine.errors import needs_extra

_R = TypeVar("_R")
MAX_REQUEST_BYTES = 4 << 20
POOL = ThreadPoolExecutor(CONNECTIONS, thread_name_prefix="wsi-remote")
_CONNECTING = threading.Lock()


def stat(address: Address) -> Entry | None:
    return _call(address, lambda client: client.stat(address))


def listing(address: Address, *, recursive: bool = False) -> Listing | None:
    return _call(address, lambda client: client.list(address, recursive=recursive))


def read(address: Address, entry: Entry, start: int, stop: int) -> bytes:
    def request(client: Client) -> bytes:
        content = b"".join(client.get(address, entry, start, stop))
        if len(content) != stop - start:
            raise ConnectionError
        return content

    return _call(address, request)


def download(address: Address, entry: Entry, target: Path) -> None:
    """Into a new file: in pieces, several at once, if the server has ranges."""

    def piece(start: int, stop: int) -> None:
        def request(client: Client) -> OSError | None:
            with target.open("r+b", buffering=0) as file:
                file.seek(start)
                for content in client.get(address, entry, start, stop):
                    try:
                        while content:
                            content = content[file.write(content) :]
                    except OSError as error:
                        return error  # a full disk is not the server's fault
                if file.tell() != stop:
                    raise ConnectionError
            return None

        if error := _call(address, request):
            raise error

    target.touch()
    step = MAX_REQUEST_BYTES if entry.has_ranges else entry.size + 1
    starts = range(0, entry.size, step)
    list(POOL.map(piece, starts, (min(start + step, entry.size) for start in starts)))


def _call(address: Address, request: Callable[[Client], _R]) -> _R:
    # A process outlives a run, and the next may have other credentials.
    settings = tuple(os.environ[name] for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_")))
    with _CONNECTING:
        client = _connect(Address(address.scheme, address.host, ""), settings)
    return retried(address, lambda: request(client))


@lru_cache(maxsize=32)
def _connect(root: Address, _settings: tuple[str, ...]) -> Client:
    with needs_extra("remote", f"Reading from {root.scheme}://"):
        if root.is_web:
            from wsi_engine.common.remote.web import WebClient

            return WebClient(root.scheme)
        from wsi_engine.common.remote.stores import StoreClient

        return StoreClient(root.scheme, root.host)
