"""Finding a model's weights and its config, in a file, in a folder or on the hub."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from wsi_engine.errors import ModelError
from wsi_engine.model.convert.configs import CONFIG_FILE, read_config
from wsi_engine.model.convert.facts import Facts
from wsi_engine.model.folder import CARD_FILE, GRAPH_FILE
from wsi_engine.model.hub import hub_repository

_TORCHSCRIPT_FILE = "torchscript_model.pt"
_DATA_FILES = ("model.safetensors", "pytorch_model.bin", GRAPH_FILE)
_CHECKPOINT_ENDINGS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")


@dataclass(frozen=True)
class Source:
    name: str
    """For the card, which is shared: it holds no path of this machine."""
    path: Path
    kind: Literal["onnx", "checkpoint", "torchscript"]
    stated: Facts


def find_source(given: str | Path, config: Path | None, trust_torchscript: bool) -> Source:
    local = Path(given).expanduser()
    if repository := hub_repository(given):
        stated = read_config(config or _need(given, repository.fetch, (CONFIG_FILE,)))
        path = _weights(given, repository.fetch, trust_torchscript)
        name = repository.pinned_name
    elif local.is_dir():
        if (local / CARD_FILE).exists():
            raise ModelError(f"{given}: is a model folder already. Use it with --model.")

        def find(file: str) -> Path | None:
            return local / file if (local / file).is_file() else None

        config = config or find(CONFIG_FILE)
        stated = read_config(config) if config else Facts()
        path, name = _weights(given, find, trust_torchscript), local.resolve().name
    elif local.is_file():
        stated = read_config(config) if config else Facts()
        path, name = local, local.name
    else:
        raise ModelError(f"{given}: no such file or folder. For a model on the hub, write hf://OWNER/NAME.")
    return Source(name, path, _kind(path, trust_torchscript), stated)


def _need(given: str | Path, find: Callable[[str], Path | None], files: tuple[str, ...]) -> Path:
    for file in files:
        if path := find(file):
            return path
    raise ModelError(
        f"{given}: holds no {' or '.join(files)}. Give the weights file itself, with --config if it has a config."
    )


def _weights(given: str | Path, find: Callable[[str], Path | None], trust_torchscript: bool) -> Path:
    """The program where it is trusted, since that is what WSInfer runs; else files that hold only data."""
    files = (_TORCHSCRIPT_FILE, *_DATA_FILES) if trust_torchscript else (*_DATA_FILES, _TORCHSCRIPT_FILE)
    return _need(given, find, files)


def _kind(path: Path, trust_torchscript: bool) -> Literal["onnx", "checkpoint", "torchscript"]:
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
