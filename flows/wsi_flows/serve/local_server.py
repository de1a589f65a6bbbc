"""A Prefect server of our own, for a machine on which none is configured."""

import logging
import os
import secrets
import shlex
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
from filelock import FileLock, Timeout

from wsi_engine.common.files import read_or_create, write_text
from wsi_engine.errors import TransientError, UsageError, explain
from wsi_flows.serve.supervised import Supervised

_log = logging.getLogger(__name__)
_HOST = "127.0.0.1"
_LOCK = "server.lock"
_START_S = 300


@dataclass(frozen=True)
class LocalServer:
    child: Supervised
    home: Path
    env: dict[str, str]
    """What a client needs to reach it."""


@contextmanager
def local_server(prefect_home: Path, port: int) -> Iterator[LocalServer]:
    """Commands that give the same port share one server: when its owner stops, another's child takes over."""
    home = prefect_home / "wsi-engine" / str(port)
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        auth = read_or_create(home / "password", f"wsi:{secrets.token_urlsafe(24)}\n").strip()
    except OSError as error:
        raise UsageError(f"{home}: cannot hold the server's files ({explain(error)}). Set PREFECT_HOME.") from error
    _check_port(home, port)
    origin = f"http://{_HOST}:{port}"
    client = {"PREFECT_API_URL": f"{origin}/api", "PREFECT_API_AUTH_STRING": auth}
    write_text(home / "client.env", "".join(f"export {name}={shlex.quote(value)}\n" for name, value in client.items()))
    client["no_proxy"] = ",".join(filter(None, (os.environ.get("no_proxy", os.environ.get("NO_PROXY")), _HOST)))
    server = client | {
        "PREFECT_HOME": str(home),
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{home / 'prefect.db'}",
        # Whoever can reach the API can run code as this user, and on loopback that is every user and web page.
        "PREFECT_SERVER_API_AUTH_STRING": auth,
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": origin,
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    }
    log = home / "server.log"
    _log.info("No Prefect server is configured: starting one on this machine.")
    with Supervised("Prefect server", partial(_serve, home, port), server, log) as child:
        deadline = time.monotonic() + _START_S
        while not _answers(origin):
            if child.has_ended or time.monotonic() > deadline:
                raise TransientError(f"The Prefect server did not start. See {log}.")
            time.sleep(0.25)
        _log.info("Prefect's pages are at %s. The password is in %s.", origin, home / "password")
        yield LocalServer(child, home, client)


def _check_port(home: Path, port: int) -> None:
    """It must be free, unless our own server has it."""
    try:
        with suppress(Timeout), FileLock(home / _LOCK, blocking=False):
            socket.create_server((_HOST, port)).close()
    except OSError as error:
        raise UsageError(
            f"--port {port}: cannot be used ({os.strerror(error.errno or 0)}). Give another or, "
            "to use a Prefect server that runs already, set PREFECT_API_URL."
        ) from error


def _answers(origin: str) -> bool:
    try:
        return httpx.get(f"{origin}/api/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


def _serve(home: Path, port: int) -> None:
    with FileLock(home / _LOCK, poll_interval=0.5):
        from prefect.cli import app

        sys.argv = ["prefect", "server", "start", "--host", _HOST, "--port", str(port)]
        app()
