"""The card: all that the engine needs to know of a model besides its graph."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, StringConstraints, model_validator

from wsi_engine.common.records import Share, Strict
from wsi_engine.errors import UsageError
from wsi_engine.model.embedding import Embedding
from wsi_engine.options import MAX_OVERLAP, Options
from wsi_engine.stain import StainSpec

Output = Literal["classes", "map", "values", "features"]
MAX_CLASSES = 1000
MAX_FEATURES = 16_384
MIN_INT8_AGREEMENT = 0.99
ClassName = Annotated[str, StringConstraints(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f]+$")]

_NEEDED = {"classes": ["classes"], "map": ["classes", "cell_px"], "values": ["values"], "features": ["features"]}


class RegionLimits(Strict):
    """What a lesion must reach to decide a slide's label, and when that needs review. See docs/results.md."""

    min_area_mm2: float = Field(default=0.1, ge=0)
    """Of one region for a tile classifier; for a map, of all the evidence together."""
    min_confidence: Share = 0.5
    """A classifier's region counts from this probability on. A map's cell counts in full from it, and less below."""
    false_share: Share = 0.005
    """The share of healthy tissue that the model is expected to call a lesion. It is taken off the evidence."""
    review_score: float = Field(default=0.25, gt=0, le=0.5)
    """A score between this and 1 less this is a close call."""
    min_image_share: Share = 0.06
    """For a map: the share of a single image's tissue that must be lesion."""
    min_benign_area_mm2: float = Field(default=0.1, ge=0)
    """For a map that knows carcinoma: `min_area_mm2` for its other lesions."""
    false_benign_share: Share = 0.005
    """And `false_share` for them."""
    min_class_area_mm2: float = Field(default=0.1, ge=0)
    """For a map: the evidence with which a more severe class, such as invasive, outranks a larger, milder one."""
    false_class_share: Share = 0.3
    """For a map: the area that is expected to be given the more severe class by mistake, for each mm² of the milder."""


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


