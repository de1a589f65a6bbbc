"""`flows watch` with no server configured, and wrong calls."""

import signal
import socket
import stat
import subprocess
import sys

import httpx
import psutil
import pytest

from tests.flows.servers import Api, Process, eventually, free_port, scratch_env
from tests.support import results
from tests.support.processes import COMMAND, wsi_engine
from tests.support.synthetic import lesion_slide


def test_alone_it_runs_a_private_server_that_dies_with_it(tmp_path, colour_model):
    (scans := tmp_path / "scans").mkdir()
    port, home = free_port(), tmp_path / "home"
    lesion_slide(scans / "a.svs")
    command = [*COMMAND, "flows", "watch", "scans", "--settle", 0, "--port", port, "--model", colour_model]
    with Process(command, scratch_env(home), tmp_path / "watch.log") as watcher:
        watcher.wait_for("a.svs: invasive")
        assert [row["label"] for row in results.table(tmp_path / "results")] == ["invasive"]
        assert "has no deployment" not in (tmp_path / "watch.log").read_text()

        family = psutil.Process(watcher.popen.pid).children(recursive=True)
        listening = {each.laddr for child in family for each in connections(child) if each.status == "LISTEN"}
        assert ("127.0.0.1", port) in listening and {address.ip for address in listening} == {"127.0.0.1"}
        private = home / "wsi-engine" / str(port)
        assert stat.S_IMODE(private.stat().st_mode) == 0o700
        api = Api(port, (private / "password").read_text().strip())
        assert api.get("/admin/settings")["server"]["analytics_enabled"] is False
        assert httpx.post(f"{api.url}/deployments/filter", trust_env=False).status_code == 401

        watcher.stop(signal.SIGKILL)
        eventually(lambda: all(map(has_ended, family)))


def connections(process):
    try:
        return process.net_connections()
    except psutil.NoSuchProcess:
        return []


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["absent"], "is not a folder"),
        ([".", "--settle", "nan"], "--settle nan is out of range"),
        ([".", "--model", "absent"], "no such model"),
        ([".", "--model", "multiscale-cnn"], "set PREFECT_API_URL"),
    ],
)
def test_a_wrong_call_starts_nothing(tmp_path, arguments, complaint):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = wsi_engine(
            "flows", "watch", *arguments, "--port", port, cwd=tmp_path, env=scratch_env(tmp_path / "home")
        )
    assert done.returncode == 2 and complaint in done.stderr and done.stderr.count("\n") == 1


def test_without_prefect_it_names_the_extra():
    code = "import sys; sys.modules['prefect'] = None; from wsi_engine.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "flows", "serve"], capture_output=True, text=True)
    assert done.returncode == 2 and "pip install '.[flows]'" in done.stderr
