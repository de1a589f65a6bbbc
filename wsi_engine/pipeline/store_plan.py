"""Planning a run from a tile store."""

import math
from dataclasses import replace
from pathlib import Path

from wsi_engine.errors import SlideError
from wsi_engine.pipeline.engine import Engine
from wsi_engine.pipeline.plan import Plan, make_plan
from wsi_engine.storage.tile_store import open_store


def plan_from_store(engine: Engine, path: Path, mpp: float | None = None) -> Plan:
    """Plan as for the slide itself, or raise SlideError if this store cannot give the slide's result."""
    manifest, survey, stored = open_store(path)
    card, frame = engine.card, survey.facts.frame
    again = "Make it again with `wsi-engine tile` and this run's options"
    if not math.isclose(manifest.mpp, card.mpp, rel_tol=1e-4):
        raise SlideError(f"{path}: holds pixels at {manifest.mpp:g} um/px, but the model needs {card.mpp:g}. {again}.")
    if mpp and not math.isclose(mpp, frame.mpp_x, rel_tol=1e-4):
        raise SlideError(
            f"{path}: was made from a slide at {frame.mpp_x:g} um/px, which --mpp cannot change now. {again}."
        )
    if manifest.stain.method != card.stain.method:
        raise SlideError(
            f"{path}: was made with --stain {manifest.stain.method}, but this run uses {card.stain.method}. "
            f"{again}, or give --stain {manifest.stain.method}."
        )
    if card.stain.method != "none" and manifest.stain != card.stain:
        raise SlideError(f"{path}: its stain was normalised for another model. {again}.")
    plan = replace(make_plan(path, survey, card, engine.roi), chunk_px=manifest.chunk_px, store=path)
    if (plan.chunks() & ~stored).any():
        raise SlideError(f"{path}: does not hold every pixel that this tile size, --overlap and --roi need. {again}.")
    return plan
