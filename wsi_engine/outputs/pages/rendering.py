"""What the pages share: templates that escape all text, and pictures and scripts that travel inside the file."""

import base64
import hashlib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from wsi_engine.outputs import words
from wsi_engine.outputs.colours import to_hex
from wsi_engine.summary import NOTICE


@cache
def _environment(package: str) -> Environment:
    environment = Environment(
        loader=PackageLoader(package, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "name": words.class_name,
        "area": words.area,
        "percent": words.percent,
        "number": words.number,
        "score": words.score,
        "hex": to_hex,
        "css_text": lambda text: "".join(f"\\{ord(letter):x} " for letter in text),
    }
    environment.globals |= {"notice": NOTICE, "scopes": words.SCOPES, "asset": _asset, "script_hash": _script_hash}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


@cache
def _asset(name: str) -> Markup:
    """One of our own scripts or stylesheets, as it is."""
    return Markup(files(__package__).joinpath(name).read_text(encoding="utf-8"))


def _script_hash(name: str) -> str:
    """For a content security policy under which this script alone may run."""
    return base64.b64encode(hashlib.sha256(_asset(name).encode()).digest()).decode()


def render(template: str, context: Mapping[str, object], package: str = __name__.rpartition(".")[0]) -> str:
    """`package` is where the template lies."""
    return _environment(package).get_template(f"{template}.html.jinja").render(context)


def data_uri(kind: str, content: bytes) -> Markup:
    """An image as an address. Base64 holds nothing that needs escaping."""
    return Markup(f"data:image/{kind};base64,{base64.b64encode(content).decode()}")
