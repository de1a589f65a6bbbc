"""The options of a run, defined once for the command line, the Python API and the flows."""

import hashlib
import math
import os
import re
from collections.abc import Sequence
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
MAX_MODELS = 16


def _about(text: str, metavar: str | None = None) -> dict[str, str | None]:
    return {"help": text, "metavar": metavar}


@dataclass(frozen=True, kw_only=True)
class Options:
    output: str | Path = field(default="results", metadata=_about("Folder for the results.", "DIR"))
    model: str | Path | Sequence[str | Path] = field(
        default="breast",
        metadata=_about("A bundled model, a folder or a hub name. Several share one reading.", "NAME|FOLDER"),
    )
    mpp: float | None = field(default=None, metadata=_about("Scale in um/px; overrides what a file says.", "X"))
    default_mpp: float | None = field(
        default=None, metadata=_about("Scale in um/px for files that state none; the others keep their own.", "X")
    )
    overlap: float | None = field(
        default=None, metadata=_about(f"Overlap of tiles, 0 to {MAX_OVERLAP}. Default: the model's.", "F")
    )
    roi: str | Path | None = field(
        default=None, metadata=_about("Analyse only inside these annotations: GeoJSON, or XML.", "FILE")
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
        if not 1 <= len(self.models) <= MAX_MODELS:
            raise UsageError(f"--model names {len(self.models)} models. Give 1 to {MAX_MODELS}.")
        for name, value, kind, (low, high) in (
            ("mpp", self.mpp, Real, MPP_RANGE),
            ("default-mpp", self.default_mpp, Real, MPP_RANGE),
            ("overlap", self.overlap, Real, (0, MAX_OVERLAP)),
            ("workers", self.workers, Integral, (1, MAX_WORKERS)),
        ):
            if value is not None and not issubclass(type(value), kind):
                wanted = "whole number" if kind is Integral else "number"
                raise UsageError(f"--{name} {value!r} is not a {wanted}. Give one.")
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
    def models(self) -> list[str | Path]:
        """Each one once."""
        return [self.model] if isinstance(self.model, str | os.PathLike) else list(dict.fromkeys(self.model))

    @property
    def outputs(self) -> dict[Path, str | Path]:
        """The models by their output folders. Several get a folder each, named after the model's own."""
        if len(self.models) == 1:
            return {self.output_dir: self.models[0]}
        places = [os.path.abspath(Path(model).expanduser()) for model in self.models]  # noqa: PTH100 (links keep their names)
        # Without a hub name's revision, and without what would hide a folder or keep QuPath from opening it.
        names = [re.sub(r"(?i)^\.|\.(?=zarr)", "_", Path(place).name.partition("@")[0]) or "_" for place in places]
        folded = [name.casefold() for name in names]
        outputs = {}
        for model, place, name in zip(self.models, places, names, strict=True):
            if folded.count(name.casefold()) > 1:
                name += "-" + hashlib.sha256(os.fsencode(place)).hexdigest()[:8]
            outputs[self.output_dir / name] = model
        return outputs

    @property
    def threads(self) -> int:
        if self.workers:
            return self.workers
        from dask.system import CPU_COUNT  # heeds affinity and cgroup limits, as Slurm and Docker set them

        return int(CPU_COUNT)


PathLike = str | os.PathLike[str]
