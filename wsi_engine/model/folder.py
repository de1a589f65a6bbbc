"""A model is a folder: an ONNX graph and a card. Loading one never runs code."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from wsi_engine.errors import ModelError, explain
from wsi_engine.model.card import Card

CARD_FILE = "card.json"
GRAPH_FILE = "model.onnx"
"""One input, uint8 RGB of shape (batch, height, width, 3); one output, float32 probabilities (batch, classes)."""
BUNDLED = Path(__file__).parent / "bundled"


@dataclass(frozen=True)
class Model:
    folder: Path
    card: Card
    sha256: str
    """Of the card and the graph together."""

    @property
    def graph_path(self) -> Path:
        return self.folder / GRAPH_FILE

    @property
    def reference(self) -> str:
        """What `load_model` finds it by on another machine."""
        return self.folder.name if self.folder.parent == BUNDLED else str(self.folder)


def bundled_names() -> list[str]:
    return sorted(card.parent.name for card in BUNDLED.glob(f"*/{CARD_FILE}"))


def load_model(name: str | Path) -> Model:
    """Load a bundled model by its name, or a model folder by its path."""
    folder = BUNDLED / name if name in bundled_names() else Path(name).expanduser().resolve()
    if not folder.is_dir():
        raise ModelError(f"{name}: no such model. Give a model folder, or one of: {', '.join(bundled_names())}.")
    try:
        text = (folder / CARD_FILE).read_bytes()
        with (folder / GRAPH_FILE).open("rb") as graph:
            digest = hashlib.file_digest(graph, lambda: hashlib.sha256(text))
    except OSError as error:
        raise ModelError(
            f"{error.filename}: {explain(error)}. A model folder holds {CARD_FILE} and {GRAPH_FILE}; "
            "make one with `wsi-engine models import` or `wsi-engine train`."
        ) from error
    try:
        return Model(folder, Card.model_validate_json(text.decode("utf-8-sig", errors="replace")), digest.hexdigest())
    except ValidationError as error:
        raise ModelError(
            f"{folder / CARD_FILE}: {explain(error)}. Mend the card, or upgrade wsi-engine if a later release wrote it."
        ) from error
