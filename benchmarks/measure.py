"""Timing whole processes, and the limit: the network alone on all cores."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

WORK = Path(".cache/bench").resolve()
OUT = WORK / "out"
ENGINE = (sys.executable, "-m", "wsi_engine")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
# A child's peak memory is at least that of the process that forked it, so a small one stands between.
_METER = """
import os, subprocess, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[2:]).pid, 0)
peak_mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
with open(sys.argv[1], "w") as file:
    print(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak_mib, file=file)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Timing:
    seconds: float
    cpu_s: float
    peak_mib: float
    """Of the largest process."""
    stdout: str
    tiles: int = 0
    stages: dict[str, float] = field(default_factory=dict)
    tissue_mm2: float = 0

    @property
    def rate(self) -> float:
        return self.tiles / self.seconds


def time_process(*command: object, fresh: bool = True, environment: dict[str, str] = ENVIRONMENT) -> Timing:
    """With `fresh`, nothing is left in OUT for the command to reuse."""
    if fresh:
        shutil.rmtree(OUT, ignore_errors=True)
    with tempfile.NamedTemporaryFile("r") as meter:
        arguments = [sys.executable, "-S", "-c", _METER, meter.name, *map(str, command)]
        done = subprocess.run(arguments, capture_output=True, text=True, env=environment)
        if done.returncode:
            raise SystemExit(f"{' '.join(arguments[5:])} failed:\n{done.stderr[-3000:]}")
        return Timing(*map(float, meter.read().split()), done.stdout)


def with_summaries(timing: Timing) -> Timing:
    """Add the tiles and the stages' seconds, from the summaries that the process printed."""
    summaries = [json.loads(line) for line in timing.stdout.splitlines()]
    stages = sum((Counter(each["seconds"]) for each in summaries), Counter())
    tissue_mm2 = sum(each["quality"]["tissue_mm2"] for each in summaries if each["quality"])
    return replace(timing, tiles=sum(each["tiles"] for each in summaries), stages=dict(stages), tissue_mm2=tissue_mm2)


def time_run(slide: Path, model: object, *flags: object, fresh: bool = True) -> Timing:
    command = (*ENGINE, "run", slide, "--model", model, "-o", OUT, "--json", *flags)
    return with_summaries(time_process(*command, fresh=fresh))


def median_of(times: int, once: Callable[[], Timing]) -> Timing:
    return sorted((once() for _ in range(times)), key=lambda each: each.seconds)[times // 2]


def calls_a_second(call: Callable[[], object], threads: int, seconds: float) -> float:
    """Of these threads together, each calling again and again once it is warm."""

    def rate(_: int) -> float:
        call()
        started, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds:
            call()
            count += 1
        return count / elapsed

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(rate, range(threads)))


def network_seconds_a_tile(model_name: object, threads: int | None = None) -> float:
    """With every core, or so many threads, scoring a tile that lies ready in memory."""
    from wsi_engine.backends import open_backend
    from wsi_engine.model import load_model
    from wsi_engine.model.drawn import drawn_tiles
    from wsi_engine.options import Options

    model = load_model(str(model_name))
    backend, tiles = open_backend(model.reference, model.sha256, "onnx").backend, drawn_tiles(model.card)[:1]
    return 1 / calls_a_second(lambda: backend.predict(tiles), Options(workers=threads).threads, seconds=1)
