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
    blur: Share = 0
    """The share of tiles that are blurred or sharpened."""
    jpeg: Share = 0
    glass: Share = 0
    """The share of tiles partly covered by glass, as at the edge of a section."""
    mix: Share = 0
    """The share of tiles partly covered by normal tissue, as at the edge of a lesion."""
    ink: Share = 0
    """The share of tiles with specks or smears of margin ink."""


class NetworkRecipe(Strict):
    name: Literal["multiscale-cnn", "multilevel"] | None = None
    """Left out where `weights` names a model, which brings its own network."""
    backbone: str | None = None
    """For `multilevel`: a timm name such as `resnet50.a1_in1k`, or `hf-hub:owner/name`."""
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    weights: str | None = None
    """`pretrained` (the default with a backbone), `random`, a file of the backbone's weights, or a model."""
    frozen: bool | tuple[str, ...] = False
    """Leave the backbone as it is; or only these of its modules, such as `stem` or `blocks.0`."""
    learning_rate: PositiveFloat | None = None
    """Overrides that of `[fit]`, for one network of an ensemble."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.name == "multilevel") != (self.backbone is not None):
            raise ValueError("a multilevel network needs a backbone, and no other takes one")
        return self


class Source(Strict):
    name: str | None = None
    """What the card calls it, beside its figures."""
    labels: str = "."
    """Class folders or a CSV file, relative to `--data`, else to the recipe."""
    share: float = Field(default=1, gt=0)
    """Its weight, against the other sources', in drawing tiles."""
    balance: Literal["none", "classes", "groups"] = "classes"
    """`classes` draws each label equally often. `groups` also damps groups that have many images."""
    hold_out: Share | tuple[str, ...] = 0.2
    """A share of the groups, or their names: never trained on, and used for the report and the card's figures."""
    annotations: str | None = None
    """Makes `labels` the path of one slide, and this the path of its GeoJSON, relative to the recipe."""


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
    folds: int | None = Field(default=None, ge=2)
    """Cross-validate to choose the number of epochs, then fit again on all the folds."""
    seed: int = Field(default=0, ge=0, lt=2**32)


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
    fit: Schedule
    finish: Finish = Finish()

    @field_validator("network", "data", mode="before")
    @classmethod
    def _one_or_several(cls, tables: object) -> object:
        return [tables] if isinstance(tables, dict) else tables

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.network) > 1 and (self.fit.folds or not all(each.backbone for each in self.network)):
            raise ValueError("an ensemble's networks must be multilevel, and it takes no folds")
        if not set(self.finish.odds) <= set(self.card.classes) or (self.finish.odds and self.finish.svm_tiles):
            raise ValueError("odds must name classes of the card, and do not apply to an SVM")
        return self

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
        raise UsageError(f"{path}: {explain(error)}. Mend the recipe; docs/training.md lists its keys.") from error
