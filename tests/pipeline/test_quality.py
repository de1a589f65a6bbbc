"""Carcinoma that cannot be seen is never cleared in silence, and clean tissue is never set aside."""

import csv
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image

from tests.support.colour_model import write_colour_model
from tests.support.results import features, heatmap, run, table
from tests.support.synthetic import corrupt_tile, drop_tiles, picture, write_svs, write_tiff
from tests.tissue import hardships as hard
from tests.tissue.pictures import jpeg
from wsi_engine.analysis.quality import hiding_kinds
from wsi_engine.analysis.survey import ARTEFACTS
from wsi_engine.geometry.resample import resize
from wsi_engine.pipeline import survey_slide
from wsi_engine.slide.opening import open_slide
from wsi_engine.slide.scale import find_scale

MPP = 1.868
CENTRE = (500, 330)


@pytest.fixture(scope="module")
def stroma(data):
    """2.6 mm² of normal stroma."""
    strip = resize(tifffile.imread(data / "regions/A01.svs")[2900:4300, :4320], 1080, 350)
    return np.vstack([strip, strip[::-1]])


@pytest.fixture(scope="module")
def tumour(data):
    return resize(tifffile.imread(data / "regions/A03_8.svs")[1600:4400, :4320], 1080, 700)


@pytest.fixture(scope="module")
def focus(stroma, tumour):
    """A millimetre of carcinoma in stroma."""
    return hard.blend(stroma, tumour, hard.disc(stroma, CENTRE, 268))


def survey_of(path, mpp=None):
    with closing(open_slide(path)) as reader:
        return survey_slide(reader, find_scale(reader.info, mpp))


def flags(survey):
    return hiding_kinds(survey, survey.hidden, survey.area_mm2(survey.tissue))


def dot(image):
    return hard.disc(image, CENTRE, 300)


def stripe(image):
    return hard.band(image, (0, 150), (1080, 520), 130)


HARDSHIPS = {
    **{f"out_of_focus {um}": lambda image, um=um: hard.blurred(image, dot(image), um / MPP) for um in (4.5, 12, 25)},
    **{
        f"ink {name} {opacity}": lambda image, pen=pen, opacity=opacity: hard.painted(image, dot(image), pen, opacity)
        for name, pen in hard.PENS.items()
        for opacity in (0.6, 0.95)
    },
    "ink dye": lambda image: hard.dyed(image, dot(image), hard.PENS["violet"]),
    "bubble": lambda image: hard.under_a_bubble(image, CENTRE, 300),
    "folded": lambda image: hard.folded(image, stripe(image)),
}


@pytest.mark.parametrize("name", HARDSHIPS)
def test_each_artefact_is_found_where_it_is(tmp_path, focus, tumour, name):
    kind = name.split()[0]
    image, place = (tumour, stripe(tumour)) if kind == "folded" else (focus, dot(focus))
    survey = survey_of(write_svs(tmp_path / "a.svs", HARDSHIPS[name](image), MPP))
    assert flags(survey) == [kind]
    place = resize(place, *survey.tissue.shape[::-1])
    assert survey.hidden[kind][place > 0].mean() > 0.8
    assert survey.tissue[cv2.dilate(place, np.ones((21, 21))) == 0].mean() > 0.98


def test_dense_tissue_under_mild_blur_is_not_called_ink(data, tmp_path, stroma):
    dense = resize(tifffile.imread(data / "regions/A03_8.svs")[2000:4160, 1800:4600], 700, 540)
    pixels = np.vstack([stroma, stroma])
    pixels[:540, :700] = cv2.GaussianBlur(dense, (0, 0), 5 / MPP)
    assert flags(survey_of(write_svs(tmp_path / "a.svs", pixels, MPP))) == ["out_of_focus"]


@pytest.mark.parametrize("name", ["out_of_focus 12", "ink violet 0.95"])
def test_a_large_slide_neither_hides_nor_dilutes_one(tmp_path, stroma, focus, name):
    pixels = np.tile(stroma, (4, 3, 1))
    pixels[1400:2100, 2160:] = HARDSHIPS[name](focus)
    assert flags(survey_of(write_svs(tmp_path / "a.svs", pixels, MPP))) == name.split()[:1]


@pytest.mark.parametrize("name", ["out_of_focus 12", "out_of_focus 25", "ink violet 0.6", "ink green 0.6"])
def test_a_whole_fragment_is_not_taken_for_pen_on_glass(tmp_path, stroma, tumour, name):
    fragment = hard.blend(np.full_like(tumour, hard.LIGHT), tumour, hard.disc(tumour, CENTRE, 240))
    pixels = np.hstack([HARDSHIPS[name](fragment), stroma])
    assert flags(survey_of(write_svs(tmp_path / "a.svs", pixels, MPP))) == name.split()[:1]


