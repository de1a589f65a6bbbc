"""`wsi-engine info`."""

import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wsi_engine.common.text import printable

if TYPE_CHECKING:
    from wsi_engine.slide.base import SlideInfo


def info(
    slide: Annotated[str, typer.Argument(metavar="SLIDE", help="A slide, an image or a tile store.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON for each scene.")] = False,
) -> None:
    """Show a slide's format, size, scale and levels, as a run would see them."""
    from wsi_engine.slide.sources import find_one

    source = find_one(slide)
    is_damaged = False
    for number, own in enumerate([_of_store(source.path)] if source.is_store else _of_scenes(source.path)):
        facts = {"slide": str(source.path)} | own
        is_damaged |= bool(facts["damage"])
        if as_json:
            print(json.dumps(facts))
            continue
        if number:
            print()
        _print(facts)
    if is_damaged:
        raise typer.Exit(1)


def _print(facts: dict[str, Any]) -> None:
    for name, value in facts.items():
        if value or name == "mpp":
            lines = [_in_words(item) for item in value] if isinstance(value, list) else [_in_words(value)]
            for index, line in enumerate(lines):
                print(printable(f"{'' if index else name.replace('_', ' '):<17}{line}"))


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name.replace('_', ' ')} {_in_words(item)}" for name, item in value.items())
    if isinstance(value, tuple):
        return " x ".join(map(_in_words, value))
    return "unknown" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _of_scenes(path: Path) -> Iterator[dict[str, Any]]:
    from wsi_engine.slide.opening import count_scenes, open_slide

    count = count_scenes(path)
    for scene in range(count):
        with closing(open_slide(path, scene)) as reader:
            facts = _of_slide(reader.info)
        yield {"scene": scene + 1, "scenes": count} | facts if count > 1 else facts


def _of_slide(slide: "SlideInfo") -> dict[str, Any]:
    from wsi_engine.errors import SlideError
    from wsi_engine.slide.scale import find_scale

    bounds = slide.bounds
    facts: dict[str, Any] = {"format": slide.format, "reader": slide.reader, "size_px": (bounds.width, bounds.height)}
    facts["offset_px"] = bounds[:2] if any(bounds[:2]) else None
    try:
        scale = find_scale(slide)
        size_mm = (bounds.width * scale.mpp[0] / 1000, bounds.height * scale.mpp[1] / 1000)
        facts |= {"mpp": scale.mpp, "mpp_source": scale.source, "size_mm": size_mm}
    except SlideError as error:
        facts |= {"mpp": None, "note": str(error)}
    levels = [
        {"size_px": (level.width_px, level.height_px), "downsample": float(level.downsample_x)}
        for level in slide.levels
        if level.shrink == 1
    ]
    return facts | {
        "objective_power": slide.objective_power,
        "levels": levels,
        "damage": list(slide.damage),
        "doubts": [doubt for doubt in (*slide.doubts, slide.scale_doubt) if doubt],
        "notes": list(slide.notes),
    }


def _of_store(path: Path) -> dict[str, Any]:
    from wsi_engine.storage.tile_store import load_survey, open_store

    manifest, survey = open_store(path)[0], load_survey(path)
    frame = manifest.frame
    return {
        "format": "tile store",
        "made_from": manifest.slide,
        "size_px": (frame.width_px, frame.height_px),
        "mpp": (manifest.mpp, manifest.mpp),
        "stain": manifest.stain.method,
        "chunks": manifest.chunks,
        "damage": sorted(survey.facts.losses.findings),
    }
