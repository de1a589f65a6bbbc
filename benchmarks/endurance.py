"""Cohorts under stress: `python -m benchmarks.endurance IMAGES`.

Runs 200 mixed slides while killing the process at random; reruns 1,000 finished slides; and resumes one slide that was
killed at 70%. Exits with 1 if any result differs from an unbroken run's.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from benchmarks.bench import Bench
from benchmarks.cases import CNN, PLAIN
from benchmarks.measure import ENGINE, ENVIRONMENT, OUT, WORK, time_run
from benchmarks.slides import Layout

TINY = Layout(3600, 2700, 0.5, tissue=0.5, distinct=2)


def link_copies(originals: list[Path], folder: Path, count: int) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for index in range(count):
        original = originals[index % len(originals)]
        target = (
            folder / f"{index:04}{''.join(original.suffixes[-2:] if 'ome' in original.name else [original.suffix])}"
        )
        if original.is_dir():
            shutil.copytree(original, folder / f"{index:04}", copy_function=os.link)
        else:
            target.hardlink_to(original)
    return folder


def results(output: Path) -> dict[str, object]:
    found = {}
    for path in output.glob("*/summary.json"):
        summary, tiles = json.loads(path.read_text()), path.with_name("tiles.csv")
        found[summary["slide"]] = (summary["status"], summary["regions"], tiles.exists() and tiles.read_bytes())
    return found


def start(slides: Path, output: Path, *flags: str) -> psutil.Popen:
    command = [*ENGINE, "run", slides, "-o", output, *flags]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=ENVIRONMENT)


def cohort(bench: Bench) -> bool:
    kinds = [
        replace(TINY, format=kind, seed=seed) for seed, kind in enumerate(("jpeg", "ome-tiff", "dicom", "jpeg2000"))
    ]
    originals = [bench.slide(layout) for layout in (*kinds, replace(TINY, downsamples=(1,)), replace(TINY, seed=9))]
    content = originals[0].read_bytes()
    for name, spoilt in {"cut.svs": content[: len(content) // 2], "junk.svs": content[999:]}.items():
        (WORK / name).write_bytes(spoilt)
        originals.append(WORK / name)
    slides, unbroken = link_copies(originals, WORK / "cohort", 200), WORK / "unbroken"
    for folder in (OUT, unbroken):
        shutil.rmtree(folder, ignore_errors=True)

    process, samples, started = start(slides, unbroken), [], time.perf_counter()
    while process.poll() is None:
        samples.append((process.memory_info().rss / 2**20, process.num_fds()))
        time.sleep(0.05)
    seconds = time.perf_counter() - started
    quarters = [part.max(axis=0) for part in np.array_split(np.array(samples), 4)]
    print(f"200 slides, unbroken: {seconds:.1f} s")
    print("  peak MiB by quarter:", *(f"{mib:.0f}" for mib, _ in quarters))
    print("  peak descriptors by quarter:", *(f"{count:.0f}" for _, count in quarters))

    rng, kills = random.Random(0), 0
    while True:
        process = start(slides, OUT)
        try:
            process.wait(1 + rng.random() * seconds / 5)
            break
        except psutil.TimeoutExpired:
            for each in (*process.children(recursive=True), process):
                each.kill()
            process.wait()
            kills += 1
    expected, found = results(unbroken), results(OUT)
    rows = len((OUT / "slides.csv").read_text().splitlines()) - 1
    same = sum(found.get(slide) == result for slide, result in expected.items())
    print(f"With {kills} kills: {same} of 200 results as unbroken, {rows} rows")
    return found == expected and len(found) == rows == 200


def rerun(bench: Bench) -> None:
    slides = link_copies([bench.slide(Layout(1800, 1400, 0.5, tissue=1, distinct=1))], WORK / "cohort", 1000)
    first, second = time_run(slides, "breast"), time_run(slides, "breast", fresh=False)
    print(f"1,000 slides: {first.seconds:.1f} s; again, all finished: {second.seconds:.1f} s")


def resume(bench: Bench) -> bool:
    slide = bench.slide(Layout(60_000, 48_000, seed=5))
    whole = time_run(slide, CNN, *PLAIN)
    expected = results(OUT)
    shutil.rmtree(OUT)
    process = start(slide, OUT, "--model", CNN, *PLAIN)
    time.sleep(0.7 * whole.seconds)
    process.kill()
    process.wait()
    rest = time_run(slide, CNN, *PLAIN, fresh=False)
    print(f"One slide: {whole.seconds:.1f} s; killed at 70%, the rest took {rest.seconds / whole.seconds:.0%} of that")
    return results(OUT) == expected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    bench = Bench(parser.parse_args().images, None)
    same = cohort(bench) & resume(bench)
    rerun(bench)
    if not same:
        raise SystemExit("Some results differ from an unbroken run's.")


if __name__ == "__main__":
    main()
