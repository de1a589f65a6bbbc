"""How a result is put into words, alike on the terminal, in pictures and on pages."""

from wsi_engine.summary import Summary

_SCOPES = {"slide": "whole slide", "image": "one image", "roi": "region of interest only"}
_STATUSES = {
    "no_tissue": "no tissue found",
    "incomplete": "incomplete: no label",
    "failed": "failed",
    "skipped": "skipped",
}


def class_name(name: str) -> str:
    return name.replace("_", " ")


def headline(summary: Summary) -> str:
    """The label with its scope, or why there is none."""
    text = class_name(summary.label) if summary.label is not None else _STATUSES[summary.status]
    if summary.scope:
        text += f" ({_SCOPES[summary.scope]})"
    return f"{text}, needs review" if summary.needs_review else text
