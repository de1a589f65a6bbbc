import pickle
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import openslide
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pydantic import ValidationError
from sklearn.decomposition import DictionaryLearning

from wsi_engine.errors import UsageError
from wsi_engine.stain import StainFit, StainSpec, fit_stain, looks_like_he, make_targets
from wsi_engine.stain.dyes import colours_of
from wsi_engine.stain.sample import degrees_between, density, stained_pixels, unit

METHODS = ["reinhard", "ruifrok", "macenko", "vahadane"]
GLASS = (245, 245, 245)
DYES = [(0.65, 0.70, 0.29), (0.20, 0.93, 0.30)]
OTHER_DYES = [(0.55, 0.73, 0.40), (0.08, 0.95, 0.28)]


def section(dyes=DYES, gains=(1, 1), glass=GLASS, size=(150, 200)):
    """Always the same nuclei and stroma, stained by Beer's law with the given dyes."""
    rng = np.random.default_rng(0)
    is_nucleus = rng.random(size) < 0.3
    amounts = rng.uniform(0.3, 1, (*size, 2)) * np.stack([1.8 * is_nucleus, 0.9 * ~is_nucleus], axis=-1)
    return np.round(glass * np.exp(-(amounts * gains) @ unit(np.array(dyes)))).astype(np.uint8)


def normalise(image, method, glass=GLASS):
    return fit_stain(image.reshape(-1, 3), StainSpec(method=method), glass).apply(image)


def difference(first, second):
    return np.abs(first.astype(float) - second).mean()


def test_the_default_changes_nothing():
    image = section()
    fit = fit_stain(image.reshape(-1, 3), StainSpec(), (200, 210, 220))
    assert np.array_equal(fit.apply(image), image)
    assert np.array_equal(fit.jitter(np.random.default_rng(0)).apply(image), image)


@pytest.mark.parametrize("method", ["macenko", "vahadane"])
@pytest.mark.parametrize("dyes", [DYES, OTHER_DYES])
def test_known_dyes_are_recovered(method, dyes):
    found = getattr(make_targets(section(dyes).reshape(-1, 3), GLASS), method)
    for estimate, truth in zip(colours_of(found), dyes, strict=True):
        assert degrees_between(estimate, np.array(truth)) < 1.5
    assert found.strengths == pytest.approx((1.78, 0.89), abs=0.05)


@pytest.mark.parametrize(("method", "limit"), [("reinhard", 9), ("ruifrok", 5), ("macenko", 1), ("vahadane", 1)])
def test_two_laboratories_come_out_alike(method, limit):
    glass = (215, 228, 205)
    gains = (0.7, 0.7) if method == "reinhard" else (0.7, 1.4)  # Reinhard cannot tell the dyes apart
    first, second = section(), section(OTHER_DYES, gains, glass)
    assert difference(first, second) > 12
    assert difference(normalise(first, method), normalise(second, method, glass)) < limit


@pytest.mark.parametrize("method", ["reinhard", "macenko", "vahadane"])
def test_the_reference_itself_is_left_alone(method):
    image = section()
    spec = StainSpec(method=method, targets=make_targets(image.reshape(-1, 3), GLASS))
    assert difference(fit_stain(image.reshape(-1, 3), spec, GLASS).apply(image), image) < 0.5


def test_reinhard_reaches_the_target_statistics():
    target = StainSpec().targets.reinhard
    result = normalise(section(), "reinhard")
    lab = cv2.cvtColor(result.astype(np.float32) / 255, cv2.COLOR_RGB2Lab).reshape(-1, 3)
    assert lab.mean(axis=0) == pytest.approx(target.mean, abs=1)
    assert lab.std(axis=0) == pytest.approx(target.deviation, abs=1)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("glass", [GLASS, (255, 255, 255), (222, 215, 222), (170, 168, 185)])
def test_glass_stays_glass(method, glass):
    fit = fit_stain(section(OTHER_DYES, (0.6, 0.6), glass).reshape(-1, 3), StainSpec(method=method), glass)
    assert fit.confidence == 1
    assert fit.apply(np.array([[glass]], np.uint8)).tolist() == [[[245, 245, 245]]]
    noisy = np.clip(glass + np.random.default_rng(0).normal(0, 1, (50, 50, 3)), 0, 255).round().astype(np.uint8)
    assert difference(fit.apply(noisy), 245) < 3


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dyes", [[DYES[1]] * 2, [(1, 1, 1), (1, 0.9, 0.7)]], ids=["eosin alone", "grey smudge"])
def test_no_stain_is_invented(method, dyes):
    image = section(dyes, gains=(0.4, 0.8))
    assert difference(normalise(image, method), image) < 0.5


@pytest.mark.parametrize("method", METHODS)
@given(
    colours=arrays(np.uint8, st.tuples(st.integers(0, 5), st.just(3))),
    repeats=st.sampled_from([1, 200]),
    glass=st.tuples(*[st.integers(0, 255)] * 3),
    stretch=st.sampled_from([None, 90]),
)
def test_any_sample_gives_a_fit_that_keeps_glass_bright(method, colours, repeats, glass, stretch):
    fit = fit_stain(np.tile(colours, (repeats, 1)), StainSpec(method=method, stretch_percentile=stretch), glass)
    assert fit.apply(np.array([[np.maximum(glass, 1)]], np.uint8)).min() >= 244


