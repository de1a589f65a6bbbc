"""How soon a finished copy starts its run, and what a flow costs beside the command line.

    python -m benchmarks.flows SLIDE [--model NAME|FOLDER] [--repeats N]

It starts `wsi-engine flows watch` with a server of its own, and copies SLIDE into the folder, one copy at a time.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from datetime import datetime
from pathlib import Path

from tests.flows.servers import Api, Process, free_port, scratch_env
from tests.support.processes import COMMAND
from wsi_engine.summary import Summary

SETTLE_S = 3
TARGET_S = 15
LATENCY = "from the end of the settling time until the run is Running"


def measure(slide: Path, model: str, repeats: int, root: Path) -> dict[str, list[float]]:
    scans, output, port = root / "scans", root / "results", free_port()
    scans.mkdir()
    env, seconds = scratch_env(root / "home"), defaultdict(list)
    options = ["-o", output, "--model", model, "--port", port, "--settle", SETTLE_S]
    with Process([*COMMAND, "flows", "watch", scans, *options], env, root / "watch.log") as watcher:
        watcher.wait_for("Serving")
        api = Api(port, (root / "home/wsi-engine" / str(port) / "password").read_text().strip())
        for number in range(repeats):
            started = time.perf_counter()
            command = [*COMMAND, "run", slide, "-o", root / f"direct-{number}", "--model", model]
            subprocess.run(command, env=env, check=True, capture_output=True)
            seconds["`wsi-engine run`, whole"].append(time.perf_counter() - started)

            copy = Path(shutil.copyfile(slide, scans / f"new-{number}{slide.suffix}"))
            settled = time.time() + SETTLE_S
            while not (runs := [run for run in api.runs(copy) if run["end_time"]]):
                time.sleep(2)
            assert runs[0]["state_name"] == "Completed", runs[0]["state"]["message"]
            created, running, ended = (
                datetime.fromisoformat(runs[0][name]).timestamp() for name in ("created", "start_time", "end_time")
            )
            stages = Summary.read(output / copy.stem).seconds
            seconds[LATENCY].append(running - settled)
            seconds["  of which until it is handed over"].append(created - settled)
            seconds["the flow, from the hand-over to its end"].append(ended - created)
            seconds["  of which the five stages"].append(
                sum(stages[name] for name in ("plan", "tile", "infer", "fuse", "publish"))
            )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide", type=Path, help="a slide of one file")
    parser.add_argument("--model", default="breast")
    parser.add_argument("--repeats", type=int, default=5)
    given = parser.parse_args()
    model = str(Path(given.model).resolve()) if Path(given.model).is_dir() else given.model
    with tempfile.TemporaryDirectory() as root:
        seconds = measure(given.slide.resolve(), model, given.repeats, Path(root).resolve())
    print(f"{given.slide.name}, {given.repeats} copies, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    print("| Seconds | Median | Longest |\n|---|---|---|")
    for name, values in seconds.items():
        print(f"| {name} | {statistics.median(values):.1f} | {max(values):.1f} |")
    if max(seconds[LATENCY]) > TARGET_S:
        raise SystemExit(f"A run started later than {TARGET_S} s after the settling time.")


if __name__ == "__main__":
    main()
