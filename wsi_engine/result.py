"""A slide's result in Python."""

from dataclasses import dataclass
from pathlib import Path

from wsi_engine.options import PathLike
from wsi_engine.summary import Status, Summary


@dataclass(frozen=True)
class Result:
    summary: Summary

    @property
    def status(self) -> Status:
        return self.summary.status

    @property
    def label(self) -> str | None:
        return self.summary.label

    @property
    def output(self) -> Path:
        return Path(self.summary.output)


def load(folder: PathLike) -> Result:
    return Result(Summary.read(Path(folder)))
