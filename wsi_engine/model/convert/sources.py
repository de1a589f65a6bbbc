"""Finding a model's weights and its config, in a file, in a folder or on the hub."""

import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from wsi_engine.errors import ModelError
from wsi_engine.model.convert.configs import CONFIG_FILE, read_config
from wsi_engine.model.convert.facts import Facts
from wsi_engine.model.folder import CARD_FILE, GRAPH_FILE
from wsi_engine.model.hub import Repository, hub_repository

_TORCHSCRIPT_FILE = "torchscript_model.pt"
_DATA_FILES = ("model.safetensors", "pytorch_model.bin", GRAPH_FILE)
_CHECKPOINT_ENDINGS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")


@dataclass(frozen=True)
class ModelSource:
    name: str
    """For the card, which is shared: it holds no path of this machine."""
    path: Path
    format: Literal["onnx", "checkpoint", "torchscript"]
    stated: Facts
    repository: Repository | None = None


def find_source(given: str | Path, config: Path | None, trust_torchscript: bool) -> ModelSource:
    local = Path(given).expanduser()
    # TorchScript comes first where it is trusted, since that is what WSInfer runs.
    files = (_TORCHSCRIPT_FILE, *_DATA_FILES) if trust_torchscript else (*_DATA_FILES, _TORCHSCRIPT_FILE)
    if repository := hub_repository(given):
        stated = read_config(config or _first(given, map(repository.fetch, [CONFIG_FILE]), CONFIG_FILE))
        path = _first(given, map(repository.fetch, files), *files)
        return ModelSource(repository.pinned_name, path, _format(path, trust_torchscript), stated, repository)
    if not local.exists():
        raise ModelError(f"{given}: no such file or folder. For a model on the hub, write hf://OWNER/NAME.")
    if (local / CARD_FILE).exists():
        raise ModelError(f"{given}: is a model folder already. Use it with --model.")
    if config is None and (local / CONFIG_FILE).is_file():
        config = local / CONFIG_FILE
    stated = read_config(config) if config else Facts()
    present = [local] if local.is_file() else [local / file for file in files if (local / file).is_file()]
    path = _first(given, present, *files)
    name = local.name if local.is_file() else local.resolve().name
    return ModelSource(name, path, _format(path, trust_torchscript), stated)


def _first(given: str | Path, found: Iterable[Path | None], *files: str) -> Path:
    if path := next(filter(None, found), None):
        return path
    raise ModelError(
        f"{given}: holds no {' or '.join(files)}. Give the weights file itself, with --config if it has a config."
    )


def _format(path: Path, trust_torchscript: bool) -> Literal["onnx", "checkpoint", "torchscript"]:
    if path.suffix.lower() == ".onnx":
        return "onnx"
    if _is_torchscript(path):
        if not trust_torchscript:
            raise ModelError(
                f"{path}: is TorchScript, a program that runs with your rights when it is loaded. "
                "If you trust its makers, add --trust-torchscript."
            )
        return "torchscript"
    if path.suffix.lower() not in _CHECKPOINT_ENDINGS:
        raise ModelError(
            f"{path}: is of no kind that can be imported. Give the model's folder, an .onnx file, "
            f"or a checkpoint ({', '.join(_CHECKPOINT_ENDINGS)})."
        )
    return "checkpoint"


def _is_torchscript(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/constants.pkl") for name in archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return False
