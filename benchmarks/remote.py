"""A 40x slide on an S3 server with 20 ms of delay, against the same slide on the disk."""

import json
import shutil
from pathlib import Path
from statistics import median

from benchmarks.bench import Bench
from benchmarks.measure import ENGINE, OUT, Timing, time_process, with_summaries
from benchmarks.slides import Layout
from tests.support.object_store import ObjectStore

_DELAY_S = 0.02
_PAIRS = 3


def _run(slide: Path | str, environment: dict[str, str]) -> tuple[Timing, object]:
    """The timing, and the result."""
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = (*ENGINE, "run", slide, "--model", "breast", "-o", OUT, "--json")
    timing = with_summaries(time_process(*command, environment=environment))
    summary = json.loads(timing.stdout)
    files = [Path(summary["output"], name).read_bytes() for name in ("tiles.csv", "regions.geojson", "overlay.jpg")]
    shutil.rmtree(OUT)
    return timing, (summary["label"], files)


def remote(bench: Bench) -> None:
    """Local and remote runs take turns. The server runs on this machine, so its work counts against us."""
    slide, pairs = bench.slide(Layout()), []
    with ObjectStore(slide.parent, _DELAY_S, page=1000) as server:
        for _ in range(_PAIRS):
            server.requests.clear()
            local, expected = _run(slide, server.environment())
            far, found = _run(f"s3://bucket/{slide.name}", server.environment())
            if found != expected:
                raise SystemExit("The slide on S3 gave another result than the local one.")
            pairs.append((local, far))
    ratios = [far.seconds / local.seconds for local, far in pairs]
    local, far = pairs[ratios.index(median(ratios))]
    bench.add("Standard, breast, local", local)
    bench.add("Standard, breast, on S3 with 20 ms of delay", far)
    bench.target("On S3, over the local time", median(ratios), "<=", 1.5)
    bench.target("On S3, the share of the file that is fetched", server.sent_bytes() / slide.stat().st_size, "<=", 0.2)
    bench.notes.append(
        f"On S3: {server.sent_bytes() / 1e6:.1f} of {slide.stat().st_size / 1e6:.1f} MB in {len(server.requests)} "
        f"requests, at most {server.rounds()} of them one after another. {far.cpu_s:.1f} s of CPU, against "
        f"{local.cpu_s:.1f} s. The pairs' ratios of time: {', '.join(f'{ratio:.2f}' for ratio in ratios)}."
    )
