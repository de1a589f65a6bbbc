import numpy as np
import pytest

from tests.tissue.pictures import (
    FIELD,
    GLASSES,
    IN_FIELD,
    KINDS,
    PENS,
    assert_just_the_field,
    drawn,
    grain,
    jpeg,
    near,
    noisy,
    on_glass,
)
from wsi_engine.tissue import MASK_MPP, brightfield_problem, find_tissue


@pytest.mark.parametrize("opacity", [1, 0.7, 0.4])
@pytest.mark.parametrize("pen", PENS)
def test_pen_on_glass_is_not_tissue(pen, opacity):
    for glass, width in zip(GLASSES, (6, 8, 15, 30, 60, 100), strict=True):
        image, stroke = drawn(on_glass(glass=glass), (60, 90), (430, 300), PENS[pen], width, opacity)
        image, _ = drawn(image, (100, 330), (380, 60), PENS[pen], width, opacity)
        for version in (image, jpeg(noisy(image, 1), 85)):
            found = find_tissue(version, MASK_MPP)
            assert not found.mask.any(), (glass, width)
            assert not found.inked_tissue.any()
            assert opacity < 0.7 or width < 10 or found.ink[stroke].mean() > 0.9, (glass, width)
            assert brightfield_problem(version) is None


@pytest.mark.parametrize("pen", PENS)
def test_streaky_pen_is_not_tissue(pen):
    image, stroke = drawn(on_glass(), (60, 90), (430, 300), PENS[pen], 60, 0.8 + 0.05 * grain((400, 500))[..., None])
    found = find_tissue(image, MASK_MPP)
    assert not found.mask.any()
    assert found.ink[stroke].mean() > 0.9


@pytest.mark.parametrize("opacity", [1, 0.8, 0.6])
@pytest.mark.parametrize("pen", PENS)
def test_pen_across_tissue_costs_only_what_it_covers(field, pen, opacity):
    image, stroke = drawn(on_glass(field), (30, 130), (470, 260), PENS[pen], opacity=opacity)
    found = find_tissue(image, MASK_MPP)
    assert_just_the_field(found, apart_from=stroke)
    assert found.mask[stroke].mean() < 0.05
    assert found.inked_tissue.sum() == pytest.approx((stroke & IN_FIELD).sum(), rel=0.3)


@pytest.mark.parametrize(("kind", "pen"), [("blood", "red"), ("counterstain", "blue"), ("lymphoid", "black")])
def test_pen_does_not_spread_into_tissue_of_its_own_colour(kind, pen):
    image, stroke = drawn(on_glass(KINDS[kind]), (30, 130), (170, 160), PENS[pen], opacity=0.8)
    assert_just_the_field(find_tissue(image, MASK_MPP), apart_from=stroke)


@pytest.mark.parametrize("opacity", [1, 0.7])
@pytest.mark.parametrize("pen", PENS)
def test_pen_does_not_spread_along_a_needle_core_as_wide_as_itself(pen, opacity):
    for kind in ("lymphoid", "counterstain", "DAB"):
        image = on_glass()
        image[FIELD][:36] = KINDS[kind][:36]
        image, _ = drawn(image, (150, 20), (150, 380), PENS[pen], opacity=opacity)
        assert find_tissue(image, MASK_MPP).mask[100:136, 180:350].mean() > 0.98, kind


@pytest.mark.parametrize(("level", "width"), [(60, 1), (120, 3), (170, 6), (222, 2), (90, 14)])
def test_coverslip_edges_and_dust_are_left_out(field, level, width):
    image, edge = drawn(on_glass(field), (0, 296), (499, 310), (level,) * 3, width)
    image, _ = drawn(image, (40, 0), (44, 399), (level,) * 3, width)
    for x, y in np.random.default_rng(0).integers((380, 0), (500, 280), (15, 2)).tolist():
        image, _ = drawn(image, (x, y), (x + 2, y + 1), (level,) * 3, 3)
    found = find_tissue(image, MASK_MPP)
    assert_just_the_field(found, apart_from=edge)
    assert level > 200 or found.ink[edge & ~near(IN_FIELD, 12)].mean() > 0.8
