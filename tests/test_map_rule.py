"""The slide's answer from a sharp map. Cells are 25 um, so 1,600 of them make 1 mm²."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.by_hand import MAP, analyse
from wsi_engine.analysis.regions import MAX_REGIONS
from wsi_engine.analysis.review import REASONS
from wsi_engine.model import RegionLimits

CARD = MAP.model_copy(update={"region_limits": RegionLimits(min_confidence=0.9)})
NORMAL, BENIGN, IN_SITU, INVASIVE = np.eye(4)
GLASS = np.full(4, np.nan)
SEEDS = st.integers(0, 10**6)


def tissue(side_mm, *discs, ground=NORMAL):
    """Each disc is its probabilities, the x and y of its centre in mm, and its diameter."""
    cells = np.tile(np.array(ground, float), (round(side_mm * 40), round(side_mm * 40), 1))
    rows, columns = (np.indices(cells.shape[:2]) + 0.5) / 40
    for probabilities, x, y, diameter in discs:
        cells[np.hypot(columns - x, rows - y) < diameter / 2] = probabilities
    return cells


def speckled(cells, probabilities, share, seed=0):
    """With about this share of the cells in specks of 2 x 2."""
    specks = np.random.default_rng(seed).random((len(cells) // 2, len(cells) // 2)) < share
    return np.where(specks.repeat(2, axis=0).repeat(2, axis=1)[..., None], probabilities, cells)


def answer(cells, scope="slide", card=CARD):
    summary = analyse(card, cells, scope=scope).summary
    return summary.label, *summary.review_reasons


def random_slide(seed):
    rng = np.random.default_rng(seed)
    discs = [(rng.dirichlet([0.2] * 4), *rng.uniform(0, 2, 2), rng.uniform(0, 0.8)) for _ in range(rng.integers(8))]
    return speckled(tissue(2, *discs, (GLASS, *rng.uniform(0, 2, 2), 1)), rng.dirichlet([0.3] * 4), 0.004, seed)


def test_small_foci_add_up():
    foci = [(INVASIVE, x, y, 0.2) for x in np.arange(0.3, 4, 0.67) for y in (0.5, 2, 3.5)]
    assert answer(tissue(4, *foci)) == answer(tissue(10, *foci)) == ("invasive",)
    assert answer(tissue(4, *foci[:2])) == ("normal", "possible_carcinoma")


def test_foci_too_far_apart_to_count_are_reviewed():
    foci = [(INVASIVE, x, y, 0.2) for x in (1, 5, 9) for y in (1, 5, 9)]
    assert answer(tissue(10, *foci)) == ("normal", "possible_carcinoma")


def test_scattered_carcinoma_adds_up():
    summary = analyse(CARD, speckled(tissue(4), INVASIVE, 0.04)).summary
    assert (summary.label, summary.needs_review, summary.regions[0].label) == ("invasive", False, "invasive")


@pytest.mark.parametrize("scope", ["slide", "image"])
@pytest.mark.parametrize("unsure", [(0.3, 0.3, 0.05, 0.35), (0.1, 0.4, 0.24, 0.26)])
def test_much_carcinoma_of_middling_confidence_is_never_benign(unsure, scope):
    assert answer(speckled(tissue(1, ground=BENIGN), unsure, 0.3), scope)[0] == "invasive"


def test_a_benign_lesion_that_could_well_be_carcinoma_is_reviewed():
    assert answer(tissue(4, ((0.05, 0.6, 0.05, 0.3), 2, 2, 1.5))) == ("benign", "possible_carcinoma")
    assert answer(tissue(4, ((0.05, 0.9, 0.02, 0.03), 2, 2, 1.5))) == ("benign",)


def test_a_benign_lesion_has_limits_of_its_own():
    card = CARD.model_copy(update={"region_limits": RegionLimits(min_benign_area_mm2=1, false_benign_share=0.05)})
    assert answer(speckled(tissue(8, (BENIGN, 1, 1, 0.8)), BENIGN, 0.04), card=card) == ("normal",)
    assert answer(tissue(8, (BENIGN, 4, 4, 1.5)), card=card) == ("benign",)
    assert answer(tissue(8, (INVASIVE, 4, 4, 0.8)), card=card) == ("invasive",)


def test_a_small_focus_must_be_sure():
    assert answer(tissue(3, (INVASIVE, 1, 1, 0.4))) == ("invasive", "weak_evidence")
    assert answer(tissue(3, ((0.45, 0, 0, 0.55), 1, 1, 0.4))) == ("normal",)


def test_false_invasive_does_not_outrank_a_large_in_situ_lesion_but_a_focus_does():
    lesion = (IN_SITU, 3, 3, 5)
    assert answer(tissue(6, lesion, (INVASIVE, 3, 3, 0.3))) == ("in_situ",)
    assert answer(speckled(tissue(6, ground=IN_SITU), INVASIVE, 0.15)) == ("in_situ",)
    assert answer(tissue(6, lesion, (INVASIVE, 0.4, 0.4, 0.3))) == ("in_situ", "uncertain_class")
    assert answer(tissue(6, lesion, (INVASIVE, 3, 3, 1))) == ("invasive",)


def test_a_large_benign_lesion_does_not_outvote_carcinoma_on_a_slide():
    assert answer(tissue(5, (BENIGN, 2.5, 2.5, 4), (IN_SITU, 2, 2, 0.8))) == ("in_situ",)


def test_a_sure_cancer_needs_no_review_for_its_satellites():
    assert answer(tissue(4, (INVASIVE, 1, 1, 1.5), (IN_SITU, 3, 3, 0.2), (INVASIVE, 3, 1, 0.1))) == ("invasive",)


def test_in_an_image_lesion_cells_vote_and_neither_stroma_nor_glass_does():
    assert answer(tissue(0.8, (IN_SITU, 0.2, 0.2, 0.3), (BENIGN, 0.6, 0.6, 0.2)), "image")[0] == "in_situ"
    assert answer(tissue(0.8, (IN_SITU, 0.2, 0.2, 0.1), (BENIGN, 0.55, 0.55, 0.4)), "image") == ("benign",)
    assert answer(tissue(0.8, (IN_SITU, 0.2, 0.2, 0.1)), "image") == ("normal",)
    assert answer(tissue(1, (NORMAL, 0.5, 0.5, 0.2), (IN_SITU, 0.5, 0.5, 0.15), ground=GLASS), "image") == ("in_situ",)


def test_false_specks_neither_call_a_large_slide_carcinoma_nor_hide_a_focus():
    cells = speckled(tissue(20), INVASIVE, 0.004)
    assert answer(cells) == ("normal",)
    cells[400:430, 400:430] = INVASIVE
    assert answer(cells) == ("invasive",)


def test_the_regions_listed_are_bounded_and_the_largest():
    cells = tissue(6.6)
    cells[np.ix_(*[np.arange(len(cells)) % 8 < 3] * 2)] = INVASIVE
    cells[200:220, 200:220] = INVASIVE
    summary = analyse(CARD, cells).summary
    assert len(summary.regions) == MAX_REGIONS and summary.regions[0].area_mm2 >= 0.25


def test_a_segmenter_that_knows_no_carcinoma_or_no_lesion():
    cells = tissue(3, (BENIGN, 1, 1, 0.3))[..., :2]
    names = {"classes": ("other", "tumour"), "carcinoma_classes": ()}
    assert answer(cells, card=CARD.model_copy(update=names | {"lesion_classes": ("tumour",)})) == (
        "other",
        "possible_lesion",
    )
    summary = analyse(CARD.model_copy(update=names | {"lesion_classes": ()}), cells).summary
    assert (summary.label, summary.score, summary.regions) == ("other", None, ())


@settings(max_examples=30)
@given(SEEDS, st.sampled_from(["slide", "image"]))
def test_the_score_the_label_and_the_regions_agree(seed, scope):
    summary = analyse(CARD, random_slide(seed), scope=scope).summary
    assert 0 <= summary.score <= 1 and (summary.score >= 0.5) == summary.carcinoma
    assert set(summary.review_reasons) <= set(REASONS) and summary.needs_review == bool(summary.review_reasons)
    counted = [region.label for region in summary.regions if region.counts]
    assert counted[:1] == ([] if summary.label == "normal" else [summary.label])
    for name, area_mm2 in summary.area_mm2.items():
        assert sum(region.area_mm2 for region in summary.regions if region.label == name) <= area_mm2 + 1e-4


@settings(max_examples=20)
@given(SEEDS, st.sampled_from(["slide", "image"]))
def test_more_carcinoma_never_lowers_the_score(seed, scope):
    cells = random_slide(seed)
    more = np.where(np.isnan(cells), np.nan, speckled(cells, INVASIVE, 0.02, seed + 1))
    before, after = (analyse(CARD, each, scope=scope).summary.score for each in (cells, more))
    assert after >= before


@settings(max_examples=20)
@given(SEEDS, st.sampled_from(["slide", "image"]), st.integers(0, 30))
def test_turning_a_slide_or_adding_glass_hardly_moves_the_score(seed, scope, margin):
    cells = random_slide(seed)
    moved = np.pad(np.rot90(cells), ((margin, 3), (7, margin), (0, 0)), constant_values=np.nan)
    before, after = (analyse(CARD, each, scope=scope).summary for each in (cells, moved))
    assert after.score == pytest.approx(before.score, abs=0.03)
    assert after.area_mm2 == pytest.approx(before.area_mm2, abs=0.003)
