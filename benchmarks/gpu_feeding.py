"""Does the pipeline keep the cores busy while it waits for a GPU? `python -m benchmarks.gpu_feeding SLIDE`.

No GPU takes part. A stand-in copies each batch into a buffer, as the real backends do, and answers after a fixed time.
The pipeline's rate is set against that of the same cores doing nothing but prepare the same blocks.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from unittest.mock import patch

from wsi_engine.execution.tuning import tune_process

GOAL = 0.9


class FixedLatency:
    """Works on one batch at a time, however full, and uses no core meanwhile."""

    description, precision = "stand-in", "fp32"

    def __init__(self, card, batch: int, latency_s: float) -> None:
        self.card, self.max_batch, self.latency_s = card, batch, latency_s
        self.free_at, self.batches = 0.0, []

    @contextmanager
    def buffers(self, batch: int):
        import numpy as np

        shape, classes = (batch, self.card.tile_height_px, self.card.tile_width_px, 3), len(self.card.classes)
        slots = cycle([np.empty(shape, np.uint8) for _ in range(2)])

        def launch(tiles):
            np.stack(tiles, out=next(slots)[: len(tiles)])
            self.batches.append(len(tiles))
            self.free_at = ready = max(self.free_at, time.perf_counter()) + self.latency_s

            def collect():
                time.sleep(max(0, ready - time.perf_counter()))
                return np.full((len(tiles), classes), 1 / classes, np.float32)

            return collect

        yield launch


def measure(slide: str, model: str, workers: int | None, latency_s: float, rounds: int) -> None:
    from benchmarks.planned import blocks_of, planned
    from wsi_engine.backends import Choice, choice
    from wsi_engine.backends.batching import BatchedBackend, batch_for
    from wsi_engine.execution.blocks import prepare
    from wsi_engine.options import Options
    from wsi_engine.pipeline.infer import infer

    options = Options(model=model, workers=workers)
    with planned(slide, options) as (opened, plan), ThreadPoolExecutor(options.threads) as pool:
        card = opened.jobs[0].card
        device = FixedLatency(card, batch_for(card), latency_s)
        stand_in = Choice(BatchedBackend("stand-in", device, card.output_shape), "no GPU")
        blocks = blocks_of(opened, plan)

        def rate(work) -> float:
            started = time.perf_counter()
            work()
            return len(plan.tiles) / (time.perf_counter() - started)

        def only_prepare() -> None:
            list(pool.map(lambda block: prepare(block).seconds, blocks))

        def feed() -> None:
            opened.jobs[0].clean_up()  # or the last round's predictions would be used
            infer(opened, opened.jobs, [plan])

        only_prepare()  # so that neither side reads from a cold disk
        with patch.object(choice, "_open", lambda *_: stand_in):
            pairs = [(rate(only_prepare), rate(feed)) for _ in range(rounds)]
    alone, fed = (statistics.median(rates) for rates in zip(*pairs, strict=True))
    shares = [after / before for before, after in pairs]
    print(f"{len(plan.tiles)} tiles of {model}, {options.threads} threads, median of {rounds} rounds")
    print(f"Preparing alone: {alone:.0f} tiles/s")
    print(
        f"Feeding a stand-in (NOT a GPU) of {latency_s * 1000:g} ms a batch: {fed:.0f} tiles/s, "
        f"in batches of {statistics.mean(device.batches):.0f} out of {device.max_batch}"
    )
    print(f"Share: {statistics.median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%}); the goal is {GOAL:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide")
    parser.add_argument("--model", default="multiscale-cnn")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--latency-ms", type=float, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    tune_process()  # as `wsi-engine run` does, before NumPy and OpenCV are imported
    measure(given.slide, given.model, given.workers, given.latency_ms / 1000, given.rounds)


if __name__ == "__main__":
    main()
