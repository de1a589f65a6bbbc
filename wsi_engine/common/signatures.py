"""Offering each field of `Options` as a parameter of a function: in Python, on the command line and in a flow."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import Field, fields
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from wsi_engine.options import Options

_P = ParamSpec("_P")
_First = TypeVar("_First")
_R = TypeVar("_R")
_BY_NAME = inspect.Parameter.KEYWORD_ONLY


def spread_options(
    function: Callable[..., _R],
    annotate: Callable[[Field[Any]], Any],
    without: tuple[str, ...] = (),
    defaults: Mapping[str, Any] | None = None,
) -> Callable[..., _R]:
    """Put the fields in the place of the function's `options` parameter, and hand them to it as one object."""
    offered = [
        inspect.Parameter(
            option.name,
            _BY_NAME,
            default=(defaults or {}).get(option.name, option.default),
            annotation=annotate(option),
        )
        for option in fields(Options)
        if option.name not in without
    ]
    signature = inspect.signature(function)
    own, at = list(signature.parameters.values()), list(signature.parameters).index("options")
    parameters = [*own[:at], *offered, *(each.replace(kind=_BY_NAME) for each in own[at + 1 :])]
    published = signature.replace(parameters=parameters)

    @wraps(function)
    def wrapper(*arguments: Any, **given: Any) -> _R:
        published.bind(*arguments, **given)  # so that a wrong call is told in the terms that the caller sees
        options = Options(**{each.name: given.pop(each.name) for each in offered if each.name in given})
        return function(*arguments, **given, options=options)

    wrapper.__dict__["__signature__"] = published
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def keywords_of(
    _options: Callable[_P, Options],
) -> Callable[[Callable[[_First, Options], _R]], Callable[Concatenate[_First, _P], _R]]:
    """`spread_options` for the Python API. Given the class `Options`, type checkers learn the keywords too."""

    def decorate(function: Callable[[_First, Options], _R]) -> Callable[Concatenate[_First, _P], _R]:
        wrapper = spread_options(function, lambda option: option.type)
        listing = "".join(f"\n    {option.name}: {option.metadata['help']}" for option in fields(Options))
        wrapper.__doc__ = f"{inspect.getdoc(function)}\n\nKeyword Args:{listing}"
        return wrapper

    return decorate
