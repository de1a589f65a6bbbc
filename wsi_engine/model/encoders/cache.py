"""Encoders as model folders in the user's cache. Each is converted once, and using it again needs no PyTorch."""

import hashlib
import logging
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from filelock import FileLock
from pydantic import ValidationError

from wsi_engine.common.files import cache_folder, remove
from wsi_engine.errors import ModelError, UsageError, explain, needs_extra
from wsi_engine.model.card import Card
from wsi_engine.model.encoders.origin import digest, find_origin
from wsi_engine.model.folder import CARD_FILE, GRAPH_FILE, Model, link_graph, load_model, write_card

DEFAULT_MPP = 0.5
"""20x, at which pathology encoders are trained."""
_log = logging.getLogger(__name__)


def load_encoder(
    given: str | Path, tile_px: int | None = None, mpp: float | None = None, scaling: str | None = None
) -> Model:
    """A model that gives features for tiles of `tile_px` at `mpp`. `scaling` is for an ONNX file."""
    try:
        size = tile_px if tile_px is not None else 224
        Card(name="-", output="features", features=1, tile_width_px=size, tile_height_px=size, mpp=_or_default(mpp))
    except ValidationError as error:
        raise UsageError(f"{explain(error)}. Correct --tile or --tile-mpp.") from error
    try:
        model = _at_any_scale(given, tile_px, scaling)
        if mpp is None or mpp == model.card.mpp:
            return model
        if model.card.head:
            raise UsageError(f"{given}: its head takes only {model.card.mpp:g} um/px. Leave out --tile-mpp.")

        def rescale(folder: Path) -> None:
            link_graph(model, folder)
            write_card(folder, model.card.model_copy(update={"mpp": float(mpp)}))

        return _cached(model.card.name, (model.sha256, float(mpp)), rescale)
    except OSError as error:
        raise ModelError(
            f"{error.filename or given}: {explain(error)}. The encoder must be readable, and {cache_folder()} "
            "writable; WSI_ENGINE_CACHE names another folder."
        ) from error


def find_cached(graph_sha256: str) -> Model | None:
    """The encoder with this graph, if it was converted on this machine."""
    mark = next(cache_folder().glob(f"encoders/*/.{graph_sha256[:32]}"), None) if graph_sha256.isalnum() else None
    return load_model(mark.parent) if mark else None


def _or_default(mpp: float | None) -> float:
    return DEFAULT_MPP if mpp is None else mpp


def _at_any_scale(given: str | Path, tile_px: int | None, scaling: str | None) -> Model:
    path = Path(given).expanduser()
    if path.suffix.lower() == ".onnx":
        # Weights may lie in any file beside the graph.
        beside = [each for each in path.parent.iterdir() if each.name.startswith(path.stem) and each.is_file()]
        version = digest(path, *sorted(each for each in beside if "data" in each.suffix))
        return _cached(path.stem, (version, tile_px, scaling), partial(_import_onnx, path, tile_px, scaling))
    if scaling:
        raise UsageError(f"--scaling is for an ONNX file; {given} states its own. Leave it out.")
    if origin := find_origin(given):

        def convert(folder: Path) -> None:
            with needs_extra("train", f"Converting {origin.name}"):
                from wsi_engine.model.encoders.conversion import convert_encoder

                _log.warning("Converting %s, which is done once.", origin.name)
                convert_encoder(origin, tile_px, DEFAULT_MPP, folder)

        return _cached(origin.name, (origin.version(), origin.known, tile_px), convert)
    model = load_model(given)
    if model.card.output != "features":
        raise ModelError(f"{given}: gives {model.card.output}, not features. Use it with `wsi-engine run`.")
    if not model.card.has_graph:
        raise ModelError(f"{given}: is a head without an encoder. Give the encoder itself.")
    if tile_px and (tile_px, tile_px) != model.card.tile_px:
        raise UsageError(f"{given}: takes only tiles of {model.card.tile_width_px} px. Leave out --tile.")
    return model


def _import_onnx(path: Path, tile_px: int | None, scaling: str | None, folder: Path) -> None:
    with needs_extra("models", "Importing a model"):
        from wsi_engine.model.convert.from_onnx import Input, read_graph
        from wsi_engine.model.convert.importer import import_model
    size_px = Input.of(read_graph(path, None)).size_px
    resize = size_px if tile_px and all(size_px) else None
    facts = {"output": "features", "name": path.stem, "mpp": DEFAULT_MPP, "tile": tile_px, "resize": resize}
    import_model(path, folder, facts | {"scaling": scaling})


def _cached(name: str, facts: object, make: Callable[[Path], None]) -> Model:
    key = hashlib.sha256(ascii((name, facts)).encode()).hexdigest()[:12]
    folder = cache_folder() / "encoders" / (re.sub(r"\W+", "-", name)[-60:].strip("-") + f"-{key}")
    if not ((folder / CARD_FILE).exists() and (folder / GRAPH_FILE).exists()):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):  # the jobs of a cluster may all begin at once
            if not ((folder / CARD_FILE).exists() and (folder / GRAPH_FILE).exists()):
                trial = folder.with_suffix(".partial")
                remove(trial)
                trial.mkdir()
                try:
                    make(trial)
                    (trial / f".{load_model(trial).graph_sha256[:32]}").touch()
                    remove(folder)
                    trial.rename(folder)
                finally:
                    remove(trial)
    return load_model(folder)