@pytest.mark.parametrize("pen", ["violet", "pink", "green"])
def test_pen_on_glass_is_neither_tissue_nor_a_reason_for_review(tmp_path, stroma, pen):
    glass = np.full_like(stroma, hard.LIGHT)
    pixels = np.hstack([hard.painted(glass, hard.band(glass, (200, 0), (700, 700), 220), hard.PENS[pen], 0.9), stroma])
    survey = survey_of(write_svs(tmp_path / "a.svs", pixels, MPP))
    assert not flags(survey) and survey.tissue[:, :230].mean() < 0.01


@pytest.mark.parametrize(
    ("shade", "centre", "expected"),
    [
        *((shade, CENTRE, ["ink"]) for shade in (255, 170, 150)),
        *((shade, (1600, 330), []) for shade in (255, 150)),
        (255, (0, 330), []),
        (hard.LIGHT, CENTRE, []),
    ],
    ids=["white", "light grey", "grey", "white on glass", "grey on glass", "fill", "hole"],
)
def test_paint_without_a_colour_is_ink_where_it_lies_in_tissue(tmp_path, focus, shade, centre, expected):
    pixels = np.hstack([focus, np.full_like(focus, hard.LIGHT)])
    pixels = hard.painted(pixels, hard.disc(pixels, centre, 280), (shade,) * 3, 0.95)
    assert flags(survey_of(write_svs(tmp_path / "a.svs", pixels, MPP))) == expected


@pytest.mark.parametrize("card", [{}, {"needs_he": True}], ids=["any stain", "H&E"])
def test_hidden_tissue_is_measured_outlined_and_not_judged(tmp_path, card):
    pixels = picture(1700, 1200, ("normal", (0, 0, 1700, 1200)), ("invasive", (400, 400, 800, 800)))
    pixels = hard.painted(pixels, hard.disc(pixels, (600, 600), 400), hard.PENS["violet"], 0.95)
    slide, model = write_svs(tmp_path / "a.svs", pixels), write_colour_model(tmp_path / "model", **card)
    summary = run(slide, model, tmp_path / "out")
    assert summary.label == "normal" and "ink" in summary.review_reasons
    assert summary.quality.ink_mm2 == pytest.approx(0.5, rel=0.25) and np.isnan(heatmap(summary)[:, 4, 4]).all()
    assert float(table(tmp_path / "out")[0]["ink_mm2"]) == summary.quality.ink_mm2
    (feature,) = features(summary, "quality.geojson")
    outline = shapely.geometry.shape(feature["geometry"])
    assert feature["properties"]["classification"]["name"] == "ink*" and outline.is_valid
    assert outline.hausdorff_distance(shapely.Point(600, 600).buffer(400)) < 90


def test_a_slide_that_is_all_out_of_focus_has_no_label_and_its_saved_survey_says_so(tmp_path, tumour, colour_model):
    slide = write_svs(tmp_path / "a.svs", cv2.GaussianBlur(tumour, (0, 0), 12 / MPP), MPP)
    for fusion in ("majority", "max"):
        summary = run(slide, colour_model, tmp_path / "out", fusion=fusion)
        assert (summary.status, summary.label, summary.review_reasons) == ("no_tissue", None, ("out_of_focus",))
        assert summary.quality.out_of_focus_mm2 == pytest.approx(2.64, rel=0.02)
    hatch = np.asarray(Image.open(Path(summary.output, "overlay.jpg")))[100:400, 100:400, 1]
    assert 0.3 < np.mean(hatch > 200) < 0.7 and 0.3 < np.mean(hatch < 90) < 0.7


@pytest.mark.parametrize(("name", "mpp", "least_mm2"), [("green-pen.png", 2.5, 0.55), ("marked-prostate.jpg", 8, 22)])
def test_real_pen(data, name, mpp, least_mm2):
    survey = survey_of(data / "pen" / name, mpp)
    assert flags(survey) == ["ink"] and least_mm2 < survey.area_mm2(survey.inked_tissue) < 1.6 * least_mm2
    assert survey.facts.looks_like_he


CLEAN = {
    **dict.fromkeys(f"regions/{name}.svs" for name in ("A01", "A03_0", "A03_5", "A03_8")),
    **dict.fromkeys(f"sections/{name}.svs" for name in ("lobular-core", "frozen-1", "frozen-2")),
    **dict.fromkeys((f"bcss/{name}.jpg" for name in (1008, 1015, 1019)), 0.5),
    "slides/CMU-1-Small-Region.svs": None,
    "slides/tcga-cr-7395-01a-01-ts1.svs": 0.5,
}


@pytest.mark.parametrize("name", CLEAN)
def test_clean_slides_get_no_flag(data, name):
    survey = survey_of(data / name, CLEAN[name])
    assert not flags(survey) and not survey.artefacts and survey.facts.looks_like_he


