"""The viewer's server, in a thread of the test's own process."""

import asyncio
import http.client
import json
import queue
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from wsi_engine.viewer.server import serve


@contextmanager
def served(root):
    """Yields the address, and the one that leads to it once."""
    started = queue.Queue()

    def note(*addresses):
        started.put((asyncio.get_running_loop(), asyncio.current_task(), addresses))

    def run():
        with suppress(asyncio.CancelledError):
            asyncio.run(serve(root, 0, note))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    loop, task, addresses = started.get(timeout=60)
    try:
        yield addresses
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()


def ask(address, body=None, **headers):
    """The status and the content. The path is sent as it is, and a body as JSON."""
    parts = urlsplit(address)
    connection = http.client.HTTPConnection(parts.netloc, timeout=60)
    try:
        connection.request("POST" if body else "GET", parts.path, body and json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()
