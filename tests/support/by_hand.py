"""Results made from given predictions, with no slide file and no model."""

from types import SimpleNamespace

import numpy as np

import wsi_engine
from tests.support.synthetic import COLOURS, GLASS
from wsi_engine.analysis.survey import Facts, Survey
from wsi_engine.common.files import size_bytes
from wsi_engine.geometry.grid import Box, Frame, Grid
from wsi_engine.model import Card
from wsi_engine.outputs.writers import writers_for
from wsi_engine.pipeline.fuse import summarise
from wsi_engine.slide.mosaic import Losses
from wsi_engine.summary import ModelSummary, Settings, Summary

CLASSES = {
    "classes": tuple(COLOURS),
    "lesion_classes": ("benign", "in_situ", "invasive"),
    "carcinoma_classes": ("in_situ", "invasive"),
}
TILES = {"name": "test", "tile_width_px": 100, "tile_height_px": 100, "mpp": 1}
MAP = Card(**TILES, **CLASSES, output="map", cell_px=25)
VALUES = Card(**TILES, output="values", values=("cell_count", "width"))
FEATURES = Card(**TILES, output="features", features=6)
ORIGIN = (30, 70)


def analyse(card, cells, *, tissue=None, scope="slide", findings=(), name="case.svs", read=None):
    """`cells` is (rows, columns, channels), with NaN on glass. The slide has 0.5 um pixels."""
    tissue = ~np.isnan(cells[..., 0]) if tissue is None else tissue
    side = card.cell_px or card.tile_width_px
    bounds = Box(0, 0, 2 * side * cells.shape[1], 2 * side * len(cells)).moved(*ORIGIN)
    grid = Grid.over(Frame(bounds, 0.5, 0.5, 2, 2), (side, side))
    facts = Facts.model_construct(frame=grid.frame, scale_source="file", glass_rgb=GLASS, looks_like_he=True, doubts=())
    picture = np.where(tissue[..., None], COLOURS["normal"], GLASS).astype(np.uint8)
    survey = Survey(facts, picture, tissue, np.zeros_like(tissue), np.zeros_like(tissue))
    shares = grid.cell_shares(tissue)
    plan = SimpleNamespace(survey=survey, grid=grid, scope=scope, inside=None, shares=shares, tiles=np.argwhere(shares))
    settings = Settings(mpp=None, overlap=0, stain="none", fusion="majority", roi=None, backend="onnx")
    blank = Summary(
        slide=f"/slides/{name}", output="", status="failed", model=ModelSummary.of(card, "0" * 64), settings=settings
    )
    read = read or (lambda tiles: cells[tuple(tiles.T)].astype(np.float32))
    return summarise(
        blank.model_copy(update={"versions": {"wsi-engine": "0"}}), card, plan, read, Losses(frozenset(findings))
    )


def write(analysis, folder):
    """Every output, and the result that they make."""
    folder.mkdir(exist_ok=True)
    for name, writer in writers_for(analysis.card).items():
        writer(analysis, folder / name)
    files = {path.name: size_bytes(path) for path in folder.iterdir()}
    summary = analysis.summary.model_copy(update={"files": files, "seconds": {"total": 1}})
    (folder / "summary.json").write_text(summary.to_json())
    return wsi_engine.load(folder)
