"""What `make bench` times. Each group adds rows to the table, and the targets that those rows decide."""

import shutil
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import cv2

from benchmarks import flows
from benchmarks.bench import Bench
from benchmarks.measure import (
    ENGINE,
    OUT,
    WORK,
    Timing,
    median_of,
    network_seconds_a_tile,
    time_process,
    time_run,
    with_summaries,
)
from benchmarks.networks import imported_resnet, in_8_bits, random_model
from benchmarks.remote import remote
from benchmarks.slides import Layout, images_of
from wsi_engine.model import load_model

CNN = "multiscale-cnn"
PLAIN = ("--stain", "none")
STANDARD = Layout()
SMALL = Layout(20_000, 16_000, seed=1)
OTHER = Layout(41_000, 30_000, tile_px=256, distinct=16, seed=6)
LARGE = Layout(100_000, 80_000, tissue=0.58, seed=2)
TENTH = replace(LARGE, width_px=33_000, height_px=26_000)
_RECIPE = """
card = { name = "timed", tile_width_px = 512, tile_height_px = 512, mpp = 0.42, classes = [
    "normal", "benign", "in_situ", "invasive"], lesion_classes = [], carcinoma_classes = [] }
network = { name = "multiscale-cnn" }
data = [{ hold_out = 0 }]
fit = { epochs = 1, tiles_per_epoch = 256, batch = 16 }
"""


def headline(bench: Bench) -> None:
    slide = bench.slide(STANDARD)
    rates = [bench.race(slide, CNN, "no stain step"), bench.race(slide, CNN, "Macenko", "macenko")]
    plain = bench.run("Standard, no stain step", slide, CNN, *PLAIN, peer_rate=rates[0], times=3)
    macenko = bench.run("Standard, Macenko", slide, CNN, "--stain", "macenko", peer_rate=rates[1], times=3)
    bench.target("No stain step, over the fastest peer", plain.over_peer, ">=", 6)
    bench.target("Macenko, over the fastest peer that has it", macenko.over_peer, ">=", 9)
    bench.target("Macenko's time over none", macenko.timing.seconds / plain.timing.seconds, "<=", 1.15)


def sizes(bench: Bench) -> None:
    tenth = bench.run("A tenth of the next", bench.slide(TENTH), CNN, *PLAIN, times=3)
    large = bench.run("100,000 x 80,000 px", bench.slide(LARGE), CNN, *PLAIN, times=3)
    bench.target("A large slide, over the limit", large.over_limit, "<=", 1.6)
    bench.target(
        f"{large.timing.tiles / tenth.timing.tiles:.1f} times the tissue: times the time",
        large.timing.seconds / tenth.timing.seconds,
        "<=",
        10,
    )
    bench.target("Ten times the tissue: MiB", large.timing.peak_mib, "<=", 1024)
    flat = Layout(100_000, 100_000, 0.5, tissue=0.02, downsamples=(1,), seed=3)
    bench.target(
        "One level of 100,000 px square: MiB",
        bench.run("100,000 px square, one level, sparse", bench.slide(flat), CNN, *PLAIN).timing.peak_mib,
        "<=",
        1024,
    )
    resection = bench.run("200 mm² at 40x, breast", bench.slide(Layout(80_000, 64_000, tissue=0.66, seed=4)), "breast")
    bench.target("200 mm² with breast, over the limit", resection.over_limit, "<=", 1.3)
    bench.run("200 mm² at 20x, breast", bench.slide(Layout(40_000, 32_000, 0.5, tissue=0.66, seed=4)), "breast")


