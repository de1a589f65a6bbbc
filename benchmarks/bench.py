"""Collecting the rows of the table, and the targets that they decide."""

import math
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import median

from benchmarks.measure import WORK, Timing, median_of, network_seconds_a_tile, time_run
from benchmarks.peers import Peers
from benchmarks.slides import Layout, build_slide
from wsi_engine.model import load_model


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
    notes: list[str] = field(default_factory=list)

    @cached_property
    def work(self) -> Path:
        """For what is made from the images, and kept for the next run."""
        return WORK / f"inputs-{_short_hash(self.images.resolve())}"

    def slide(self, layout: Layout) -> Path:
        suffix = {"ome-tiff": ".ome.tif", "dicom": ""}.get(layout.format, ".svs")
        name = f"{layout.width_px}-{layout.format}-{_short_hash(layout)}{suffix}"
        return build_slide(self.images, self.work / name, layout)

    def add(self, name: str, timing: Timing, tile_s: float | None = None, peer_rate: float | None = None) -> Row:
        """`tile_s` is the network's own time a tile."""
        print(f"{name}: {timing.seconds:.2f} s", file=sys.stderr)
        self.rows.append(Row(name, timing, tile_s and tile_s * timing.tiles, peer_rate))
        return self.rows[-1]

    def time(
        self, name: str, once: Callable[[], Timing], model: object, peer_rate: float | None = None, times: int = 1
    ) -> Row:
        """The median run. The machine's speed drifts, so the limit is measured before and after each."""
        limits = [network_seconds_a_tile(model)]

        def then_the_limit() -> Timing:
            timing = once()
            limits.append(network_seconds_a_tile(model))
            return timing

        timing, card = median_of(times, then_the_limit), load_model(str(model)).card
        if card.output == "map":  # its tiles, here, are as many windows as the tissue would fill
            width_mm, height_mm = ((side - 2 * card.margin_px) * card.mpp / 1000 for side in card.tile_px)
            timing = replace(timing, tiles=math.ceil(timing.tissue_mm2 / (width_mm * height_mm)))
        return self.add(name, timing, median(limits), peer_rate)

    def run(
        self, name: str, slide: Path, model: object, *flags: object, peer_rate: float | None = None, times: int = 1
    ) -> Row:
        return self.time(name, lambda: time_run(slide, model, *flags), model, peer_rate, times)

    def race(self, slide: Path, model: object, what: str, stain: str = "none") -> float | None:
        if not self.peers:
            return None
        timings = self.peers.race(slide, model, stain)
        return max(self.add(f"{name}, {what}", timing).timing.rate for name, timing in timings.items())

    def target(self, what: str, value: float | None, sign: str, bound: float) -> None:
        if value is not None:
            self.targets.append((what, value, sign, bound))


def _short_hash(facts: object) -> str:
    return f"{zlib.crc32(ascii(facts).encode()):08x}"
