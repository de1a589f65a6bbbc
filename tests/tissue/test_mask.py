import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.tissue.pictures import (
    FAULTS,
    GLASSES,
    IN_FIELD,
    KINDS,
    PENS,
    assert_just_the_field,
    drawn,
    near,
    on_glass,
    pixels,
    stained,
)
from wsi_engine.geometry.resample import resize
from wsi_engine.tissue import MASK_MPP, brightfield_problem, find_tissue


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("glass", GLASSES)
def test_blank_glass_is_empty_and_no_problem(glass, fault):
    image = FAULTS[fault](on_glass(glass=glass))
    found = find_tissue(image, MASK_MPP)
    assert not found.mask.any()
    assert not found.ink.any()
    assert brightfield_problem(image) is None


@pytest.mark.parametrize("fault", FAULTS)
def test_tissue_is_found_on_any_glass(field, fault):
    for glass in GLASSES:
        image = FAULTS[fault](on_glass(field, glass))
        found = find_tissue(image, MASK_MPP)
        assert_just_the_field(found)
        assert found.ink.mean() < 0.001
        assert brightfield_problem(image) is None
        if fault not in ("vignette", "two shades"):
            assert found.glass_rgb == pytest.approx(glass, abs=3)


@pytest.mark.parametrize("strength", [1, 0.4, 0.15])
def test_faded_tissue_is_kept_with_or_without_glass(field, strength):
    faded = pixels(255 * (field / 255) ** strength)
    assert_just_the_field(find_tissue(on_glass(faded), MASK_MPP))
    assert find_tissue(faded, MASK_MPP).mask.mean() > 0.98


@pytest.mark.parametrize("kind", KINDS)
def test_tissue_in_the_colours_of_pens_is_kept(kind):
    assert_just_the_field(find_tissue(on_glass(KINDS[kind]), MASK_MPP))
    assert find_tissue(KINDS[kind], MASK_MPP).mask.mean() > 0.98
    assert brightfield_problem(KINDS[kind]) is None
    for black in (0, 20):
        canvas = np.pad(KINDS[kind], ((300, 300), (300, 300), (0, 0)), constant_values=black)
        assert brightfield_problem(canvas) is None
        assert find_tissue(canvas, MASK_MPP).mask.sum() == pytest.approx(200 * 200, rel=0.1)


def test_fat_is_kept_with_the_cells_in_it():
    fat = np.full((200, 200, 3), 255, np.uint8)
    fat[::11], fat[:, ::11] = (249, 246, 249), (249, 246, 249)
    fat[::33, ::44] = (150, 110, 180)
    assert_just_the_field(find_tissue(on_glass(fat), MASK_MPP))


def test_a_tiny_biopsy_is_found_on_a_large_slide_and_specks_are_not():
    image = np.full((2000, 3000, 3), 236, np.uint8)
    image[50::200, 70::300] = (150, 110, 180)
    image[989:996, 1485:1492] = stained()[:7, :7]
    mask = find_tissue(image, MASK_MPP).mask
    assert mask[989:996, 1485:1492].all()
    assert mask.sum() < 100


def test_a_coarse_overview_gives_the_same_mask(field):
    image, stroke = drawn(on_glass(field), (30, 130), (470, 260), PENS["blue"], width=50)
    mask = find_tissue(resize(image, 125, 100), 4 * MASK_MPP).mask.repeat(4, axis=0).repeat(4, axis=1)
    assert mask[IN_FIELD & ~near(stroke, 20)].mean() > 0.98
    assert not mask[stroke | ~near(IN_FIELD, 12)].any()


def test_unscanned_pixels_are_neither_glass_nor_tissue(field):
    image, scanned = on_glass(field, (205, 200, 210)), near(IN_FIELD, 20)
    scanned[150:160, 200:210] = False
    image[~scanned] = 255
    found = find_tissue(image, MASK_MPP, scanned)
    assert found.glass_rgb == (205, 200, 210)
    assert not (found.mask | found.ink)[~scanned].any()
    assert found.mask[IN_FIELD & scanned].mean() > 0.98


def test_glass_is_near_white_where_there_is_none():
    assert min(find_tissue(stained(), MASK_MPP).glass_rgb) > 235


@pytest.mark.parametrize("side", [1, 2, 3, 5, 12])
def test_the_smallest_images(side):
    for mpp in (2, MASK_MPP, 30):
        assert find_tissue(stained()[:side, :side], mpp).mask.all()
    assert not find_tissue(on_glass()[:side, :side], MASK_MPP).mask.any()
    assert brightfield_problem(stained()[:side, :side]) is None
    assert brightfield_problem(on_glass()[:side, :side]) is None


@given(st.integers(1, 70), st.integers(1, 70), st.floats(4, 40), st.sampled_from([0, 0.5, 1]), st.integers(0, 99))
def test_any_pixels_give_consistent_masks(height, width, mpp, share_scanned, seed):
    rng = np.random.default_rng(seed)
    image = resize(rng.integers(0, 256, (seed // 4 + 1, 9, 3), np.uint8), width, height)[::-1]
    image.flags.writeable = False
    scanned = rng.random((height, width)) < share_scanned
    found = find_tissue(image, mpp, scanned)
    brightfield_problem(image, scanned)
    assert found.mask.shape == found.ink.shape == found.inked_tissue.shape == (height, width)
    assert not (found.mask & found.ink).any()
    assert not (found.inked_tissue & ~found.ink).any()
    assert not (found.mask | found.ink)[~scanned].any()


def test_the_place_on_the_slide_does_not_matter(field):
    image, _ = drawn(on_glass(field), (30, 130), (470, 260), PENS["green"])
    moved = find_tissue(np.pad(image, ((333, 0), (271, 0), (0, 0)), constant_values=240), MASK_MPP)
    assert (moved.mask[333:, 271:] == find_tissue(image, MASK_MPP).mask).all()


def test_memory_stays_under_twelve_bytes_a_pixel():
    image = np.tile(drawn(on_glass(stained()), (30, 130), (470, 260), PENS["blue"])[0], (5, 4, 1))
    tracemalloc.start()
    find_tissue(image, MASK_MPP, np.ones(image.shape[:2], bool))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * 2000 * 2000
