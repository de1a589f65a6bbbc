"""The card: all that the engine needs to know of a model besides its graph."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, StringConstraints, model_validator

from wsi_engine.common.records import Share, Strict
from wsi_engine.options import MAX_OVERLAP
from wsi_engine.stain import StainSpec

MAX_CLASSES = 1000
MIN_INT8_AGREEMENT = 0.99
ClassName = Annotated[str, StringConstraints(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f]+$")]


class RegionLimits(Strict):
    """What a region must reach to decide a slide's label."""

    min_area_mm2: float = Field(default=0.1, ge=0)
    min_confidence: float = Field(default=0.5, ge=0, le=1)


class NetworkSpec(Strict):
    """A network from the closed list in `wsi_engine.model.networks`, so that PyTorch can serve the model."""

    name: str
    arguments: dict[str, JsonValue] = Field(default_factory=dict)


class Int8Check(Strict):
    """How a model's 8-bit graph is served, and how that compared with 32 bits on tiles it was not calibrated on."""

    margin: Share
    """A tile whose two likeliest classes are closer than this in 8 bits is scored again in 32."""
    tiles: int = Field(ge=1)
    rescored: Share
    """The share of them that were."""
    agreement: float = Field(ge=MIN_INT8_AGREEMENT, le=1)
    """The share of them that got the same class."""
    largest_difference: Share
    """Of any probability."""


class Card(Strict):
    """The content of a model folder's `card.json`."""

    format_version: Literal[1] = 1
    name: str = Field(min_length=1)
    description: str = ""
    tile_width_px: int = Field(ge=16, le=4096)
    tile_height_px: int = Field(ge=16, le=4096)
    mpp: float = Field(ge=0.1, le=20)
    overlap: float = Field(default=0, ge=0, le=MAX_OVERLAP)
    classes: tuple[ClassName, ...] = Field(min_length=2, max_length=MAX_CLASSES)
    """In the order of the graph's output, from least to most severe."""
    lesion_classes: tuple[str, ...]
    carcinoma_classes: tuple[str, ...]
    stain: StainSpec = StainSpec()
    region_limits: RegionLimits = RegionLimits()
    network: NetworkSpec | None = None
    int8: Int8Check | None = None
    training_data: str = "not stated"
    licence: str = "not stated"
    accuracy: dict[str, float] = Field(default_factory=dict)
    """Measured figures; each key says in words what was measured, and on what."""
    known_failures: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        if len(set(self.classes)) != len(self.classes):
            raise ValueError("classes must differ from each other")
        if set(self.lesion_classes) >= set(self.classes):
            raise ValueError("at least one class must not be a lesion, to label tissue that has none")
        if not set(self.carcinoma_classes) <= set(self.lesion_classes):
            raise ValueError("every carcinoma class must be a lesion class")
        for field, names in (("lesion_classes", self.lesion_classes), ("carcinoma_classes", self.carcinoma_classes)):
            if sorted(names) != sorted(self.classes[len(self.classes) - len(names) :]):
                raise ValueError(f"{field} must be the last of classes, which run from least to most severe")
        return self

    @property
    def first_lesion(self) -> int:
        """Classes from this index on are lesions."""
        return len(self.classes) - len(self.lesion_classes)

    @property
    def first_carcinoma(self) -> int:
        """Classes from this index on are carcinoma."""
        return len(self.classes) - len(self.carcinoma_classes)
