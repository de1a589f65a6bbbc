"""The output folder of a training run, and the checkpoints in it."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from wsi_engine.common.files import write_text
from wsi_engine.errors import UsageError, explain
from wsi_engine.model import CARD_FILE, GRAPH_FILE
from wsi_engine.model.folder import INT8_GRAPH_FILE
from wsi_training.data.dataset import Dataset
from wsi_training.evaluation.report import JSON_FILE, PAGE_FILE
from wsi_training.fitting.start import base_model
from wsi_training.progress import say
from wsi_training.recipe import NetworkRecipe, Recipe

_SHAPES_TRAINING = {
    "tile_width_px",
    "tile_height_px",
    "mpp",
    "classes",
    "lesion_classes",
    "carcinoma_classes",
    "stain",
    "cell_px",
}


@contextmanager
def open_checkpoints(output: Path, recipe: Recipe, datasets: Sequence[Dataset], restart: bool) -> Iterator[Path]:
    """Yield the folder of checkpoints, having made sure that it, and any model beside it, are this very run's."""
    folder, key = output / "checkpoints", _key(recipe, datasets)
    key_file = folder / "key"
    try:
        lock = FileLock(output / ".training.lock").acquire(blocking=False)
    except Timeout as error:
        raise UsageError(f"{output}: another training run is writing there. Give another folder with -o.") from error
    except OSError as error:
        raise UsageError(f"{output}: {explain(error)}. Give a folder that you can write to with -o.") from error
    with lock:
        if folder.exists() and not key_file.exists() and any(folder.iterdir()):
            raise UsageError(f"{folder}: was not written by wsi-engine. Give another folder with -o.")
        if restart and folder.exists():
            shutil.rmtree(folder)
        taken = any((output / name).exists() for name in (CARD_FILE, GRAPH_FILE)) or any(folder.glob("*.pt"))
        if taken and not restart and not (key_file.exists() and key_file.read_bytes() == key.encode()):
            raise UsageError(
                f"{output}: holds a model or checkpoints from other settings, data or --epochs. "
                "Give another folder with -o, or --restart to replace them."
            )
        folder.mkdir(exist_ok=True)
        write_text(key_file, key)
        yield folder


@contextmanager
def replacing_model(output: Path) -> Iterator[None]:
    """Remove what described the last model here. Its card may have been edited, so a copy stays if it changes."""
    for report in (output / JSON_FILE, *output.glob(f"report-*/{JSON_FILE}")):
        if report.exists():
            report.with_name(PAGE_FILE).unlink(missing_ok=True)
            report.unlink()
    card = output / CARD_FILE
    if not card.exists():
        yield
        return
    old = card.read_bytes()
    kept = Path(shutil.copy(card, output / f"card-{hashlib.sha256(old).hexdigest()[:8]}.json"))
    yield
    (output / INT8_GRAPH_FILE).unlink(missing_ok=True)
    if card.read_bytes() == old:
        kept.unlink()
    else:
        say(f"The earlier card is kept as {kept}.")


def _start_of(network: NetworkRecipe) -> str | None:
    """The hash of the file that a network's weights come from, if they do."""
    base = base_model(network)
    path = base.graph_path if base else Path(network.weights or "").expanduser()
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _key(recipe: Recipe, datasets: Sequence[Dataset]) -> str:
    """Changes with all that shapes the weights. The recipe's words and limits may be edited without training again."""
    later = {"card": True, "second_round": True, "finish": True}
    settings = recipe.model_dump(mode="json", exclude={**later, "data": {"__all__": {"name"}}})
    examples = [
        (each.path.name, each.label, each.mpp, each.has_group and each.group, each.path.stat().st_size)
        + ((hashlib.sha256(each.annotations.read_bytes()).hexdigest(),) if each.annotations else ())
        for dataset in datasets
        for each in dataset.training
    ]
    starts = [_start_of(network) for network in recipe.network]
    card = recipe.training_card.model_dump(mode="json", include=_SHAPES_TRAINING)
    return hashlib.sha256(json.dumps([settings, card, examples, starts], sort_keys=True).encode()).hexdigest()
