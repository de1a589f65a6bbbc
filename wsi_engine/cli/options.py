"""Turning the fields of `Options` into a command's flags."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import Annotated, Any

import typer

from wsi_engine.options import Options

_TYPES: dict[str, Any] = {"output": str, "model": str, "roi": str | None, "scheduler": str | None}
"""Where Python takes more than a command line can give."""


def _model_names() -> list[str]:
    """For the shell. Where none fits what is typed, it offers files."""
    from wsi_engine.model.folder import bundled_names

    return bundled_names()


def with_options(*, without: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each field of `Options`, and hand them to its `options` parameter as one object."""
    chosen = [option for option in fields(Options) if option.name not in without]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def wrapper(**given: Any) -> None:
            options = Options(**{option.name: given.pop(option.name) for option in chosen})
            command(**given, options=options)

        flags = [
            inspect.Parameter(
                option.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=option.default,
                annotation=Annotated[
                    _TYPES.get(option.name, option.type),
                    typer.Option(
                        f"--{option.name}",
                        *["-o"] * (option.name == "output"),
                        case_sensitive=False,
                        autocompletion=_model_names if option.name == "model" else None,
                        **option.metadata,
                    ),
                ],
            )
            for option in chosen
        ]
        parameters = [
            parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for own in inspect.signature(command).parameters.values()
            for parameter in (flags if own.name == "options" else [own])
        ]
        wrapper.__dict__["__signature__"] = inspect.Signature(parameters)
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate
