"""Timing TIAToolbox, WSInfer and LazySlide, through one script each; docs/performance.md describes the scripts."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.measure import OUT, Timing, time_process
from benchmarks.networks import torchscript
from wsi_engine.model import load_model

_ENTRANTS = {
    "LazySlide": ("run_lazyslide.py",),
    "TIAToolbox": ("run_tiatoolbox.py",),
    "WSInfer": ("run_wsinfer.py",),
    "WSInfer --speedup": ("run_wsinfer.py", "--speedup"),
}


@dataclass(frozen=True)
class Peers:
    python: Path
    scripts: Path

    def race(self, slide: Path, model: object, stain: str = "none") -> dict[str, Timing]:
        """Every peer that has this stain method, on the same slide and network."""
        card = load_model(str(model)).card
        flags = ("--model", torchscript(model), "--patch-size", card.tile_width_px, "--mpp", card.mpp, "--stain", stain)
        timings = {}
        for name, (script, *own) in _ENTRANTS.items():
            if stain == "none" or not name.startswith("WSInfer"):
                command = (self.python, self.scripts / script, slide, *flags, "--batch-size", 8, "--workers", 1, *own)
                timing = time_process(*command, "--out", OUT)
                timings[name] = replace(timing, tiles=json.loads(timing.stdout.splitlines()[-1])["patches"])
        return timings
