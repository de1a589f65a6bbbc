import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from wsi_engine.analysis.regions import components
from wsi_engine.geometry.grid import Box, Frame, Grid
from wsi_engine.geometry.outlines import diameter_mm, outline


def traced(grid, cells, tissue):
    area_mm2 = float(grid.cell_shares(tissue)[tuple(cells.T)].sum()) * grid.cell_area_mm2
    return outline(grid, cells, tissue, area_mm2), area_mm2


def test_a_disc_of_cells_is_outlined_as_a_disc():
    grid = Grid.over(Frame(Box(0, 0, 2000, 500), 0.5, 2, 2, 0.5), (25, 25))
    cells = np.argwhere(np.hypot(*(np.indices((40, 40)) - 19.5)) < 12)
    shape, _ = traced(grid, cells, np.ones((9, 9), bool))
    in_um = shapely.transform(shape, lambda xy: xy * (0.5, 2))
    assert in_um.length == pytest.approx(np.pi * 600, rel=0.08)  # around the cells' own edges it is 27% longer
    assert in_um.centroid.coords[0] == pytest.approx((500, 500), abs=1)
    assert diameter_mm(shape, grid.frame) == pytest.approx(0.6, abs=0.02)


def test_the_outline_of_large_tiles_leaves_out_the_glass():
    grid = Grid.over(Frame(Box(0, 0, 1000, 1000), 1, 1, 1, 1), (336, 336))
    tissue = np.hypot(*(np.indices((125, 125)) - 62)) < 50
    shape, _ = traced(grid, np.argwhere(grid.cell_shares(tissue)), tissue)
    assert shapely.hausdorff_distance(shape, shapely.Point(500, 500).buffer(400)) < 12


@given(st.integers(0, 10**6), st.sampled_from([8, 28, 100, 336]))
def test_outlines_are_valid_lie_on_the_slide_and_have_their_regions_area(seed, cell_px):
    rng = np.random.default_rng(seed)
    width, height = rng.integers(4 * cell_px, 20 * cell_px, 2).tolist()
    frame = Frame.at_scale(Box(7, 9, 7 + width, 9 + height), (0.49, 0.53), 1, (cell_px, cell_px))
    grid, tissue = Grid.over(frame, (cell_px, cell_px)), rng.random((9, 9)) < 0.8
    shares = grid.cell_shares(tissue)
    for cells in components((shares > 0) & (rng.random(shares.shape) < 0.4)):
        shape, area_mm2 = traced(grid, cells, tissue)
        assert shape.is_valid and shape.area > 0 and shape.geom_type in ("Polygon", "MultiPolygon")
        assert shapely.box(0, 0, width, height).buffer(1).contains(shape)
        assert shape.area * 0.49 * 0.53 / 1e6 == pytest.approx(area_mm2, rel=0.05, abs=0.0006)
