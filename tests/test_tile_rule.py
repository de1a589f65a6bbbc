import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsi_engine.analysis.heatmap import Heatmap
from wsi_engine.analysis.tile_rule import judge_image, judge_slide
from wsi_engine.geometry.grid import Box, Frame, Grid
from wsi_engine.model import Card, RegionLimits

CARD = Card(
    name="test",
    tile_width_px=100,
    tile_height_px=100,
    mpp=1,
    classes=("normal", "benign", "in_situ", "invasive"),
    lesion_classes=("benign", "in_situ", "invasive"),
    carcinoma_classes=("in_situ", "invasive"),
    region_limits=RegionLimits(min_area_mm2=0.035, min_confidence=0.6),
)
SIGNS = {
    ".": (1, 0, 0, 0),
    "b": (0, 1, 0, 0),
    "s": (0, 0, 1, 0),
    "V": (0, 0, 0, 1),
    "?": (0.3, 0.25, 0, 0.45),
    "c": (0.04, 0, 0.46, 0.5),
}
RULES = ("majority", "max", "sum")


def heatmap_of(*rows):
    """A sign for each tile of 0.01 mm²; a space is glass."""
    signs = np.array([list(row) for row in rows])
    grid = Grid.over(Frame(Box(0, 0, 100 * signs.shape[1], 100 * len(signs)), 1, 1, 1, 1), (100, 100))
    probabilities = np.array([SIGNS[sign] for sign in signs[signs != " "]], np.float32)
    return Heatmap.of(grid, np.argwhere(signs != " "), probabilities, (signs != " ").astype(np.float32))


@pytest.mark.parametrize("rule", RULES)
def test_a_small_invasive_focus_touching_a_large_benign_area_decides(rule):
    verdict = judge_slide(heatmap_of("bbbbbbbb..", "bbbbbbbbVV", "bbbbbbbbVV", "bbbbbbbb.."), CARD, rule)
    assert [(region.label, round(region.area_mm2, 4)) for region in verdict.regions] == [(3, 0.04), (1, 0.32)]
    assert (verdict.label, verdict.review_reasons) == (3, ())


@pytest.mark.parametrize("rows", [("bbbb.V", "bbbb.V"), ("bbbb??", "bbbb??")], ids=["small", "unsure"])
def test_carcinoma_below_the_limits_is_listed_and_doubted(rows):
    verdict = judge_slide(heatmap_of(*rows), CARD, "majority")
    assert (verdict.label, verdict.review_reasons) == (1, ("possible_carcinoma",))
    assert [(region.label, region.counts) for region in verdict.regions] == [(1, True), (3, False)]


def test_a_doubtful_rim_does_not_clear_a_sure_core():
    assert judge_slide(heatmap_of("??????", "??VV??", "??VV??", "??????"), CARD, "majority").label == 3


def test_doubt_between_kinds_of_carcinoma_does_not_clear_a_slide():
    assert judge_slide(heatmap_of("cc..", "cc.."), CARD, "majority").label == 3
    (region,) = judge_slide(heatmap_of("sVsVs", "....."), CARD, "majority").regions
    assert (region.label, region.counts, len(region.cells)) == (2, True, 5)


def test_one_invasive_cell_does_not_turn_a_large_in_situ_lesion_invasive():
    verdict = judge_slide(heatmap_of("sssV", "sss."), CARD, "max")
    assert (verdict.label, verdict.review_reasons) == (2, ("uncertain_class",))


def test_a_milder_satellite_needs_no_review():
    verdict = judge_slide(heatmap_of("VVV.s", "VVV.."), CARD, "majority")
    assert (verdict.label, verdict.review_reasons) == (3, ())


def test_an_image_is_one_region():
    heatmap = heatmap_of("bbb.", "bbVV", "b.VV")
    verdict = judge_image(heatmap, CARD, "majority")
    assert (verdict.label, verdict.review_reasons, len(verdict.voters)) == (1, ("possible_carcinoma",), 12)
    assert judge_slide(heatmap, CARD, "majority").label == 3


@given(st.integers(0, 10**6), st.sampled_from([0, 0.3, 0.5, 0.75]), st.sampled_from(RULES))
def test_regions_share_out_the_lesion_cells(seed, overlap, rule):
    rng = np.random.default_rng(seed)
    grid = Grid.over(Frame.at_scale(Box(7, 9, 1300, 1111), (0.49, 0.53), 1, (100, 100)), (100, 100), overlap)
    shares = grid.cell_shares(rng.random((9, 9)) < 0.8)
    tiles = grid.tiles_over(shares > 0)
    heatmap = Heatmap.of(grid, tiles, rng.dirichlet([0.2] * 4, len(tiles)).astype(np.float32), shares)
    taken, verdict = np.zeros(shares.shape, int), judge_slide(heatmap, CARD, rule)
    assert (verdict.score >= 0.5) == (verdict.label >= 2)
    for region in verdict.regions:
        rows, columns = region.cells.T
        taken[rows, columns] += 1
        assert region.tiles.min() >= 0
        assert region.label >= 2 or heatmap.cell_classes[rows, columns].max() < 2
    assert np.array_equal(taken, heatmap.cell_classes >= 1)
