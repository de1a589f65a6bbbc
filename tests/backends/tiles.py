"""Real tiles, as a run would give them to a model."""

from wsi_engine.options import Options
from wsi_engine.pipeline import Engine
from wsi_engine.pipeline.sampling import draw_places, read_places
from wsi_engine.slide.sources import find_one


def real_tiles(slide, model, count):
    """From all over the slide's tissue."""
    with Engine(Options(model=model.reference, workers=1)) as engine:
        return list(read_places(draw_places(engine, [find_one(slide)], count)))
