"""The content of `summary.json`."""

import json
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, PlainValidator

from wsi_engine.common.names import SUMMARY_FILE
from wsi_engine.model.card import Card, Head, Output
from wsi_engine.options import Fusion, StainMethod

NOTICE = "For research only. Not a diagnosis."
Status = Literal["ok", "no_tissue", "incomplete", "failed", "skipped"]
Scope = Literal["slide", "scene", "image", "roi"]
Text = Annotated[str, PlainValidator(str)]
"""May hold a file name that is not valid Unicode, which pydantic's own `str` refuses."""


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class RegionSummary(_Record):
    id: int
    label: str
    counts: bool
    """Whether it is taken for a lesion of its class when the slide is labelled."""
    area_mm2: float
    diameter_mm: float | None = None
    confidence: float
    probabilities: dict[str, float]
    votes: dict[Fusion, str]
    tile_counts: dict[str, int]
    bounds_px: tuple[float, float, float, float]
    """Left, top, right and bottom in level-0 pixels from the slide's bounds, as QuPath counts."""


class ValueSummary(_Record):
    """The mean is over the analysed tissue, and the range over the tiles."""

    mean: float
    min: float
    max: float


class Quality(_Record):
    tissue_mm2: float
    ink_share: float
    unreadable_share: float
    looks_like_he: bool | None
    findings: tuple[str, ...]
    ink_mm2: float | None = None
    """This and the next three are tissue that was not judged. They are None in results of release 0.1."""
    out_of_focus_mm2: float | None = None
    folded_mm2: float | None = None
    bubble_mm2: float | None = None


class ModelSummary(_Record):
    name: str
    sha256: str
    mpp: float
    tile_px: tuple[int, int]
    classes: tuple[str, ...]
    lesion_classes: tuple[str, ...]
    carcinoma_classes: tuple[str, ...]
    licence: str
    output: Output = "classes"
    values: tuple[str, ...] = ()
    features: int | None = None
    encoder_sha256: str | None = None
    """Of an encoder's graph and weights alone."""
    head: Head | None = None

    @classmethod
    def of(cls, card: Card, sha256: str, encoder_sha256: str | None = None) -> Self:
        facts = {name: getattr(card, name) for name in cls.model_fields if not name.endswith("sha256")}
        if card.head:
            facts["values"] = ("attention",)
        return cls(sha256=sha256, encoder_sha256=encoder_sha256 or None, **facts)

    @property
    def labels(self) -> tuple[str, ...]:
        """What a slide can be called, from least to most severe."""
        return self.head.classes if self.head else self.classes

    @property
    def alarming(self) -> tuple[str, ...]:
        """The labels that the score speaks of. Any other one reassures."""
        return self.head.positive if self.head else self.carcinoma_classes or self.lesion_classes

    @property
    def columns(self) -> list[str]:
        """The heatmap's channels, as `tiles.csv` and QuPath's measurements name them."""
        if self.head:
            return list(self.values)
        return [f"prob_{name}" for name in self.classes] + [f"value_{name}" for name in self.values]

    @property
    def number_format(self) -> str:
        """A probability is written to six places. A value may be of any size."""
        return "%.6f" if self.classes else "%.7g"


class Settings(_Record):
    mpp: float | None
    default_mpp: float | None = None
    """Only where it was used."""
    overlap: float
    stain: StainMethod
    fusion: Fusion
    roi: Text | None
    backend: str
    """The one that ran or, where no tile was scored, the one asked for."""


class FileState(_Record):
    """The slide's files as they were when it was analysed."""

    stamp: str
    """A hash of their paths, sizes and times."""
    status: str
    """A hash that any write changes, as does a change of permissions."""
    fingerprint: str
    """A checksum of their content."""


class Geometry(_Record):
    bounds_px: tuple[int, int, int, int]
    """Left, top, right and bottom of the scanned part, in level-0 pixels as OpenSlide counts."""
    mpp_xy: tuple[float, float]
    mpp_source: str
    cell_um: tuple[float, float]


class Summary(_Record):
    format_version: Literal[1] = 1
    slide: Text
    scene: int | None = None
    """Which of a file's several `scenes` this is, from 1."""
    scenes: int = 1
    output: Text
    status: Status
    error: Text | None = None
    label: str | None = None
    scope: Scope | None = None
    carcinoma: bool | None = None
    score: float | None = None
    needs_review: bool = False
    review_reasons: tuple[str, ...] = ()
    in_training_data: bool = False
    """Whether the model's card lists this very file among those that it was trained on."""
    probabilities: dict[str, float] | None = None
    votes: dict[Fusion, str] | None = None
    deciding_region: int | None = None
    quality: Quality | None = None
    area_mm2: dict[str, float] = {}
    values: dict[str, ValueSummary] = {}
    regions: tuple[RegionSummary, ...] = ()
    tiles: int = 0
    mpp: float | None = None
    geometry: Geometry | None = None
    model: ModelSummary
    settings: Settings
    versions: dict[str, str] = {}
    seconds: dict[str, float] = {}
    key: str = ""
    """A hash of the slide's files, the model, the settings and the engine's version."""
    settings_key: str = ""
    """A hash of the model and the settings alone."""
    file: FileState | None = None
    files: dict[str, int] = {}
    """The size in bytes of each output."""
    notice: str = NOTICE

    @property
    def is_whole(self) -> bool:
        return self.status not in ("failed", "incomplete")

    def display_ranges(self) -> dict[str, tuple[float, float]]:
        """The ends of the colour scale, for each channel of the heatmap."""
        ranges = dict.fromkeys(self.model.classes or self.model.values, (0.0, 1.0))
        for name, value in self.values.items():
            margin = max(abs(value.min), 1) / 2 if value.min == value.max else 0
            ranges[name] = value.min - margin, value.max + margin
        return ranges

    def to_json(self, indent: int | None = None) -> str:
        return json.dumps(self.model_dump(), indent=indent, allow_nan=False)

    @classmethod
    def read(cls, folder: Path) -> "Summary":
        """May raise any of `wsi_engine.common.files.UNREADABLE`."""
        return cls.model_validate(json.loads((folder / SUMMARY_FILE).read_bytes()))
