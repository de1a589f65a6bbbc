import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def deploy():
    return Path(__file__).parents[2] / "deploy"


@pytest.fixture(scope="session")
def compose(deploy):
    """Compose's own reading of the files, with these variables set. It needs no Docker engine."""
    command = ["docker-compose"]
    if not shutil.which("docker-compose"):
        command = ["docker", "compose"]
        if not shutil.which("docker") or subprocess.run([*command, "version"], capture_output=True).returncode:
            pytest.skip("needs Docker Compose")

    def read(*files, **variables):
        arguments = [part for name in files for part in ("--file", deploy / name)]
        done = subprocess.run(
            [*command, *arguments, "--env-file", deploy / "env.example", "config", "--format", "json"],
            env={name: value for name, value in os.environ.items() if not name.startswith("WSI_")} | variables,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise ValueError(done.stderr)
        return json.loads(done.stdout)

    return read
