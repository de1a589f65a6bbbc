"""What Prefect's pages show of a result."""

import re
import string
from collections.abc import Iterable, Sequence

import numpy as np
from prefect.artifacts import create_image_artifact, create_markdown_artifact

from wsi_engine.common.names import OVERLAY
from wsi_engine.common.text import printable
from wsi_engine.outputs.pages.rendering import data_uri
from wsi_engine.outputs.painting import fit, to_jpeg
from wsi_engine.outputs.words import class_name, headline
from wsi_engine.result import Result
from wsi_engine.summary import NOTICE, Summary

_PICTURE_PX = 768
"""The picture is stored in the server's database, since a browser cannot open a file on the worker's disk."""
_MAX_ROWS = 1000
_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}]")


def show_slide(summary: Summary, slide_id: str) -> None:
    """Runs of the same slide share their keys, so Prefect lists them as versions."""
    rows = [("Slide", summary.slide), ("Results", summary.output), ("Model", summary.model.name)]
    rows += [("Error", summary.error)] if summary.error else []
    rows += [(f"Probability of {class_name(name)}", f"{p:.2f}") for name, p in (summary.probabilities or {}).items()]
    rows += [(f"Area of {class_name(name)}", f"{area:.2f} mm²") for name, area in summary.area_mm2.items()]
    rows += [("Finding", finding) for finding in (summary.quality.findings if summary.quality else ())]
    create_markdown_artifact(f"{_table(('Result', headline(summary)), rows)}\n\n{NOTICE}", key=f"result-{slide_id}")
    if OVERLAY in summary.files:
        picture = fit(np.asarray(Result(summary).plot()), _PICTURE_PX)
        create_image_artifact(str(data_uri("jpeg", to_jpeg(picture))), key=f"overlay-{slide_id}")


def show_cohort(summaries: Sequence[Summary]) -> None:
    """Slides with a problem come first."""
    shown = sorted(summaries, key=lambda summary: summary.is_whole)[:_MAX_ROWS]
    table = _table(("Slide", "Result", "Error"), ((each.slide, headline(each), each.error or "") for each in shown))
    create_markdown_artifact(
        f"{table}\n\n{len(shown)} of {len(summaries)} slides; `slides.csv` has them all. {NOTICE}", key="wsi-cohort"
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """In Markdown, where a backslash before every mark keeps a cell's content text."""
    head, *body = ([_PUNCTUATION.sub(r"\\\g<0>", printable(cell)) for cell in row] for row in (header, *rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body))
