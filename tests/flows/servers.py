"""A real Prefect server and the commands around it, each in a process of its own. The tests never import Prefect."""

import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime

import httpx

from tests.support.processes import wait_until

PREFECT = [sys.executable, "-m", "prefect"]
TIMEOUT_S = 240


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def scratch_env(home):
    """Nothing of the developer's own Prefect is read or reached."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    kept.pop("PYTHONDONTWRITEBYTECODE", None)  # every run imports Prefect, which takes long to compile
    return kept | {"PREFECT_HOME": str(home), "DO_NOT_TRACK": "1", "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}


def eventually(condition):
    """As `wait_until`, but gentle on a server."""
    return wait_until(lambda: condition() or time.sleep(0.25), TIMEOUT_S)


class Process:
    def __init__(self, command, env, log):
        self.command, self.env, self.log = [str(part) for part in command], env, log
        self.start()

    def start(self):
        with self.log.open("ab") as log:
            self.popen = subprocess.Popen(
                self.command, env=self.env, cwd=self.log.parent, stdout=log, stderr=log, start_new_session=True
            )

    def stop(self, how=signal.SIGTERM):
        self.popen.send_signal(how)
        return self.popen.wait(TIMEOUT_S)

    def said(self):
        return self.log.read_text(errors="replace")

    def wait_for(self, text, times=1):
        eventually(lambda: self.said().count(text) >= times or self.popen.poll() is not None)
        assert self.said().count(text) >= times, self.said()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class Api:
    def __init__(self, port, auth):
        self.url, self.auth = f"http://127.0.0.1:{port}/api", auth

    def call(self, path, body=None, method="POST"):
        """503 means that the server's database is busy, so it is asked again, as Prefect's own client does."""
        with httpx.Client(auth=tuple(self.auth.split(":")), timeout=60, trust_env=False) as client:

            def answer():
                response = client.request(method, self.url + path, json=body)
                return response.status_code != httpx.codes.SERVICE_UNAVAILABLE and response

            response = eventually(answer).raise_for_status()
        return response.json() if response.content else None

    def get(self, path):
        with suppress(httpx.HTTPError):
            return self.call(path, method="GET")

    def wait(self):
        eventually(lambda: self.get("/health"))

    def runs(self, folder):
        """Of the slides in this folder, oldest first."""
        runs = self.call("/flow_runs/filter", {})
        return sorted((run for run in runs if str(folder) in str(run["parameters"])), key=lambda run: run["created"])

    def of_run(self, kind, run):
        return self.call(f"/{kind}/filter", {"flow_runs": {"id": {"any_": [run["id"]]}}})


class Server(Process):
    """With a password, and otherwise as Prefect starts it."""

    def __init__(self, home):
        port = free_port()
        self.api = Api(port, "tester:secret")
        self.client_env = scratch_env(home) | {
            "PREFECT_API_URL": self.api.url,
            "PREFECT_API_AUTH_STRING": self.api.auth,
        }
        env = self.client_env | {"PREFECT_SERVER_API_AUTH_STRING": self.api.auth, "PREFECT_SERVER_UI_ENABLED": "false"}
        super().__init__([*PREFECT, "server", "start", "--host", "127.0.0.1", "--port", port], env, home / "server.log")


def copy_slowly(content, target, pieces=8, pause_s=0.2):
    with target.open("ab", buffering=0) as file:
        size = -(-len(content) // pieces)
        for start in range(0, len(content), size):
            time.sleep(pause_s)
            file.write(content[start : start + size])


def scan_ready(path):
    return {
        "id": str(uuid.uuid4()),
        "occurred": datetime.now(UTC).isoformat(),
        "event": "wsi.scan.ready",
        "resource": {"prefect.resource.id": "scanner.1"},
        "payload": {"path": str(path)},
    }
