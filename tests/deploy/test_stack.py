"""The commands that compose.yaml starts, run without containers: only hosts, ports, folders and the model differ."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from tests.flows.servers import Api, Process, eventually, free_port, scan_ready, scratch_env
from tests.support import results
from tests.support.synthetic import lesion_slide
from wsi_engine.slide.sources import Source
from wsi_engine.storage.output_folder import SlideFolder

PASSWORD = "p@ss/w:rd#1"
pytestmark = pytest.mark.skipif(
    not (os.environ.get("WSI_ENGINE_TEST_STACK") and shutil.which("initdb")),
    reason="takes minutes, and needs PostgreSQL on the PATH: set WSI_ENGINE_TEST_STACK=1",
)


@contextmanager
def postgres(settings, port):
    """What the image's entry point does with its settings."""
    user = "postgres" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(settings["POSTGRES_PASSWORD"])
        if user:
            shutil.chown(folder, user)
        name, as_user = settings["POSTGRES_USER"], {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        subprocess.run(
            ["initdb", "data", "-U", name, "--pwfile=password", "--auth-host=scram-sha-256"], check=True, **as_user
        )
        start = ["pg_ctl", "start", "-D", "data", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}"]
        subprocess.run(start, check=True, **as_user)
        try:
            client = ["-h", folder, "-p", str(port), "-U", name]
            subprocess.run(["createdb", *client, name], check=True, **as_user)
            yield lambda query: subprocess.check_output(["psql", *client, "-Atc", query], text=True).strip()
        finally:
            subprocess.run(["pg_ctl", "stop", "-D", "data"], check=True, **as_user)


@pytest.mark.timeout(900)
def test_a_scan_an_event_and_a_cohort_go_through_the_whole_stack(compose, deploy, tmp_path, colour_model):
    for name in ("scans", "results", "deploy"):
        (tmp_path / name).mkdir()
    scans, output = tmp_path / "scans", tmp_path / "results"
    variables = {"WSI_PREFECT_PASSWORD": "secret", "WSI_DATABASE_PASSWORD": PASSWORD, "WSI_SETTLE": "1"}
    services = compose("compose.yaml", WSI_SCANS=str(scans), WSI_RESULTS=str(output), **variables)["services"]
    ports = {number: free_port() for number in ("4200", "5432", "8786")}
    local = {
        r"^(postgres|dask-scheduler|0\.0\.0\.0)$|(?<=//)(server|dask-scheduler)": lambda _: "127.0.0.1",
        r"\b(4200|5432|8786)\b": lambda found: str(ports[found[0]]),
        r"(?<!\S)/(scans|results|deploy|tmp)\b": lambda found: f"{tmp_path}{found[0]}",
        r"\bbreast\b": lambda _: str(colour_model),
    }

    def here(text):
        for pattern, replacement in local.items():
            text = re.sub(pattern, replacement, text)
        return text

    def start(name):
        env = scratch_env(tmp_path / f"{name}-home") | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        env |= {key: here(value) for key, value in services[name].get("environment", {}).items()}
        return stack.enter_context(Process(map(here, services[name]["command"]), env, tmp_path / f"{name}.log"))

    def is_healthy(name):
        _, *command = map(here, services[name]["healthcheck"]["test"])
        return not subprocess.run(
            [sys.executable if part == "python" else part for part in command], capture_output=True
        ).returncode

    def completed(count):
        eventually(lambda: sum(bool(run["end_time"]) for run in api.runs(tmp_path)) == count)
        assert [run["state_name"] for run in api.runs(tmp_path)] == ["Completed"] * count, worker.said()

    (tmp_path / "deploy/prefect.yaml").write_text(here((deploy / "prefect.yaml").read_text()))
    api = Api(ports["4200"], "wsi:secret")
    with ExitStack() as stack:
        sql = stack.enter_context(postgres(services["postgres"]["environment"], ports["5432"]))
        assert is_healthy("postgres")
        start("server")
        api.wait()
        assert is_healthy("server")
        assert httpx.post(f"{api.url}/deployments/filter", trust_env=False).status_code == 401
        assert "<html" in httpx.get(api.url.removesuffix("api"), trust_env=False, follow_redirects=True).text
        for _ in range(2):  # as at every `up`
            register = start("register")
            assert register.popen.wait() == 0, register.said()
        start("dask-scheduler")
        start("dask-worker").wait_for("Registered to")
        worker, watcher = start("worker"), start("watcher")

        lesion_slide(scans / "a {{x}}.svs")
        watcher.wait_for("a {{x}}.svs: invasive")
        api.call("/events", [scan_ready(lesion_slide(tmp_path / "b {{x}}.svs", "benign"))])
        completed(2)
        cohort = api.get("/deployments/name/wsi-cohort/default")
        inputs = [str(scans), str(lesion_slide(tmp_path / "c.svs", "in_situ"))]
        api.call(f"/deployments/{cohort['id']}/create_flow_run", {"parameters": {"inputs": inputs}})
        completed(3)
        assert sorted(row["label"] for row in results.table(output)) == ["benign", "in_situ", "invasive"]
        assert sql("select count(*) from flow_run") == "3"

        # As `docker compose restart worker` does, in the middle of a run.
        with SlideFolder(output, Source(scans / "d.svs", "d")).locked(threading.Event()):
            lesion_slide(scans / "d.svs", "benign")
            eventually(lambda: [run for run in api.runs(scans / "d.svs") if run["state_name"] == "Running"])
            family = psutil.Process(worker.popen.pid).children(recursive=True)
            worker.popen.send_signal(signal.SIGTERM)
            for process in psutil.wait_procs([psutil.Process(worker.popen.pid), *family], timeout=10)[1]:
                process.kill()
        worker.popen.wait()
        worker.start()
        watcher.wait_for("d.svs: benign")
