"""A model is a folder: an ONNX graph and a card. Loading one never runs code."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from wsi_engine.common.files import link_or_copy, write_text
from wsi_engine.errors import ModelError, UsageError, explain
from wsi_engine.model.card import Card
from wsi_engine.model.hub import Repository, hub_repository

CARD_FILE = "card.json"
GRAPH_FILE = "model.onnx"
"""One input, uint8 RGB of shape (batch, height, width, 3); one output, float32 of (batch, *card.output_shape)."""
INT8_GRAPH_FILE = "model.int8.onnx"
"""The same graph in 8 bits, which the CPU serves if the card has an `int8` entry."""
WEIGHTS_FILE = "model.onnx.data"
"""The graph's weights, if the card has `external_weights`. They are read from no other file."""
HEAD_FILE = "head.npz"
"""The weights of a slide-level head, if the card has one."""
BUNDLED = Path(__file__).parent / "bundled"
_PARTIAL = ".partial-model-"
_HOW_TO_MAKE = (
    f"A model folder holds {CARD_FILE} and {GRAPH_FILE}; "
    "make one with `wsi-engine models import` or `wsi-engine train`."
)


@dataclass(frozen=True)
class Model:
    folder: Path
    card: Card
    sha256: str
    """Of the card, every graph and the weights together."""
    hub_name: str | None = None
    """With the commit, if it came from the hub."""
    graph_sha256: str = ""
    """Of an encoder's graph and weights alone, which tells its features from another's. Empty for other models."""

    @property
    def graph_path(self) -> Path:
        """Of the 32-bit graph."""
        return self.folder / GRAPH_FILE

    @property
    def weights_path(self) -> Path | None:
        """None if the weights are in the graph's own file."""
        return self.folder / WEIGHTS_FILE if self.card.external_weights else None

    @property
    def reference(self) -> str:
        """What `load_model` finds it by on another machine."""
        return self.hub_name or (self.folder.name if self.folder.parent == BUNDLED else str(self.folder))


def bundled_names() -> list[str]:
    return sorted(card.parent.name for card in BUNDLED.glob(f"*/{CARD_FILE}"))


def load_model(name: str | Path) -> Model:
    """Load a bundled model by its name, a model folder by its path, or one on the hub by `owner/name`."""
    if repository := hub_repository(name):
        return _load_from_hub(repository)
    folder = BUNDLED / name if name in bundled_names() else Path(name).expanduser().resolve()
    if folder.is_file():
        raise ModelError(f"{name}: is a file. {_HOW_TO_MAKE}")
    if not folder.is_dir():
        raise ModelError(
            f"{name}: no such model. Give a model folder, hf://OWNER/NAME for one on the hub, "
            f"or one of: {', '.join(bundled_names())}."
        )
    return _load(folder.joinpath)


def _load_from_hub(repository: Repository) -> Model:
    def fetch(file: str) -> Path:
        if path := repository.fetch(file):
            return path
        raise ModelError(f"{repository.name}: the hub has no {file} under this name. {_HOW_TO_MAKE}")

    return replace(_load(fetch), hub_name=repository.pinned_name)


def _load(find: Callable[[str], Path]) -> Model:
    card_path = find(CARD_FILE)
    try:
        text = card_path.read_bytes()
        card = Card.model_validate_json(text.decode("utf-8-sig"))
        digest = hashlib.sha256(b"" if card.features else text)
        for file, used in (
            (GRAPH_FILE, card.has_graph),
            (WEIGHTS_FILE, card.external_weights),
            (INT8_GRAPH_FILE, card.int8),
        ):
            if used:
                with find(file).open("rb") as content:
                    hashlib.file_digest(content, lambda: digest)
        graph_sha256 = ""
        if card.features:
            graph_sha256 = digest.hexdigest()
            digest.update(text + (find(HEAD_FILE).read_bytes() if card.head else b""))
        if card.head and card.head.has_encoder and card.head.embedding.encoder_sha256 not in (None, graph_sha256):
            raise ModelError(f"{card_path}: its head was trained on another encoder. Copy the model folder again.")
    except OSError as error:
        remedy = "Copy the whole model folder again." if card_path.is_file() else _HOW_TO_MAKE
        raise ModelError(f"{error.filename}: {explain(error)}. {remedy}") from error
    except UnicodeDecodeError as error:
        raise ModelError(f"{card_path}: is not UTF-8 text. Save it again as UTF-8.") from error
    except ValidationError as error:
        raise ModelError(
            f"{card_path}: {explain(error)}. Correct the card, or upgrade wsi-engine if a later release wrote it."
        ) from error
    return Model(card_path.parent, card, digest.hexdigest(), graph_sha256=graph_sha256)


def write_card(folder: Path, card: Card) -> Model:
    """Write the card of a model whose graph is in `folder`."""
    write_text(folder / CARD_FILE, card.model_dump_json(indent=2) + "\n")
    return load_model(folder.resolve())


def link_graph(model: Model, folder: Path) -> None:
    """Put a model's graph and weights into another model's folder."""
    for path in filter(None, (model.graph_path, model.weights_path)):
        link_or_copy(path, folder / path.name)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a place to build a model in. Its files move to `folder`, which must hold nothing, if all goes well."""

    def check_unused(trial: str = "") -> None:
        if other := next((path for path in folder.glob(f"{_PARTIAL}*") if path.name != trial), None):
            raise UsageError(
                f"{other}: is the hidden work of another command, which still runs or was killed. "
                "Delete it if that command has ended, or give -o another folder."
            )
        if folder.exists() and (not folder.is_dir() or any(path.name != trial for path in folder.iterdir())):
            raise UsageError(f"{folder}: exists already, and is never overwritten. Give -o a new or empty folder.")

    try:
        check_unused()
        same_disk = next(place for place in (folder, *folder.absolute().parents) if place.exists())
        with tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=same_disk) as name:
            trial = Path(name).resolve()
            yield trial
            check_unused(trial.name)
            folder.mkdir(parents=True, exist_ok=True)
            for path in sorted(trial.iterdir(), key=lambda path: path.name == CARD_FILE):
                path.rename(folder / path.name)
    except OSError as error:
        raise UsageError(f"{folder}: cannot be written ({explain(error)}). Give -o another folder.") from error
