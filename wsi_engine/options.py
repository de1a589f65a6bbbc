"""The options of a run, defined once for the command line, the Python API and the flows."""

import math
import os
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, get_args

from wsi_engine.errors import UsageError

StainMethod = Literal["none", "reinhard", "ruifrok", "macenko", "vahadane"]
Fusion = Literal["majority", "max", "sum"]
BackendName = Literal["auto", "onnx", "torch", "tensorrt"]

MPP_RANGE = (0.05, 100.0)
"""Scales outside this range come from no light microscope: they are placeholders or a wrong unit."""
MAX_OVERLAP = 0.9
MAX_WORKERS = 1024


def _about(text: str, metavar: str | None = None) -> dict[str, str | None]:
    return {"help": text, "metavar": metavar}


@dataclass(frozen=True, kw_only=True)
class Options:
    output: str | Path = field(default="results", metadata=_about("Folder for the results.", "DIR"))
    model: str | Path = field(
        default="breast", metadata=_about("A bundled model, a folder or a hub name.", "NAME|FOLDER")
    )
    mpp: float | None = field(default=None, metadata=_about("Scale in um/px; overrides what a file says.", "X"))
    overlap: float | None = field(
        default=None, metadata=_about(f"Overlap of tiles, 0 to {MAX_OVERLAP}. Default: the model's.", "F")
    )
    roi: str | Path | None = field(
        default=None, metadata=_about("Analyse only inside these QuPath annotations.", "GEOJSON")
    )
    stain: StainMethod | None = field(default=None, metadata=_about("Stain normalisation. Default: the model's."))
    fusion: Fusion = field(default="majority", metadata=_about("How a region's tiles vote."))
    backend: BackendName = field(default="auto", metadata=_about("What runs the network."))
    workers: int | None = field(default=None, metadata=_about("Threads on this machine. Default: one a core.", "N"))
    scheduler: Any = field(
        default=None, metadata=_about("Address of a Dask scheduler to run on; or `gpus`, for all GPUs here.", "ADDRESS")
    )
    """An address or, in Python, a `distributed.Client`."""

    def __post_init__(self) -> None:
        for name, value, kind, (low, high) in (
            ("mpp", self.mpp, Real, MPP_RANGE),
            ("overlap", self.overlap, Real, (0, MAX_OVERLAP)),
            ("workers", self.workers, Integral, (1, MAX_WORKERS)),
        ):
            if value is not None and not issubclass(type(value), kind):
                raise UsageError(f"--{name} {value!r} is not a {'whole ' * (kind is Integral)}number. Give one.")
            if value is not None and not (math.isfinite(value) and low <= value <= high):
                raise UsageError(f"--{name} {value:g} is out of range. Give a value from {low:g} to {high:g}.")
        for name, choice, choices in (
            ("stain", self.stain or "none", get_args(StainMethod)),
            ("fusion", self.fusion, get_args(Fusion)),
            ("backend", self.backend, get_args(BackendName)),
        ):
            if choice not in choices:
                raise UsageError(f"--{name} {choice!r} is unknown. Choose one of: {', '.join(choices)}.")

    @property
    def output_dir(self) -> Path:
        return Path(self.output).expanduser().resolve()

    @property
    def threads(self) -> int:
        if self.workers:
            return self.workers
        from dask.system import CPU_COUNT  # heeds affinity and cgroup limits, as Slurm and Docker set them

        return int(CPU_COUNT)


PathLike = str | os.PathLike[str]
