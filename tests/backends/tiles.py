"""Real tiles, as a run would give them to a model."""

from wsi_engine.execution.blocks import cut_tiles, prepare
from wsi_engine.options import Options
from wsi_engine.pipeline.engine import Engine
from wsi_engine.pipeline.plan import make_block
from wsi_engine.pipeline.run import Stages
from wsi_engine.slide.sources import find_one


def real_tiles(slide, model, count):
    """Spread evenly over the slide's tissue."""
    with Engine(Options(model=model.reference, workers=1)) as engine, Stages(engine, find_one(slide)) as stages:
        plan = stages.plan()
        job, block = stages.job(plan), make_block(plan.grid, plan.tiles[:: max(1, len(plan.tiles) // count)][:count], 0)
        return cut_tiles(job, prepare(job, block))
