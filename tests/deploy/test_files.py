"""The files of deploy/, before their own validators."""

import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
import yaml

from tests.support import results

VARIABLES = {"WSI_SCANS": "/a", "WSI_RESULTS": "/b", "WSI_PREFECT_PASSWORD": "one", "WSI_DATABASE_PASSWORD": "two"}
DOCKERFILES = ["cpu.Dockerfile", "gpu.Dockerfile"]


@pytest.mark.parametrize("name", DOCKERFILES)
def test_hadolint_finds_nothing(deploy, name):
    if not shutil.which("hadolint"):
        pytest.skip("needs hadolint")
    done = subprocess.run(["hadolint", deploy / name], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize("name", DOCKERFILES)
def test_an_image_is_not_root_and_gets_what_the_wheel_needs(deploy, name):
    text, project = (deploy / name).read_text(), tomllib.loads((deploy.parent / "pyproject.toml").read_text())
    assert re.findall(r"^USER (.*)", text, re.MULTILINE) == ["1000:1000"]
    assert set(re.search(r"/src\[(.*)]", text)[1].split(",")) <= set(project["project"]["optional-dependencies"])
    let_in = set(re.findall(r"^!(.*)", (deploy.parent / ".dockerignore").read_text(), re.MULTILINE))
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    assert {*wheel["packages"], *wheel.get("force-include", ()), project["project"]["readme"]} <= let_in


def test_compose_opens_one_port_on_loopback_and_cannot_write_to_the_scans(compose):
    services = compose("compose.yaml", "compose.gpu.yaml", **VARIABLES)["services"]
    ports = [(name, port["host_ip"]) for name, each in services.items() for port in each.get("ports", ())]
    assert ports == [("server", "127.0.0.1")]
    assert services["server"]["environment"]["PREFECT_SERVER_API_AUTH_STRING"] == "wsi:one"
    scans = [mount for each in services.values() for mount in each.get("volumes", ()) if mount["source"] == "/a"]
    assert [mount["read_only"] for mount in scans] == [True] * 4
    assert {each.get("user") for name, each in services.items() if name != "postgres"} == {"1000:1000"}


def test_each_image_is_built_once_and_never_pulled(compose, deploy):
    services = compose("compose.yaml", "compose.gpu.yaml", **VARIABLES)["services"]
    ours = [each for each in services.values() if each["image"].startswith("wsi-engine")]
    built = sorted((each["image"], each["build"]["context"]) for each in ours if "build" in each)
    assert built == [(f"wsi-engine:{kind}", str(deploy.parent)) for kind in ("cpu", "gpu")]
    assert all(each["pull_policy"] == ("build" if "build" in each else "never") for each in ours)


def test_engines_are_kept_where_only_the_gpu_worker_can_write(compose, deploy):
    worker = compose("compose.yaml", "compose.gpu.yaml", **VARIABLES)["services"]["dask-gpu-worker"]
    cache = re.search(r"WSI_ENGINE_CACHE=(\S+)", (deploy / "gpu.Dockerfile").read_text())[1]
    assert {mount["target"]: mount["type"] for mount in worker["volumes"]}[cache] == "volume"
    assert "WSI_ENGINE_CACHE" not in worker.get("environment", ())


@pytest.mark.parametrize("missing", VARIABLES)
def test_compose_has_no_default_for_a_password_or_a_folder(compose, missing):
    with pytest.raises(ValueError, match=missing):
        compose("compose.yaml", **{name: value for name, value in VARIABLES.items() if name != missing})


def test_the_watcher_and_the_deployments_have_the_same_options(deploy):
    command = yaml.safe_load((deploy / "compose.yaml").read_text())["services"]["watcher"]["command"]
    for deployment in yaml.safe_load((deploy / "prefect.yaml").read_text())["deployments"]:
        parameters = deployment["parameters"]
        assert parameters == {name: command[command.index(f"--{name}") + 1] for name in parameters}


@pytest.mark.skipif(sys.platform != "linux", reason="needs the interface lo")
def test_the_slurm_example_with_an_sbatch_that_runs_the_job_here(deploy, tmp_path, slide, colour_model):
    (tools := tmp_path / "bin").mkdir()
    scripts = {
        "sbatch": 'cp "$1" "$HOME/job.sh"\nsetsid bash "$HOME/job.sh" &>/dev/null &\necho "Submitted batch job $!"',
        "scancel": 'kill -- "-$1" 2>/dev/null\ntrue',
    }
    for name, script in scripts.items():
        (tools / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tools / name).chmod(0o755)
    options = ["--model", colour_model, "--jobs", "1", "--cores", "1", "--interface", "lo", "--queue", "short"]
    done = subprocess.run(
        [sys.executable, deploy / "slurm.py", slide, *options],
        env=os.environ | {"HOME": str(tmp_path), "PATH": f"{tools}:{os.environ['PATH']}"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    assert [row["label"] for row in results.table(tmp_path / "results")] == ["invasive"]
    job = (tmp_path / "job.sh").read_text()
    assert "#SBATCH -p short" in job and "tls://127.0.0.1" in job
