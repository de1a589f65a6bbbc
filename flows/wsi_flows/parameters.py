"""The engine's options as a flow's parameters, and back."""

import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import unquote_to_bytes

from pydantic import Field

from wsi_engine.common.remote.path import RemotePath, as_path
from wsi_engine.common.signatures import spread_options
from wsi_engine.model import load_model
from wsi_engine.options import Options, PathLike

_R = TypeVar("_R")
_URI = "file://"


def option_parameters(function: Callable[..., _R]) -> Callable[..., _R]:
    """Offer each field of `Options` as a parameter, and hand them to the function's `options` as one object.

    Prefect replaces a nested parameter whole, so a run that set one option would lose the deployment's others.
    """
    return spread_options(function, lambda option: Annotated[option.type, Field(description=option.metadata["help"])])


def as_parameters(options: Options, *, keep_tiles: bool) -> dict[str, Any]:
    """With absolute paths, since a run starts in another folder. Raises UsageError for a model that is not there."""
    models = [load_model(model).reference for model in options.models]
    return {option.name: getattr(options, option.name) for option in fields(Options)} | {
        "output": str(options.output_dir),
        "model": models if len(models) > 1 else models[0],
        "roi": options.roi and str(Path(options.roi).expanduser().resolve()),
        "keep_tiles": keep_tiles,
    }


def path_as_text(path: Path) -> str:
    """JSON cannot hold a name that is not valid Unicode, so an unusual one travels as a file URI."""
    return str(path) if str(path).isprintable() or isinstance(path, RemotePath) else path.as_uri()


def path_from_text(text: PathLike) -> Path:
    if os.fspath(text).startswith(f"{_URI}/"):
        return Path(os.fsdecode(unquote_to_bytes(os.fspath(text).removeprefix(_URI))))
    return as_path(text)
