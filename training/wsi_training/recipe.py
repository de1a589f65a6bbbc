"""A recipe: a TOML file that says what to train, on what, and how."""

import tomllib
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, PositiveFloat, ValidationError, field_validator, model_validator

from wsi_engine.common.records import Share, Strict
from wsi_engine.errors import UsageError, explain
from wsi_engine.model import Card

_HERE = Path(__file__).parent
PRETRAINED, RANDOM = "pretrained", "random"


_Zoom = Annotated[float, Field(ge=0.25, le=4)]


class Augmentation(Strict):
    """The `[augment]` table of a recipe. The defaults change nothing but a tile's place and orientation."""

    place: Literal["anywhere", "grid", "centre"] = "anywhere"
    """Where in an image a tile is cut. `grid` is at 50% overlap; `centre` suits tiles as large as an image."""
    shift: Share = 0
    """How far a tile may then move, as a share of its size. Beyond its edge an image is mirrored."""
    flips: bool = True
    """The eight quarter turns and mirror images."""
    rotation_degrees: float = Field(default=0, ge=0, le=180)
    scale: tuple[_Zoom, _Zoom] = (1, 1)
    """The range of a tile's um/px, as multiples of the model's."""
    stain_fit: Share = 0
    """Jitter of the stain fit, since a fit on one image is not a fit on a whole slide."""
    colour: float = Field(default=0, ge=0, le=2)
    """How much the dyes, the light and the camera vary. 1 spans different laboratories."""
    restain: Share = 0
    """For a map, the share of crops that take the colours of another image's nuclei, stroma and glass."""
    contrast: Share = 0
    """The share of tiles whose darkest nuclei are made nearly black, as scanners and frozen sections show them."""
    blur: Share = 0
    """The share of tiles that are blurred or sharpened."""
    blur_px: float = Field(default=1, ge=0.3, le=10)
    """The largest sigma of that blur."""
    sharpening: float = Field(default=1.2, ge=0.3, le=10)
    """The greatest strength of that sharpening, as an unsharp mask."""
    jpeg: Share = 0
    jpeg_quality: int = Field(default=50, ge=1, le=95)
    """The lowest."""
    glass: Share = 0
    """The share of tiles partly covered by glass, as at the edge of a section."""
    mix: Share = 0
    """The share of tiles partly covered by normal tissue, as at the edge of a lesion."""
    ink: Share = 0
    """The share of tiles with specks or smears of margin ink."""
    blood: Share = 0
    """For a map, the share of crops partly covered by drawn blood."""
    dirt: Share = 0
    """For a map, the share of crops under smudges or specks."""
    tears: Share = 0
    """For a map, the share of crops with narrow gaps, as ice and shrinkage leave them."""
    dark_nuclei: Share = 0
    """For a map, the share of crops whose nuclei are made solid and dark."""
    scatter: Share = 0
    """For a map, the share of crops of the last class that are broken up among normal tissue, as if infiltrating it."""
    folds: Share = 0
    """For a map, the share of crops with a fold of normal tissue over them."""


class Cells(Strict):
    """The `[cells]` table of a map's recipe."""

    crop_px: int = Field(default=224, ge=32, le=4096)
    """The side of what is trained on. The card's window may be larger."""
    labelled: Share = 0.85
    """The share of a lesion's nucleus-rich cells that take its label. The rest may be normal."""
    labelled_by_class: dict[str, Share] = Field(default_factory=dict)

    def share(self, label: str) -> float:
        return self.labelled_by_class.get(label, self.labelled)


class NetworkRecipe(Strict):
    name: Literal["multiscale-cnn", "multilevel", "dense", "encoder"] | None = None
    """Left out where `weights` names a model, which brings its own network."""
    backbone: str | None = None
    """For `multilevel` and `dense`: a timm name such as `resnet50.a1_in1k`, or `hf-hub:owner/name`.
    For `encoder`: whatever of timm or transformers `wsi-engine embed` takes, such as `phikon-v2`."""
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    weights: str | None = None
    """`pretrained` (the default with a backbone), `random`, a file of the backbone's weights, or a model."""
    frozen: bool | tuple[str, ...] = False
    """Leave the backbone as it is; or only these of its modules, such as `stem` or `blocks.0`."""
    learning_rate: PositiveFloat | None = None
    """Overrides that of `[fit]`, for one network of an ensemble."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.name in ("multilevel", "dense", "encoder")) != (self.backbone is not None):
            raise ValueError("a multilevel, dense or encoder network needs a backbone, and no other takes one")
        return self


class Source(Strict):
    name: str | None = None
    """What the card calls it, beside its figures."""
    labels: str = "."
    """Class folders or a CSV file, relative to `--data`, else to the recipe."""
    share: float = Field(default=1, gt=0)
    """Its weight, against the other sources', in drawing tiles."""
    balance: Literal["none", "classes", "groups", "patients"] = "classes"
    """`classes` draws each label equally often. `groups` also damps groups that have many images. `patients` draws
    each group equally often, whatever its label."""
    hold_out: Share | tuple[str, ...] = 0.2
    """A share of the groups, or their names: never trained on, and used for the report and the card's figures."""
    annotations: str | None = None
    """Makes `labels` the path of one slide, and this the path of its GeoJSON or mask, beside the recipe or the data."""
    mpp: float | None = Field(default=None, gt=0)
    """Of the images whose row gives none."""
    relabel: dict[str, str] = Field(default_factory=dict)
    """Train on the images of one label as another, such as `carcinoma` as `invasive`."""
    exact: bool = False
    """For a map: the labels hold for every pixel. Else they are coarse, and nuclei say where they apply."""


