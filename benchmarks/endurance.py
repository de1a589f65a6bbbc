"""Cohorts under stress: `python -m benchmarks.endurance`.

Runs 1,000 slides while killing the processes at random, and then 5,000 damaged files. Every slide holds carcinoma. They
are drawn, and the model goes by colour, so that the time goes to the engine. Exits with 1 if anything goes wrong.
"""

import argparse
import contextlib
import csv
import json
import shutil
import subprocess
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.measure import ENGINE, ENVIRONMENT, OUT, WORK, time_run
from tests.slide.writers import write_czi, write_dicom
from tests.support.colour_model import write_colour_model
from tests.support.synthetic import picture, write_svs, write_tiff

FOLDER = WORK / "endurance"
MODEL = FOLDER / "model"
SLIDES = FOLDER / "slides"
_KILLS_EVERY = 25
"""About one kill for this many slides."""


def write_originals(folder: Path) -> list[Path]:
    folder.mkdir()
    pixels = picture(768, 640, ("normal", (64, 64, 704, 576)), ("invasive", (256, 256, 640, 512)))
    write_svs(folder / "jpeg.svs", pixels)
    write_svs(folder / "one-level.svs", pixels, downsamples=(1,))
    write_tiff(folder / "zlib.tif", pixels, downsamples=(1, 4))
    write_tiff(folder / "jpeg2000.tif", pixels, compression="jpeg2000")
    write_tiff(folder / "strips.tif", pixels, tile=None, compression="lzw")
    write_dicom(folder / "dicom.dcm", [pixels], 1)
    write_czi(folder / "zeiss.czi", [[pixels.repeat(2, axis=0).repeat(2, axis=1)]], compression=5)
    Image.fromarray(pixels).save(folder / "picture.png", dpi=(25_400, 25_400))
    return sorted(folder.iterdir())


def damaged(content: bytes, rng: np.random.Generator) -> bytes:
    """Cut short; with zeros to the end; with a stretch of zeros or of noise; or with bytes of a header changed."""
    data, at = np.frombuffer(content, np.uint8).copy(), int(rng.integers(len(content)))
    stretch = data[at : at + int(np.exp(rng.uniform(0, np.log(len(data)))))]
    match rng.integers(5):
        case 0:
            data = data[:at]
        case 1:
            data[at:] = 0
        case 2:
            stretch[:] = 0
        case 3:
            stretch[:] = rng.integers(256, size=len(stretch))
        case _:
            data[rng.integers(-900, 900, 6)] = rng.integers(256, size=6)
    return data.tobytes()


def write_cohort(originals: list[Path], count: int, rng: np.random.Generator | None = None) -> None:
    """Each slide has a folder of its own, since DICOM files that lie together are one slide. `rng` damages them."""
    for folder in (SLIDES, OUT):
        shutil.rmtree(folder, ignore_errors=True)
    for index in range(count):
        original = originals[index % len(originals)]
        path = SLIDES / f"{index:04}" / f"{index:04}-{original.name}"
        path.parent.mkdir(parents=True)
        path.write_bytes(damaged(original.read_bytes(), rng) if rng else original.read_bytes())


def start() -> psutil.Popen:
    command = [*ENGINE, "run", SLIDES, "-o", OUT, "--model", MODEL, "--default-mpp", "1"]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=ENVIRONMENT)


def results() -> dict[int, object]:
    found = {}
    for path in OUT.glob("*/summary.json"):
        summary, tiles = json.loads(path.read_text()), path.with_name("tiles.csv")
        outcome = (summary["label"], summary["regions"], tiles.exists() and tiles.read_bytes())
        found[int(Path(summary["slide"]).relative_to(SLIDES).parts[0])] = outcome
    return found


def table() -> list[dict[str, str]]:
    with (OUT / "slides.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def is_cleared(row: dict[str, str]) -> bool:
    """The plain images are outvoted by their normal tiles, so review is as right as `invasive`."""
    return row["status"] in ("ok", "no_tissue") and row["label"] != "invasive" and row["needs_review"] != "True"


def under_kills(originals: list[Path], count: int) -> bool:
    write_cohort(originals, _KILLS_EVERY)
    seconds = time_run(SLIDES, MODEL, "--default-mpp", 1).seconds
    expected, sound = results(), not any(map(is_cleared, table()))

    write_cohort(originals, count)
    rng, kills = np.random.default_rng(0), 0
    while True:
        process = start()
        try:
            process.wait(2 * seconds * rng.random())
            break
        except psutil.TimeoutExpired:
            for each in (process, *process.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()
            kills += 1
    same = sum(result == expected[index % len(originals)] for index, result in results().items())
    again = time_run(SLIDES, MODEL, "--default-mpp", 1, fresh=False)
    print(f"With {kills} kills: {same} of {count} results equal an unbroken run's, in {len(table())} rows")
    print(f"  run again, all finished: {again.seconds:.1f} s")
    return sound and same == len(table()) == count


def with_damage(originals: list[Path], count: int) -> bool:
    write_cohort(originals, count, np.random.default_rng(0))
    process, samples = start(), []
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = (process, *process.children(recursive=True))
            samples.append(np.sum([(each.memory_info().rss / 2**20, each.num_fds()) for each in family], axis=0))
        time.sleep(0.2)
    rows = table()
    silent = [row["slide"] for row in rows if is_cleared(row)]
    unexplained = [f"{row['slide']}: {row['error']}" for row in rows if "Please report" in row["error"]]
    mib, files = np.transpose([part.max(axis=0) for part in np.array_split(np.array(samples), 4)]).astype(int)
    print(f"{count} damaged files, {len(rows)} rows:", dict(Counter(row["status"] for row in rows)))
    print(f"  cleared without review: {len(silent)}", *silent)
    print(f"  errors of no known cause: {len(unexplained)}", *unexplained, sep="\n    ")
    print("  by quarter of the run, over all its processes: peak MiB", *mib, "and open files", *files)
    return len({row["slide"] for row in rows}) == count and not silent and not unexplained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=int, default=1000)
    parser.add_argument("--damaged", type=int, default=5000)
    given = parser.parse_args()
    shutil.rmtree(FOLDER, ignore_errors=True)
    write_colour_model(MODEL)
    originals = write_originals(FOLDER / "originals")
    if not under_kills(originals, given.slides) & with_damage(originals, given.damaged):
        raise SystemExit("Some results were wrong or missing.")


if __name__ == "__main__":
    main()