@pytest.mark.parametrize("method", METHODS)
def test_a_fit_is_repeatable_and_travels(method):
    pixels = section(size=(200, 200)).reshape(-1, 3)
    fit = fit_stain(pixels, StainSpec(method=method), GLASS)
    assert fit == fit_stain(pixels, StainSpec(method=method), GLASS)
    assert fit == StainFit.model_validate_json(fit.model_dump_json()) == pickle.loads(pickle.dumps(fit))


@pytest.mark.parametrize("method", METHODS)
def test_pieces_in_threads_equal_the_whole(method):
    fit = fit_stain(section(OTHER_DYES).reshape(-1, 3), StainSpec(method=method), GLASS)
    image = np.random.default_rng(0).integers(0, 256, (301, 517, 3), np.uint8)
    image.flags.writeable = False
    whole = fit.apply(image)
    cuts = [np.s_[:, :1], np.s_[7:8], np.s_[3:290, 5:402], np.s_[::2, ::-1], np.s_[:1, :1], np.s_[:0], np.s_[9:, :3]]
    with ThreadPoolExecutor(4) as pool:
        for cut, piece in zip(cuts, pool.map(lambda cut: fit.apply(image[cut]), cuts), strict=True):
            assert np.array_equal(piece, whole[cut])


@pytest.mark.parametrize("method", METHODS)
def test_the_stretch_whitens_the_top_tenth(method):
    image = section()
    result = fit_stain(image.reshape(-1, 3), StainSpec(method=method, stretch_percentile=90), GLASS).apply(image)
    assert np.mean(normalise(image, method) == 255) == 0
    assert np.mean(result >= 254) == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize("method", METHODS)
def test_jitter_moves_tissue_but_not_glass(method):
    image = section()
    fit = fit_stain(image.reshape(-1, 3), StainSpec(method=method), GLASS)
    moved = fit.jitter(np.random.default_rng(1))
    assert moved == fit.jitter(np.random.default_rng(1))
    assert 1 < difference(moved.apply(image), fit.apply(image)) < 30
    assert moved.apply(np.array([[GLASS]], np.uint8)).tolist() == [[list(GLASS)]]


def test_another_method_keeps_the_parameters():
    spec = StainSpec(method="macenko", stretch_percentile=90)
    assert spec.using("reinhard") == StainSpec(method="reinhard", stretch_percentile=90)
    assert spec.using(None) == spec


@pytest.mark.parametrize(
    "fields",
    [
        {"method": "macenco"},
        {"max_gian": 2},
        {"targets": {"macenko": {"haematoxylin": (0, 0, 0), "eosin": (0, 1, 0), "strengths": (1, 1)}}},
    ],
)
def test_a_wrong_spec_is_refused(fields):
    with pytest.raises(ValidationError):
        StainSpec(**fields)


def test_glass_is_no_reference():
    with pytest.raises(UsageError, match="0 stained pixels"):
        make_targets(np.full((9999, 3), 245, np.uint8), GLASS)


@pytest.mark.parametrize(
    ("dyes", "expected"),
    [
        (DYES, True),
        (OTHER_DYES, True),
        ([(0.65, 0.70, 0.29), (0.27, 0.57, 0.78)], False),  # haematoxylin and DAB
        ([(0.10, 0.74, 0.67), (0.85, 0.51, 0.11)], False),  # a trichrome
        ([(1, 1, 1), (1, 1, 1)], False),
    ],
)
def test_only_he_looks_like_he(dyes, expected):
    assert looks_like_he(section(dyes).reshape(-1, 3), GLASS) is expected


@pytest.mark.parametrize(
    ("name", "glass", "expected"),
    [
        ("slides/CMU-1-Small-Region.svs", 245, True),
        ("slides/tcga-cr-7395-01a-01-ts1.svs", 243, True),
        ("regions/A01.svs", 223, True),
        ("slides/1065626.svs", 243, False),
    ],
)
def test_real_slides_are_told_apart(data, name, glass, expected):
    with openslide.OpenSlide(data / name) as slide:
        pixels = np.asarray(slide.get_thumbnail((600, 600))).reshape(-1, 3)
    assert looks_like_he(pixels, (glass,) * 3) is expected


def test_vahadane_finds_the_same_dyes_as_a_general_solver(data):
    with openslide.OpenSlide(data / "slides/CMU-1-Small-Region.svs") as slide:
        field = np.asarray(slide.read_region((900, 1800), 0, (512, 512)).convert("RGB"))
    pixels = stained_pixels(field[::20, ::20], GLASS, 0.25)
    solver = DictionaryLearning(
        2, alpha=0.1, fit_algorithm="cd", dict_init=unit(np.array(DYES)), code_init=np.ones((len(pixels), 2)),
        positive_code=True, positive_dict=True, transform_algorithm="lasso_cd", tol=1e-7, random_state=0,
    )  # fmt: skip
    expected = solver.fit(density(pixels, GLASS)).components_
    for found, truth in zip(colours_of(make_targets(pixels, GLASS).vahadane), expected, strict=True):
        assert degrees_between(found, truth) < 0.5