@pytest.mark.parametrize("collection", ["bach", "breakhis"])
def test_clean_photographs_get_no_flag_even_when_pale_or_compressed(data, tmp_path, collection):
    with (data / collection / "labels.csv").open() as file:
        rows = list(csv.DictReader(file))[::12]
    for row in rows:
        image = cv2.imread(str(data / collection / row["path"]), cv2.IMREAD_REDUCED_COLOR_2)[..., ::-1]
        for version in (jpeg(image, 50), hard.restained(image, 0.5)):
            survey = survey_of(write_tiff(tmp_path / "a.tif", version, compression=None), 2 * float(row["mpp"]))
            assert not flags(survey) and not survey.artefacts and not survey.facts.other_stain, row


STAINS = {
    "faded": (lambda image: hard.restained(image, 0.3), "ok", ()),
    "haematoxylin alone": (lambda image: image[..., [0, 0, 2]], "ok", ("not_he",)),
    "DAB": (hard.with_dab, "failed", ()),
    "green": (lambda image: image[..., [1, 0, 1]], "failed", ()),
    "yellow": (lambda image: image[..., [0, 2, 1]], "failed", ()),
}


@pytest.mark.parametrize("name", STAINS)
def test_a_model_that_needs_he_gets_nothing_else(tmp_path, focus, colour_model, name):
    restain, status, reasons = STAINS[name]
    slide = write_svs(tmp_path / "a.svs", np.ascontiguousarray(restain(focus)), MPP)
    summary = run(slide, write_colour_model(tmp_path / "model", needs_he=True), tmp_path / "out")
    assert summary.status == status
    assert tuple(code for code in summary.review_reasons if code in ("not_he", *ARTEFACTS)) == reasons
    if status == "failed":
        assert "is not H&E" in summary.error
        assert "not_he" in run(slide, colour_model, tmp_path / "any").review_reasons


@pytest.mark.parametrize(("side_px", "reasons"), [(90, ("too_small",)), (128, ())])
def test_an_image_smaller_than_a_tile_is_not_cleared(tmp_path, colour_model, side_px, reasons):
    Image.fromarray(picture(side_px, side_px, ("normal", (0, 0, side_px, side_px)))).save(tmp_path / "a.png")
    summary = run(tmp_path / "a.png", colour_model, tmp_path / "out", mpp=1)
    assert (summary.label, summary.review_reasons) == ("normal", reasons)


def test_one_small_duct_of_carcinoma_is_not_cleared(data, tmp_path):
    summary = run(data / "sections/small-in-situ.png", "breast", tmp_path, mpp=0.25)
    assert summary.carcinoma or summary.needs_review


def harm(image, rng):
    """One hardship of random strength, over all or most of the focus."""
    centre, radius_px = tuple((CENTRE + rng.integers(-25, 26, 2)).tolist()), int(rng.integers(270, 340))
    place = hard.disc(image, centre, radius_px)
    colour = cv2.cvtColor(np.uint8([[rng.integers((0, 130, 20), (180, 255, 250))]]), cv2.COLOR_HSV2RGB)[0, 0]
    return [
        lambda: hard.blurred(image, place | (rng.random() < 0.3), np.exp(rng.uniform(np.log(2), np.log(30))) / MPP),
        lambda: hard.painted(image, place, colour, rng.uniform(0.4, 1)),
        lambda: hard.dyed(image, place, colour),
        lambda: hard.folded(image, hard.band(image, (0, centre[1] - 150), (1080, centre[1] + 150), radius_px)),
        lambda: hard.under_a_bubble(image, centre, radius_px),
        lambda: hard.restained(image, rng.uniform(0.4, 1.5)),
        lambda: hard.with_dab(image),
    ][rng.choice(7, p=[0.25, 0.25, 0.1, 0.1, 0.1, 0.1, 0.1])]()


@pytest.mark.parametrize("seed", range(16))
def test_carcinoma_under_random_hardships_and_damage_is_never_cleared_in_silence(tmp_path, focus, seed):
    rng = np.random.default_rng(seed)
    pixels = focus
    for _ in range(rng.integers(1, 3)):
        pixels = harm(pixels, rng)
    slide = write_svs(tmp_path / "a.svs", jpeg(pixels, int(rng.integers(50, 95))), MPP)
    if (damage := rng.random()) < 0.1:
        corrupt_tile(slide, 0, *CENTRE)
    elif damage < 0.2:
        drop_tiles(slide, 0, lambda x, y: 200 < x < 800 and y < 500)
    elif damage < 0.25:
        slide.write_bytes(slide.read_bytes()[: slide.stat().st_size // 2])
    summary = run(slide, "breast", tmp_path / "out")
    assert summary.carcinoma or summary.needs_review or summary.status == "failed"