class Head(Strict):
    """What labels a whole slide from the features of its tiles. Its weights lie beside the graph."""

    classes: tuple[ClassName, ...] = Field(min_length=2, max_length=MAX_CLASSES)
    positive: tuple[str, ...] = Field(min_length=1)
    """The last of the classes: those that the score speaks of."""
    threshold: float | None = Field(default=None, gt=0, le=1)
    """The score from which the label is a positive class. Without one, the label is the likeliest class."""
    embedding: Embedding
    """Of the features that it was trained on. It takes no others."""
    has_encoder: bool = True
    """If not, there is no graph, and the model takes only files of features."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.classes)) != len(self.classes) or self.positive != self.classes[1:][-len(self.positive) :]:
            raise ValueError("classes must differ from each other, and positive must be the last of them, but not all")
        return self

    def decide(self, probabilities: Mapping[str, float]) -> tuple[str, float]:
        """The label and the score."""
        score = min(1.0, round(sum(probabilities[name] for name in self.positive), 6))
        among = self.classes
        if self.threshold is not None:
            among = self.positive if score >= self.threshold else among[: -len(self.positive)]
        return max(reversed(among), key=probabilities.__getitem__), score


class Card(Strict):
    """The content of a model folder's `card.json`."""

    format_version: Literal[1] = 1
    name: str = Field(min_length=1)
    description: str = ""
    output: Output = "classes"
    """What the graph gives for a tile: probabilities that sum to one (`classes`), those for each of its cells (`map`),
    independent numbers (`values`), or an embedding (`features`)."""
    tile_width_px: int = Field(ge=16, le=4096)
    """Of the graph's input. A map's tile is a large window, margins included."""
    tile_height_px: int = Field(ge=16, le=4096)
    mpp: float = Field(ge=0.1, le=20)
    overlap: float = Field(default=0, ge=0, le=MAX_OVERLAP)
    cell_px: int | None = Field(default=None, ge=1)
    """The side of a map's cells."""
    margin_px: int = Field(default=0, ge=0)
    """The border of a map's tile whose cells are thrown away, since they lack context."""
    classes: tuple[ClassName, ...] = Field(default=(), max_length=MAX_CLASSES)
    """In the order of the graph's output, from least to most severe."""
    lesion_classes: tuple[str, ...] = ()
    carcinoma_classes: tuple[str, ...] = ()
    values: tuple[ClassName, ...] = Field(default=(), max_length=MAX_CLASSES)
    """The names of a `values` model's numbers, in the order of the graph's output."""
    features: int | None = Field(default=None, ge=1, le=MAX_FEATURES)
    """The length of an embedding."""
    head: Head | None = None
    needs_he: bool = False
    """Whether it knows only H&E, so that a slide of another stain is refused."""
    stain: StainSpec = StainSpec()
    region_limits: RegionLimits = RegionLimits()
    network: NetworkSpec | None = None
    external_weights: bool = False
    """Whether the weights lie in a file beside the graph, as those over 2 GB must."""
    int8: Int8Check | None = None
    training_data: str = "not stated"
    licence: str = "not stated"
    accuracy: dict[str, float] = Field(default_factory=dict)
    """Measured figures; each key says in words what was measured, and on what."""
    known_failures: tuple[str, ...] = ()
    training_checksums: tuple[str, ...] = ()
    """The size and checksum of each file that it was trained on, so that no figure on them passes for a test."""

    @model_validator(mode="after")
    def _check_output(self) -> Self:
        needed = _NEEDED[self.output]
        for field in ("classes", "cell_px", "values", "features"):
            if field in needed and not getattr(self, field):
                raise ValueError(f"a model whose output is {self.output} needs {field}")
            if field not in needed and getattr(self, field):
                raise ValueError(f"a model whose output is {self.output} has no {field}")
        if self.head and (unlike := next(self.embedding().differences(self.head.embedding), None)):
            raise ValueError(f"its head was trained on other features: the card states {unlike}")
        if self.int8 and self.output != "classes":
            raise ValueError("only a model whose output is classes has int8")
        if len(set(self.values)) != len(self.values):
            raise ValueError("values must differ from each other")
        if self.cell_px:
            if any(length % self.cell_px for length in (*self.tile_px, self.margin_px)):
                raise ValueError("the tile's sides and margin_px must be multiples of cell_px")
            if 2 * self.margin_px >= min(self.tile_px):
                raise ValueError("margin_px must leave some of the tile")
        elif self.margin_px:
            raise ValueError("only a map has margin_px")
        return self

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        if not (self.classes or self.lesion_classes or self.carcinoma_classes):
            return self
        # An empty list is a choice, but a missing one would call every slide free of lesions.
        if not {"lesion_classes", "carcinoma_classes"} <= self.model_fields_set:
            raise ValueError("lesion_classes and carcinoma_classes must be given, even if they are empty")
        if len(set(self.classes)) != len(self.classes) or len(self.classes) < 2:
            raise ValueError("there must be at least 2 classes, and they must differ from each other")
        if set(self.lesion_classes) >= set(self.classes):
            raise ValueError("at least one class must not be a lesion, to label tissue that has none")
        if not set(self.carcinoma_classes) <= set(self.lesion_classes):
            raise ValueError("every carcinoma class must be a lesion class")
        for field, names in (("lesion_classes", self.lesion_classes), ("carcinoma_classes", self.carcinoma_classes)):
            if sorted(names) != sorted(self.classes[len(self.classes) - len(names) :]):
                raise ValueError(f"{field} must be the last of classes, which run from least to most severe")
        return self

    def with_options(self, options: Options) -> Self:
        """With a run's overlap and stain method in the place of its own."""
        overlap = self.overlap if options.overlap is None else float(options.overlap)
        if self.head and options.stain not in (None, self.stain.method):
            raise UsageError(f"--stain would change the features that {self.name} was trained on. Leave it out.")
        return self.model_copy(update={"overlap": overlap, "stain": self.stain.using(options.stain)})

    def embedding(self, encoder_sha256: str | None = None) -> Embedding:
        """What a `features` model's features are made with."""
        if not self.features:
            raise ValueError("only a model whose output is features has a head")
        return Embedding(
            features=self.features,
            encoder=self.head.embedding.encoder if self.head else self.name,
            encoder_sha256=encoder_sha256,
            tile_px=self.tile_width_px,
            mpp=self.mpp,
            stain=self.stain.method,
        )

    @property
    def has_graph(self) -> bool:
        return self.head is None or self.head.has_encoder

    @property
    def tile_px(self) -> tuple[int, int]:
        """Width and height."""
        return self.tile_width_px, self.tile_height_px

    @property
    def channels(self) -> int:
        """How many numbers the graph gives for each tile or, in a map, each cell."""
        return self.features or len(self.classes or self.values)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """Of the graph's output for one tile: (rows, columns, channels) for a map, and else (channels,)."""
        if self.cell_px:
            return self.tile_height_px // self.cell_px, self.tile_width_px // self.cell_px, self.channels
        return (self.channels,)

    @property
    def first_lesion(self) -> int:
        """Classes from this index on are lesions."""
        return len(self.classes) - len(self.lesion_classes)

    @property
    def first_carcinoma(self) -> int:
        """Classes from this index on are carcinoma."""
        return len(self.classes) - len(self.carcinoma_classes)
