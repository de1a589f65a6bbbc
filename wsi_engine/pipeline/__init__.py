"""The stages of a run, one file each. `run.py` joins them, and is the place to start reading.

Training and the flows use only the names below.
"""

from wsi_engine.pipeline.batch import prepare_outputs, run_batch, run_each
from wsi_engine.pipeline.engine import Engine
from wsi_engine.pipeline.job import Job, Slide
from wsi_engine.pipeline.plan import Plan, lay_grid, make_lattice
from wsi_engine.pipeline.publish import as_slide_error, publish_failure
from wsi_engine.pipeline.run import analyse, run_slide, run_stage, tile_slide
from wsi_engine.pipeline.scenes import each_scene, most_severe, stored_scenes
from wsi_engine.pipeline.slide_head import label_feature_file
from wsi_engine.pipeline.survey import survey_slide
from wsi_engine.pipeline.tile import write_stores

__all__ = [
    "Engine",
    "Job",
    "Plan",
    "Slide",
    "analyse",
    "as_slide_error",
    "each_scene",
    "label_feature_file",
    "lay_grid",
    "make_lattice",
    "most_severe",
    "prepare_outputs",
    "publish_failure",
    "run_batch",
    "run_each",
    "run_slide",
    "run_stage",
    "stored_scenes",
    "survey_slide",
    "tile_slide",
    "write_stores",
]
