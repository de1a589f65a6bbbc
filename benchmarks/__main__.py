"""Time every path as whole processes, and print one table. Run it on a quiet machine."""

import argparse
from dataclasses import replace
from pathlib import Path

from benchmarks.bench import Bench, Row
from benchmarks.cases import CNN, GROUPS, SMALL
from benchmarks.measure import time_run
from benchmarks.peers import Peers

_STAGES = ("plan", "infer", "fuse", "publish")


def _cell(value: float | None, digits: int) -> str:
    return f"{value:.{digits}f}" if value else ""


def _cells(row: Row) -> list[str]:
    timing = row.timing
    stages = [_cell(timing.stages.get(stage), 2) for stage in _STAGES]
    counts = [_cell(value, 0) for value in (timing.tiles, timing.rate, timing.peak_mib)]
    return [row.name, _cell(timing.seconds, 2), *stages, *counts, _cell(row.over_peer, 1), _cell(row.over_limit, 2)]


def _print_table(header: list[str], rows: list[list[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of H&E images at 0.56 um/px, to lay slides out from")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--peers", nargs=2, type=Path, metavar=("PYTHON", "SCRIPTS"), help="race the peers too")
    given = parser.parse_args()
    bench = Bench(given.images, given.peers and Peers(*given.peers))
    time_run(bench.slide(SMALL), CNN)  # so that no timing includes compiling bytecode
    if bench.peers:  # nor a peer's first start
        bench.peers.race(bench.slide(replace(SMALL, width_px=4000, height_px=3000)), CNN)
    try:
        for name in given.only:
            GROUPS[name](bench)
    finally:
        header = ["Case", "Seconds", *_STAGES, "Tiles", "Tiles/s", "Peak MiB", "x fastest peer", "x limit"]
        _print_table(header, [_cells(row) for row in bench.rows])
        _print_table(
            ["Target", "Measured", "Bound", "Met"],
            [
                [
                    what,
                    f"{value:.3g}",
                    f"{sign} {bound:g}",
                    "yes" if (value >= bound if sign == ">=" else value <= bound) else "NO",
                ]
                for what, value, sign, bound in bench.targets
            ],
        )
        print(*bench.notes, sep="\n")


main()
