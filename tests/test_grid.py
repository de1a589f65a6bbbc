import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsi_engine.geometry.grid import Axis, Box, Frame, Grid
from wsi_engine.geometry.windows import Windows


@st.composite
def grids(draw):
    left, top = draw(st.integers(0, 10**5)), draw(st.integers(0, 10**5))
    bounds = Box(left, top, left + draw(st.integers(1, 6000)), top + draw(st.integers(1, 6000)))
    mpp = (draw(st.floats(0.2, 1.0)), draw(st.floats(0.2, 1.0)))
    tile_px = (draw(st.integers(96, 700)), draw(st.integers(96, 700)))
    frame = Frame.at_scale(bounds, mpp, draw(st.floats(0.5, 2)), tile_px)
    return Grid.over(frame, tile_px, draw(st.floats(0, 0.8)), draw(st.booleans()))


def sparse_mask(grid, seed):
    bounds = grid.frame.bounds
    rng = np.random.default_rng(seed)
    mask = rng.random((bounds.height // 31 + 1, bounds.width // 29 + 1)) < 0.002
    mask[-1, -1] = True
    return mask


@pytest.mark.parametrize(("overlap", "count"), [(0, 12), (0.5, 35)])
def test_an_image_of_the_paper_gives_the_papers_patches(overlap, count):
    frame = Frame.at_scale(Box(0, 0, 2040, 1536), (0.42, 0.42), 0.42, (512, 512))
    grid = Grid.over(frame, (512, 512), overlap, move_last_in=True)
    boxes = grid.slide_boxes(grid.tiles_over(grid.cell_shares(np.ones((9, 9), bool)) > 0))
    assert len(boxes) == count
    assert boxes[-1].tolist() == [1528, 1024, 2040, 1536]


@given(grids(), st.integers(0, 99))
def test_every_speck_of_tissue_lies_in_a_tile_and_its_area_is_kept(grid, seed):
    mask, bounds = sparse_mask(grid, seed), grid.frame.bounds
    shares = grid.cell_shares(mask)
    boxes = grid.model_boxes(grid.tiles_over(shares > 0)) * ([grid.frame.step_x, grid.frame.step_y] * 2)
    for row, column in np.argwhere(mask):
        for inset in (0.01, 0.99):
            x, y = (column + inset) * bounds.width / mask.shape[1], (row + inset) * bounds.height / mask.shape[0]
            assert ((boxes[:, 0] <= x) & (x <= boxes[:, 2]) & (boxes[:, 1] <= y) & (y <= boxes[:, 3])).any()
    assert shares.sum() * grid.cell_area_mm2 == pytest.approx(mask.mean() * grid.frame.area_mm2, rel=1e-3)


@given(grids(), st.integers(0, 99))
def test_a_cell_is_the_mean_of_the_tiles_over_it(grid, seed):
    cells = grid.cell_shares(sparse_mask(grid, seed)) > 0
    tiles = grid.tiles_over(cells)
    values = np.random.default_rng(seed).random((len(tiles), 2), np.float32)
    means, boxes = grid.cell_means(tiles, values), [Box(*box) for box in grid.model_boxes(tiles).tolist()]
    for row, column in np.argwhere(cells)[-5:]:
        cell = Box(grid.x.cells[0][column], grid.y.cells[0][row], grid.x.cells[1][column], grid.y.cells[1][row])
        weights = [0 if (shared := cell.intersect(box)).is_empty else shared.width * shared.height for box in boxes]
        assert means[row, column] == pytest.approx(np.average(values, axis=0, weights=weights), abs=1e-4)


@given(st.integers(1, 5000), st.integers(16, 600), st.floats(0.1, 1))
def test_a_cells_central_tile_covers_it(extent, tile, share):
    axis = Axis(extent, tile, max(1, round(tile * share)))
    assert (axis.tiles[0][axis.central_tile] <= axis.cells[0]).all()
    assert (axis.tiles[1][axis.central_tile] >= axis.cells[1]).all()


@given(grids(), st.integers(1, 9), st.integers(1, 9))
def test_windows_hold_each_tile_once(grid, across, down):
    tiles, windows = grid.tiles_over(grid.cell_shares(sparse_mask(grid, 0)) > 0), Windows(grid, across, down)
    held = windows.tiles_of(windows.over(tiles)).tolist()
    assert len(held) == len(set(map(tuple, held))) and set(map(tuple, held)) >= set(map(tuple, tiles.tolist()))