def images(bench: Bench) -> None:
    folder, paths = bench.work / "images", sorted(bench.images.rglob("*.jpg"))
    if not folder.exists():
        folder.mkdir(parents=True)
        for index in range(400):
            cv2.imwrite(
                str(folder / f"{index}.jpg"), cv2.flip(cv2.imread(str(paths[index % len(paths)])), index // len(paths))
            )
    one = bench.run("One image, breast", folder / "0.jpg", "breast", "--mpp", STANDARD.image_mpp, times=3)
    bench.target("A small image, seconds", one.timing.seconds, "<=", 1.5)
    bench.run("400 images, breast", folder, "breast", "--mpp", STANDARD.image_mpp)
    helped = bench.add("--help", median_of(5, lambda: time_process(*ENGINE, "--help")))
    bench.target("--help, seconds", helped.timing.seconds, "<=", 0.3)


def formats(bench: Bench) -> None:
    at_20x = replace(OTHER, width_px=OTHER.width_px // 2, height_px=OTHER.height_px // 2, mpp=0.5)
    for name, layout in {
        "40x JPEG": OTHER,
        "20x JPEG": at_20x,
        "40x JPEG 2000": replace(OTHER, format="jpeg2000"),
        "20x JPEG 2000": replace(at_20x, format="jpeg2000"),
        "40x DICOM": replace(OTHER, format="dicom"),
        "40x OME-TIFF": replace(OTHER, format="ome-tiff"),
        "40x, one level": replace(OTHER, downsamples=(1,)),
        "Sparse biopsies, 100,000 x 80,000 px": replace(LARGE, tissue=0.03),
    }.items():
        bench.run(name, bench.slide(layout), CNN, *PLAIN)
        bench.run(f"{name}, breast", bench.slide(layout), "breast")


def models(bench: Bench) -> None:
    slide = bench.slide(STANDARD)
    own, default = (bench.run(f"Standard, {name}, its own stain", slide, name, times=3) for name in (CNN, "breast"))
    bench.target("breast's time over multiscale-cnn's", default.timing.seconds / own.timing.seconds, "<=", 2)
    bench.run("Standard, CNN+SVM", slide, random_model("svm"))
    bench.run("Small 40x JPEG, multilevel Xception", bench.slide(SMALL), random_model("xception"))


def resnet(bench: Bench) -> None:
    """Needs class folders and the Hugging Face hub. The fit, the 8-bit check and the slide share no image."""
    slide, image_mpp = bench.slide(STANDARD), STANDARD.image_mpp
    shown = set(images_of(bench.images, STANDARD))
    others = [path for path in sorted(bench.images.glob("*/*.jpg")) if path not in shown]
    with tempfile.TemporaryDirectory() as folder:
        model = imported_resnet(others[::2], image_mpp, Path(folder, "exact"))
        _race_resnet(bench, slide, model, in_8_bits(model, others[1::2], image_mpp, Path(folder, "rounded")))


def _race_resnet(bench: Bench, slide: Path, model: Path, rounded: Path) -> None:
    rate = bench.race(slide, model, "ResNet-34")
    exact = bench.run("Standard, ResNet-34", slide, model, peer_rate=rate)
    rough = bench.add("Standard, ResNet-34 in 8 bits", time_run(slide, rounded), peer_rate=rate)
    bench.target("ResNet-34, over the fastest peer", exact.over_peer, ">=", 1.6)
    bench.target("ResNet-34 in 8 bits, over the fastest peer", rough.over_peer, ">=", 2.5)
    bench.notes.append(f"ResNet-34 in 8 bits: {load_model(rounded).card.int8}")


def settings(bench: Bench) -> None:
    slide = bench.slide(STANDARD)
    base = bench.run("Standard, overlap 0", slide, CNN, *PLAIN, times=3)
    for overlap in (0.5, 0.75):
        row = bench.run(f"Standard, overlap {overlap}", slide, CNN, *PLAIN, "--overlap", overlap, times=3)
        network_s = row.limit_s * (1 - base.timing.tiles / row.timing.tiles)
        extra = (row.timing.seconds - base.timing.seconds) / network_s
        bench.target(f"Overlap {overlap}: extra time over the network's for the extra tiles", extra, "<=", 1.1)
    for method in ("reinhard", "ruifrok", "macenko", "vahadane"):
        bench.run(f"Standard, {method}", slide, CNN, "--stain", method)


def ways_in(bench: Bench) -> None:
    slide, stores = bench.slide(STANDARD), WORK / "stores"
    bench.run("Standard, command line", slide, CNN, *PLAIN)
    call = f"wsi_engine.run({str(slide)!r}, model={CNN!r}, stain='none', output={str(OUT)!r})"
    script = f"import wsi_engine; print({call}.summary.to_json())"
    bench.time("Standard, Python", lambda: with_summaries(time_process(sys.executable, "-c", script)), CNN)
    shutil.rmtree(stores, ignore_errors=True)
    bench.add(
        "Standard, making a tile store", time_process(*ENGINE, "tile", slide, "--model", CNN, *PLAIN, "-o", stores)
    )
    bench.run("Standard, from the tile store", stores, CNN, *PLAIN)
    shutil.rmtree(stores)


def cluster(bench: Bench) -> None:
    """Local and cluster runs take turns, so that a change in the machine's speed meets both."""
    from distributed import LocalCluster

    slide, pairs = bench.slide(Layout(60_000, 48_000, seed=5)), []
    for _ in range(3):
        local = time_run(slide, CNN, *PLAIN, "--workers", 2)
        with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as two:
            flags = (*PLAIN, "--scheduler", two.scheduler_address)
            time_run(bench.slide(SMALL), CNN, *flags)  # a cluster's workers have their imports behind them
            cpu_s, tasks = time.process_time(), two.scheduler.n_tasks
            pairs.append(
                (local, time_run(slide, CNN, *flags), time.process_time() - cpu_s, two.scheduler.n_tasks - tasks)
            )
    local, remote, cpu_s, tasks = sorted(pairs, key=lambda pair: pair[1].rate / pair[0].rate)[1]
    bench.add("60,000 x 48,000 px, local threads", local, tile_s := network_seconds_a_tile(CNN, threads=2))
    bench.add("60,000 x 48,000 px, two one-thread workers", replace(remote, peak_mib=0), tile_s)
    bench.notes.append(
        f"{tasks} cluster tasks took {cpu_s:.2f} s of the scheduler's CPU, {remote.cpu_s:.2f} s of the client's."
    )
    bench.target("Two workers' rate over the local run's", remote.rate / local.rate, ">=", 0.85)


def flow(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as root:
        seconds = flows.measure(bench.slide(STANDARD), "breast", 3, Path(root).resolve())
    for name, values in seconds.items():
        bench.add(f"Standard, breast, Prefect: {name.strip()}", Timing(median(values), 0, 0, ""))
    bench.target("Seconds from settling to a running flow", max(seconds[flows.LATENCY]), "<=", flows.TARGET_S)


def training(bench: Bench) -> None:
    """Needs the images in class folders."""
    recipe = WORK / "recipe.toml"
    recipe.write_text(_RECIPE)
    few = bench.work / "few"
    for folder in (path for path in bench.images.iterdir() if path.is_dir()):
        (few / folder.name).mkdir(parents=True, exist_ok=True)
        for image in sorted(folder.iterdir())[:2]:
            shutil.copyfile(image, few / folder.name / image.name)
    flags = ("--mpp", STANDARD.image_mpp, "-o", OUT)
    short, long = (time_process(*ENGINE, "train", recipe, "--data", few, *flags, "--epochs", n) for n in (1, 5))
    bench.add("Training the multi-scale CNN", replace(long, seconds=long.seconds - short.seconds, tiles=4 * 256))
    count = len(list(bench.images.rglob("*.jpg")))
    bench.add(f"evaluate, {count} images, breast", time_process(*ENGINE, "evaluate", "breast", bench.images, *flags))


GROUPS = {
    group.__name__: group
    for group in (headline, sizes, images, formats, models, resnet, settings, ways_in, cluster, remote, flow, training)
}