class Schedule(Strict):
    epochs: int = Field(ge=1)
    tiles_per_epoch: int | None = Field(default=None, ge=2)
    """The default is as many as the images hold: without overlap, or on the grid and in each orientation."""
    batch: int = Field(default=32, ge=2)
    tiles_at_once: int | None = Field(default=None, ge=2)
    """Work through a batch in parts of this size, to save memory."""
    optimiser: Literal["adamw", "adam"] = "adamw"
    learning_rate: float = Field(default=1e-3, gt=0)
    decay: Literal["cosine", "none"] = "cosine"
    """`cosine` begins with a warm-up."""
    weight_decay: float = Field(default=0, ge=0)
    label_smoothing: Share = 0
    clip_gradient: float | None = Field(default=None, gt=0)
    average: Share = 0
    """The final weights are the mean over this last share of the steps."""
    folds: int | None = Field(default=None, ge=2)
    """Cross-validate to choose the number of epochs, then fit again on all the folds."""
    seed: int = Field(default=0, ge=0, lt=2**32)


class SecondRound(Strict):
    """More training for a map, from where `[fit]` ended. It can be added or changed without repeating that."""

    epochs: int = Field(ge=1)
    learning_rate: PositiveFloat
    foci: Share = 0
    """The share of crops of which only a few small islands are kept, in normal tissue."""


class Finish(Strict):
    """What is done to the trained network. Changing it needs no new training."""

    svm_tiles: int = Field(default=0, ge=0, le=100_000)
    """Replace the multi-scale CNN's last layer by an SVM, fitted on this many tiles."""
    odds: dict[str, PositiveFloat] = Field(default_factory=dict)
    """Multiply the odds of these classes, to trade specificity for sensitivity."""
    half_storage: bool = False


class Recipe(Strict):
    card: Card
    network: tuple[NetworkRecipe, ...] = Field(min_length=1, max_length=16)
    """Several are trained one after another, and served as an ensemble."""
    data: tuple[Source, ...] = Field(default=(Source(),), min_length=1)
    augment: Augmentation = Augmentation()
    cells: Cells = Cells()
    fit: Schedule
    second_round: SecondRound | None = None
    finish: Finish = Finish()

    @field_validator("network", "data", mode="before")
    @classmethod
    def _one_or_several(cls, tables: object) -> object:
        return [tables] if isinstance(tables, dict) else tables

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.network) > 1 and (self.fit.folds or any(each.name != "multilevel" for each in self.network)):
            raise ValueError("an ensemble's networks must be multilevel, and it takes no folds")
        if self.card.output not in ("classes", "map"):
            raise ValueError("a recipe trains classes or a map")
        if self.card.cell_px and (self.cells.crop_px % (2 * self.card.cell_px) or self.card.first_lesion != 1):
            raise ValueError("a map needs one class that is no lesion, and a crop_px of an even number of cells")
        if self.second_round and not self.card.cell_px:
            raise ValueError("only a map has a second_round")
        if not set(self.finish.odds) <= set(self.card.classes) or (self.finish.odds and self.finish.svm_tiles):
            raise ValueError("odds must name classes of the card, and do not apply to an SVM")
        return self

    @property
    def training_card(self) -> Card:
        """The card with the size of what is trained on: for a map, a crop in place of the window."""
        if self.card.output != "map":
            return self.card
        side = self.cells.crop_px
        return self.card.model_copy(update={"tile_width_px": side, "tile_height_px": side, "margin_px": 0})

    def schedule(self, network: int, epochs: int) -> Schedule:
        """For the network at this index. Each draws other tiles."""
        rate = self.network[network].learning_rate or self.fit.learning_rate
        return self.fit.model_copy(update={"epochs": epochs, "learning_rate": rate, "seed": self.fit.seed + network})

    def overridden(self, weights: str | None, epochs: int | None) -> Self:
        networks = tuple(each.model_copy(update={"weights": weights or each.weights}) for each in self.network)
        if weights not in (None, PRETRAINED, RANDOM) and len(networks) > 1:
            raise UsageError("--weights cannot serve all of an ensemble's networks. Give each its own in the recipe.")
        fit = self.fit.model_copy(update={"epochs": epochs or self.fit.epochs})
        return self.model_copy(update={"network": networks, "fit": fit})


def bundled_recipes() -> dict[str, Path]:
    """A wheel holds them inside the package, and a checkout beside it."""
    folder = _HERE if (_HERE / "recipes").is_dir() else _HERE.parent
    return {path.stem: path for path in sorted(folder.glob("recipes/*.toml"))}


def load_recipe(name: str | Path) -> tuple[Recipe, Path]:
    """Read a recipe by its path or, for one of ours, its name. Also gives the folder that its paths start from."""
    known = bundled_recipes()
    path = known.get(str(name), Path(name).expanduser()).resolve()
    try:
        return Recipe.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig"))), path.parent
    except OSError as error:
        raise UsageError(
            f"{name}: {explain(error)}. Give a recipe's TOML file, or one of: {', '.join(known)}."
        ) from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, ValidationError) as error:
        raise UsageError(f"{path}: {explain(error)}. Correct the recipe; docs/training.md lists its keys.") from error
