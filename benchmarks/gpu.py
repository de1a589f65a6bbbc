"""Each backend beside a plain PyTorch loop, on a whole slide and on the network alone: `python -m benchmarks.gpu`.

Every row is measured in a process of its own, after its model is loaded and warm. Without a GPU, rows that need one
say so and the rest run on the CPU.
"""

import argparse
import math
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measure import calls_a_second
from wsi_engine.errors import UsageError
from wsi_engine.execution.tuning import tune_process

GOAL = 4
DEMO = Path(".cache/CMU-1-Small-Region.svs")
SLIDES = Path(".cache/bench")
_NETWORK_S = 3


@dataclass(frozen=True)
class Row:
    what: str
    tiles: int
    slide_s: float
    network_tiles_per_s: float


def ours(slide: Path, model_name: str, backend: str) -> Row:
    """The slide's time is a whole run: tissue, stain fit, scoring, regions and every output file."""
    tune_process()
    import wsi_engine
    from wsi_engine.backends import open_backend
    from wsi_engine.backends.batching import batch_for
    from wsi_engine.model import load_model
    from wsi_engine.model.drawn import drawn_tiles
    from wsi_engine.options import Options

    model = load_model(model_name)
    choice = open_backend(model.reference, model.sha256, backend)
    on_gpu = choice.backend.on_gpu
    tiles = drawn_tiles(model.card)[:1] * (batch_for(model.card) if on_gpu else 4)
    network = len(tiles) * calls_a_second(
        lambda: choice.backend.predict(tiles), 4 if on_gpu else Options().threads, _NETWORK_S
    )
    with tempfile.TemporaryDirectory() as output:
        options = {"model": model_name, "backend": backend}
        wsi_engine.run(slide, output=Path(output, "warm"), **options)  # its child process loads the model once
        started = time.perf_counter()
        summary = wsi_engine.run(slide, output=Path(output, "timed"), **options).summary
        seconds = time.perf_counter() - started
    return Row("ONNX Runtime on the CPU" if backend == "onnx" else choice.reason, summary.tiles, seconds, network)


def plain(slide: Path, model_name: str, _: str) -> Row:
    import torch

    from benchmarks.gpu_plain import BATCH, Tiles, score, score_slide
    from benchmarks.planned import planned
    from wsi_engine.model.networks import load_network
    from wsi_engine.options import Options

    options, device = Options(model=model_name), "cuda" if torch.cuda.is_available() else "cpu"
    with planned(slide, options) as (opened, plan):
        model = opened.jobs[0].model
    network, (width, height) = load_network(model).to(device), model.card.tile_px
    pixels = torch.randint(256, (BATCH, height, width, 3), dtype=torch.uint8, pin_memory=device == "cuda")
    batches = [pixels] * (8 if device == "cuda" else 1)
    rate = BATCH * len(batches) * calls_a_second(lambda: score(network, batches, device), 1, _NETWORK_S)
    frame = plan.grid.frame
    boxes = plan.windows.boxes(plan.windows.over(plan.tiles)) * ([frame.step_x, frame.step_y] * 2)
    tiles = Tiles(str(slide), boxes.astype(int).tolist(), (width, height))
    multiprocessing.set_start_method(None, force=True)  # the platform's own, not the one that this process came by
    started = time.perf_counter()
    count = len(score_slide(network, tiles, device, options.threads))
    return Row(f"Plain loop: OpenSlide, DataLoader, FP32 on {device}", count, time.perf_counter() - started, rate)


def default_slide() -> Path:
    """100,000 x 80,000 px at 40x, laid out from the demo slide's tissue. Reading it costs what a scan's tiles do."""
    import openslide

    from benchmarks.slides import Layout, build_slide

    with tempfile.TemporaryDirectory() as images, openslide.OpenSlide(DEMO) as demo:
        demo.read_region((650, 900), 0, (960, 1920)).convert("RGB").save(Path(images, "field.png"))
        return build_slide(Path(images), SLIDES / "gpu.svs", Layout(100_000, 80_000, tissue=0.4, image_mpp=0.5))


def compare(slide: Path, model: str, backends: list[str]) -> bool:
    """Print a model's table. False if a row could not be measured."""
    print(f"\n{model} on {slide.name}, {os.cpu_count()} cores\n")
    print("| | Tiles | Whole slide, s | Against the plain loop | Network alone, tiles/s |\n|---|---|---|---|---|")
    baseline_s, best_s, whole = math.nan, math.inf, True
    for name in ("plain", *backends):
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                row = process.submit(plain if name == "plain" else ours, slide, model, name).result()
        except UsageError as error:
            print(f"| {name}: not measured. {error} | | | | |", flush=True)
            whole = False
            continue
        if name == "plain":
            baseline_s = row.slide_s
        else:
            best_s = min(best_s, row.slide_s)
        cells = (row.what, str(row.tiles), f"{row.slide_s:.1f}", f"{baseline_s / row.slide_s:.1f}x")
        print(f"| {' | '.join(cells)} | {row.network_tiles_per_s:.0f} |", flush=True)
    print(f"\nThe best is {baseline_s / best_s:.1f}x the plain loop. The goal, on a GPU, is {GOAL}x.")
    return whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slide", type=Path, help="one that OpenSlide reads; by default one is laid out")
    parser.add_argument("--models", nargs="+", default=["multiscale-cnn", "breast"])
    parser.add_argument("--backends", nargs="+", default=["onnx", "torch", "tensorrt"])
    given = parser.parse_args()
    if not given.slide and not DEMO.exists():
        parser.error(f"give --slide, or fetch the demo slide with: make {DEMO}")
    slide = given.slide or default_slide()
    with slide.open("rb") as file:  # so that the first row does not pay for a cold disk
        while file.read(1 << 24):
            pass
    results = [compare(slide, model, given.backends) for model in given.models]
    raise SystemExit(not all(results))


if __name__ == "__main__":
    main()
