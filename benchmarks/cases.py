"""What `make bench` times. Each group adds rows to the table, and the targets that those rows decide."""

import shutil
import sys
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import cv2

from benchmarks.measure import ENGINE, OUT, WORK, Timing, network_seconds_a_tile, time_process, time_run, with_summaries
from benchmarks.networks import random_model
from benchmarks.peers import Peers
from benchmarks.slides import Layout, build_slide

CNN = "multiscale-cnn"
PLAIN = ("--stain", "none")
STANDARD = Layout()
SMALL = Layout(20_000, 16_000, seed=1)
LARGE = Layout(100_000, 80_000, tissue=0.58, seed=2)
_limit = cache(network_seconds_a_tile)


@dataclass(frozen=True)
class Row:
    name: str
    timing: Timing
    limit_s: float | None = None
    """What the network alone would take for as many tiles."""
    peer_rate: float | None = None
    """The fastest peer's tiles a second."""

    @property
    def over_limit(self) -> float | None:
        return self.timing.seconds / self.limit_s if self.limit_s else None

    @property
    def over_peer(self) -> float | None:
        return self.timing.rate / self.peer_rate if self.peer_rate else None


@dataclass
class Bench:
    images: Path
    peers: Peers | None
    rows: list[Row] = field(default_factory=list)
    targets: list[tuple[str, float, str, float]] = field(default_factory=list)
    """What is measured, its value, `>=` or `<=`, and its bound."""

    def slide(self, layout: Layout) -> Path:
        suffix = {"ome-tiff": ".ome.tif", "dicom": ""}.get(layout.format, ".svs")
        facts = (layout.width_px, layout.height_px, layout.mpp, layout.tissue, len(layout.downsamples), layout.seed)
        return build_slide(
            self.images, WORK / "slides" / f"{'-'.join(map(str, facts))}-{layout.format}{suffix}", layout
        )

    def add(self, name: str, timing: Timing, model: object = None, peer_rate: float | None = None) -> Row:
        print(f"{name}: {timing.seconds:.2f} s", file=sys.stderr)
        self.rows.append(Row(name, timing, model and _limit(model) * timing.tiles, peer_rate))
        return self.rows[-1]

    def run(
        self, name: str, slide: Path, model: object, *flags: object, peer_rate: float | None = None, times: int = 1
    ) -> Row:
        """With several `times`, the median run."""
        timings = sorted((time_run(slide, model, *flags) for _ in range(times)), key=lambda each: each.seconds)
        return self.add(name, timings[times // 2], model, peer_rate)

    def race(self, slide: Path, model: object, what: str, stain: str = "none") -> float | None:
        if not self.peers:
            return None
        timings = self.peers.race(slide, model, stain)
        return max(self.add(f"{name}, {what}", timing).timing.rate for name, timing in timings.items())

    def target(self, what: str, value: float | None, sign: str, bound: float) -> None:
        if value is not None:
            self.targets.append((what, value, sign, bound))


def headline(bench: Bench) -> None:
    slide = bench.slide(STANDARD)
    rates = [bench.race(slide, CNN, "no stain step"), bench.race(slide, CNN, "Macenko", "macenko")]
    plain = bench.run("40x JPEG, no stain step", slide, CNN, *PLAIN, peer_rate=rates[0], times=3)
    macenko = bench.run("40x JPEG, Macenko", slide, CNN, "--stain", "macenko", peer_rate=rates[1], times=3)
    bench.target("No stain step, over the fastest peer", plain.over_peer, ">=", 6)
    bench.target("Macenko, over the fastest peer that has it", macenko.over_peer, ">=", 9)
    bench.target("Macenko's time over none", macenko.timing.seconds / plain.timing.seconds, "<=", 1.15)


def sizes(bench: Bench) -> None:
    tenth = bench.run("40x JPEG", bench.slide(STANDARD), CNN, *PLAIN)
    large = bench.run("100,000 x 80,000 px", bench.slide(LARGE), CNN, *PLAIN)
    bench.target("A large slide, over the limit", large.over_limit, "<=", 1.6)
    bench.target(
        "Ten times the tissue: time a tile, over the smaller's", tenth.timing.rate / large.timing.rate, "<=", 1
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
    folder, paths = WORK / "images", sorted(bench.images.rglob("*.jpg"))
    if not folder.exists():
        folder.mkdir(parents=True)
        for index in range(400):
            cv2.imwrite(
                str(folder / f"{index}.jpg"), cv2.flip(cv2.imread(str(paths[index % len(paths)])), index // len(paths))
            )
    one = bench.run("One image, breast", folder / "0.jpg", "breast", "--mpp", STANDARD.image_mpp, times=3)
    bench.target("A small image, seconds", one.timing.seconds, "<=", 1.5)
    bench.run("400 images, breast", folder, "breast", "--mpp", STANDARD.image_mpp)
    helps = sorted((time_process(*ENGINE, "--help") for _ in range(5)), key=lambda each: each.seconds)
    bench.target("--help, seconds", bench.add("--help", helps[2]).timing.seconds, "<=", 0.3)


def formats(bench: Bench) -> None:
    for name, layout in {
        "40x JPEG": SMALL,
        "20x JPEG": replace(SMALL, width_px=10_000, height_px=8_000, mpp=0.5),
        "40x JPEG 2000": replace(SMALL, format="jpeg2000", distinct=4),
        "40x DICOM": replace(SMALL, format="dicom"),
        "40x OME-TIFF": replace(SMALL, format="ome-tiff"),
        "40x, one level": replace(SMALL, downsamples=(1,)),
    }.items():
        bench.run(f"Small {name}", bench.slide(layout), CNN, *PLAIN)
    bench.run("Sparse biopsies, 100,000 x 80,000 px", bench.slide(replace(LARGE, tissue=0.03)), CNN, *PLAIN)


def models(bench: Bench) -> None:
    slide = bench.slide(STANDARD)
    own, default = (bench.run(f"40x JPEG, {name}", slide, name) for name in (CNN, "breast"))
    bench.target("breast's time over multiscale-cnn's", default.timing.seconds / own.timing.seconds, "<=", 2)
    bench.run("40x JPEG, CNN+SVM", slide, random_model("svm"))
    bench.run("Small 40x JPEG, multilevel Xception", bench.slide(SMALL), random_model("xception"))


def resnet(bench: Bench) -> None:
    slide, model = bench.slide(STANDARD), random_model("resnet34")
    rate = bench.race(slide, model, "ResNet-34")
    bench.target(
        "ResNet-34, over the fastest peer",
        bench.run("40x JPEG, ResNet-34", slide, model, peer_rate=rate).over_peer,
        ">=",
        1.6,
    )
    small = model.with_name("resnet34-8-bit")
    if not small.exists():
        time_process(*ENGINE, "models", "quantize", model, slide, "-o", small)
    row = bench.run("40x JPEG, ResNet-34 in 8 bits", slide, small, peer_rate=rate)
    bench.target("ResNet-34 in 8 bits, over the fastest peer", row.over_peer, ">=", 2.5)


def settings(bench: Bench) -> None:
    slide = bench.slide(SMALL)
    base = bench.run("Small 40x JPEG, overlap 0", slide, CNN, *PLAIN)
    for overlap in (0.5, 0.75):
        row = bench.run(f"Small 40x JPEG, overlap {overlap}", slide, CNN, *PLAIN, "--overlap", overlap)
        extra = (row.timing.seconds - base.timing.seconds) / (row.limit_s - base.limit_s)
        bench.target(f"Overlap {overlap}: extra time over the network's for the extra tiles", extra, "<=", 1.1)
    for method in ("reinhard", "ruifrok", "macenko", "vahadane"):
        bench.run(f"Small 40x JPEG, {method}", slide, CNN, "--stain", method)


def ways_in(bench: Bench) -> None:
    from distributed import LocalCluster

    slide = bench.slide(STANDARD)
    bench.run("Command line", slide, CNN, *PLAIN)
    call = f"wsi_engine.run({str(slide)!r}, model={CNN!r}, stain='none', output={str(OUT)!r})"
    bench.add(
        "Python",
        with_summaries(time_process(sys.executable, "-c", f"import wsi_engine; print({call}.summary.to_json())")),
        CNN,
    )
    stores = WORK / "stores"
    bench.add("Making a tile store", time_process(*ENGINE, "tile", slide, "--model", CNN, *PLAIN, "-o", stores))
    bench.run("From the tile store", stores, CNN, *PLAIN)
    shutil.rmtree(stores)

    slide = bench.slide(Layout(60_000, 48_000, seed=5))
    local = bench.run("60,000 x 48,000 px, local threads", slide, CNN, *PLAIN, "--workers", 2)
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        flags = (*PLAIN, "--scheduler", cluster.scheduler_address)
        time_run(bench.slide(SMALL), CNN, *flags)  # a cluster's workers have their imports behind them
        remote = bench.run("60,000 x 48,000 px, two one-thread workers", slide, CNN, *flags)
    bench.target("Two workers' rate over the local run's", remote.timing.rate / local.timing.rate, ">=", 0.85)


GROUPS = {group.__name__: group for group in (headline, sizes, images, formats, models, resnet, settings, ways_in)}
