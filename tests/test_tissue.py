import csv
import tracemalloc

import cv2
import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from wsi_engine.resample import resize
from wsi_engine.tissue import MASK_MPP, brightfield_problem, find_tissue

GLASSES = [(255, 255, 255), (240, 240, 240), (180, 180, 180), (240, 234, 208), (214, 226, 244), (244, 226, 236)]
PENS = {"black": (22, 22, 28), "blue": (30, 60, 175), "green": (25, 135, 85), "red": (205, 35, 45)}
FIELD = np.s_[100:300, 150:350]


def shrunk(image, mpp):
    height, width = (max(1, round(side * mpp / MASK_MPP)) for side in image.shape[:2])
    return resize(np.ascontiguousarray(image), width, height)


def overview_of(path, mpp):
    """The overview and where it was scanned."""
    with openslide.OpenSlide(path) as slide:
        level = slide.get_best_level_for_downsample(MASK_MPP / mpp)
        rgba = np.array(slide.read_region((0, 0), level, slide.level_dimensions[level]))
        mpp = min(MASK_MPP, mpp * slide.level_downsamples[level])
    rgba[rgba[..., 3] == 0, :3] = 255
    return shrunk(rgba[..., :3], mpp), shrunk(rgba[..., 3], mpp) == 255


def pixels(levels):
    return np.clip(np.rint(levels), 0, 255).astype(np.uint8)


def grain(shape, seed=0):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=shape), (0, 0), 0.7)
    return noise / noise.std()


def stained(nuclei=(0.65, 0.85, 0.35), stroma=(0.08, 0.42, 0.18), amount=0.5, shape=(200, 200)):
    """Made-up tissue under white light, from the optical densities of two stains."""
    first = np.clip(amount + 0.3 * grain(shape, 1), 0, None)[..., None]
    second = np.clip(0.7 + 0.2 * grain(shape, 2), 0, None)[..., None]
    return pixels(255 * np.exp(-first * nuclei - second * stroma))


def on_glass(field=None, glass=(240, 240, 240)):
    light = np.ones((400, 500, 3))
    if field is not None:
        light[FIELD] = field / 255
    return pixels(light * glass)


def drawn(image, start, end, colour, width=30, opacity=1.0):
    """The image with a soft-edged stroke, and where the stroke is."""
    stroke = cv2.line(np.zeros(image.shape[:2], np.uint8), start, end, 255, width, cv2.LINE_AA)
    cover = cv2.GaussianBlur(stroke / 255, (0, 0), 0.7)[..., None]
    return pixels(image + (np.array(colour) - image) * cover * opacity), cover[..., 0] > 0.5


def near(mask, px):
    return cv2.dilate(mask.astype(np.uint8), np.ones((2 * px + 1, 2 * px + 1))) > 0


def jpeg(image, quality):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], cv2.IMREAD_COLOR)


def noisy(image, sigma):
    return pixels(image + np.random.default_rng(0).normal(0, sigma, image.shape))


def vignetted(image):
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in image.shape[:2]), indexing="ij")
    return pixels(image * (1 - (x**2 + y**2)[..., None] * (0.1, 0.11, 0.12)))


def two_shades(image):
    return np.hstack([pixels(image[:, :120] * (0.88, 0.86, 0.89)), image[:, 120:]])


def margins(image, level):
    image = image.copy()
    image[:60], image[:, 420:] = level, level
    return image


FAULTS = {
    "clean": lambda image: image,
    "noise": lambda image: noisy(image, 3),
    "jpeg": lambda image: jpeg(noisy(image, 2), 70),
    "vignette": vignetted,
    "two shades": two_shades,
    "black margins": lambda image: margins(image, 0),
    "white margins": lambda image: margins(image, 255),
}
IN_FIELD = np.zeros((400, 500), bool)
IN_FIELD[FIELD] = True


def assert_just_the_field(found, apart_from=None):
    wanted = IN_FIELD if apart_from is None else IN_FIELD & ~near(apart_from, 6)
    assert found.mask[wanted].mean() > 0.98
    assert not found.mask[~near(IN_FIELD, 12)].any()


@pytest.fixture(scope="module", params=["made up", "real stroma", "real tumour"])
def field(request):
    """200 px of tissue, as under white light."""
    if request.param == "made up":
        return stained(amount=0.25)
    name = {"real stroma": "A03_5", "real tumour": "A03_8"}[request.param]
    image, _ = overview_of(request.getfixturevalue("data") / "regions" / f"{name}.svs", 0.467)
    return pixels(image[85:285, 85:285] * (255 / 222))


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


KINDS = {
    "lymphoid": stained(amount=2.2),
    "blood": stained(nuclei=(0.15, 1.1, 0.95), amount=1.2),
    "counterstain": stained(nuclei=(0.75, 0.65, 0.28), stroma=(0.05, 0.05, 0.03)),
    "DAB": stained(nuclei=(0.45, 0.8, 1.15), stroma=(0.25, 0.22, 0.1), amount=1.0),
}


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


def test_a_coarse_overview_gives_the_same_mask(field):
    image, stroke = drawn(on_glass(field), (30, 130), (470, 260), PENS["blue"], width=50)
    mask = find_tissue(resize(image, 125, 100), 4 * MASK_MPP).mask.repeat(4, axis=0).repeat(4, axis=1)
    assert mask[IN_FIELD & ~near(stroke, 20)].mean() > 0.98
    assert not mask[stroke | ~near(IN_FIELD, 12)].any()


@pytest.mark.parametrize(("level", "width"), [(60, 1), (120, 3), (170, 6), (222, 2), (90, 14)])
def test_coverslip_edges_and_dust_are_left_out(field, level, width):
    image, edge = drawn(on_glass(field), (0, 296), (499, 310), (level,) * 3, width)
    image, _ = drawn(image, (40, 0), (44, 399), (level,) * 3, width)
    for x, y in np.random.default_rng(0).integers((380, 0), (500, 280), (15, 2)).tolist():
        image, _ = drawn(image, (x, y), (x + 2, y + 1), (level,) * 3, 3)
    found = find_tissue(image, MASK_MPP)
    assert_just_the_field(found, apart_from=edge)
    assert level > 200 or found.ink[edge & ~near(IN_FIELD, 12)].mean() > 0.8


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


def test_grey_images_masks_and_dark_fields_are_problems(field):
    for image in (field, on_glass(field)):
        assert "greyscale" in brightfield_problem(np.repeat(image[..., 1:2], 3, axis=2))
    disc = cv2.circle(np.zeros((300, 300, 3), np.uint8), (150, 150), 90, (255, 255, 255), -1)
    for image in (disc, disc // 255, disc * 0):
        assert "mask" in brightfield_problem(image)
    cells = [np.clip(grain((300, 300), seed) - 0.3, 0, None)[..., None] * 150 for seed in range(3)]
    for channels in ([(0, 0, 1)], [(0, 0, 1), (0, 1, 0)], [(0, 0, 1), (0, 1, 0), (1, 0, 0)], [(1, 0.3, 1)]):
        for background in (0, 20):
            image = pixels(background + sum(cell * colour for cell, colour in zip(cells, channels, strict=False)))
            assert "fluorescence" in brightfield_problem(image)


@pytest.mark.parametrize(
    ("name", "mpp"),
    [
        ("test3-DAPI-2-(387).ndpi", 0.23),
        ("panimg-no_dzi.tif", 0.5),
        ("mirax-incomplete/Mirax2-Fluorescence-2.mrxs", 0.32),
    ],
)
def test_real_files_that_are_not_brightfield(data, name, mpp):
    assert brightfield_problem(*overview_of(data / "slides" / name, mpp))


@pytest.mark.parametrize(
    ("name", "mpp", "least", "most"),
    [
        ("slides/small.svs", 0.5, 0, 0),
        ("slides/1065626.svs", 0.5, 0.012, 0.02),
        ("slides/BRACS_1640_N_3_cropped.tiff", 0.25, 1, 1),
        ("slides/tcga-cr-7395-01a-01-ts1.svs", 0.5, 0.62, 0.68),
        ("slides/camelyon-overview.dcm", 29, 0.38, 0.46),  # The nodes without their fat are about a quarter.
        ("regions/A01.svs", 0.467, 0.56, 0.6),  # A quarter of this is fat.
    ],
)
def test_real_slides(data, name, mpp, least, most):
    image, scanned = overview_of(data / name, mpp)
    found = find_tissue(image, max(mpp, MASK_MPP), scanned)
    assert least <= found.mask.mean() <= most
    assert found.ink.mean() < 0.003
    assert brightfield_problem(image, scanned) is None


@pytest.mark.parametrize("name", ["A03_0", "A03_5", "A03_8"])
def test_no_outlined_lesion_is_lost(data, name):
    image, _ = overview_of(data / "regions" / f"{name}.svs", 0.467)
    outlines = cv2.imread(str(data / "regions" / f"{name}.mask.png"), cv2.IMREAD_GRAYSCALE)
    lesion = np.isin(cv2.resize(outlines, image.shape[1::-1], interpolation=cv2.INTER_NEAREST), (1, 2, 3))
    found = find_tissue(image, MASK_MPP)
    assert found.mask[lesion & (image[..., 1] < 200)].mean() > 0.99  # The outlines take in lumina.
    assert (found.inked_tissue.mean() > 0.003) == (name == "A03_0")


def test_codecs_agree(data):
    slides = data / "slides"
    paths = [slides / "CMU-1-Small-Region.svs", slides / "CMU-1-Small-Region.jpeg.tiff"]
    images = [overview_of(path, 0.499)[0] for path in (*paths, sorted(slides.glob("dicom-cmu1/*"))[1])]
    images.append(shrunk(tifffile.imread(slides / "CMU-1-Small-Region.webp.tiff"), 0.499))
    first, *others = (find_tissue(image, MASK_MPP).mask for image in images)
    for other in others:
        assert (first & other).sum() / (first | other).sum() > 0.97


@pytest.mark.parametrize("collection", ["bach", "breakhis"])
def test_photographs_are_kept_alone_and_on_a_slide(data, collection):
    with (data / collection / "labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    kept, agreed = [], []
    for row in rows:
        image = cv2.imread(str(data / collection / row["path"]), cv2.IMREAD_REDUCED_COLOR_8)[..., ::-1]
        image = shrunk(image, 8 * float(row["mpp"]))
        assert brightfield_problem(image) is None, row
        alone = find_tissue(image, MASK_MPP).mask
        kept.append(alone.mean())
        for glass in (255, 200):
            slide = np.pad(image, ((40, 40), (40, 40), (0, 0)), constant_values=glass)
            agreed.append((find_tissue(slide, MASK_MPP).mask[40:-40, 40:-40] == alone).mean())
    assert min(kept) > 0.55  # The emptiest photographs are two fifths glass.
    assert np.mean(kept) > 0.985
    assert min(agreed) > 0.7  # They differ over the near-empty inside of cysts.
    assert np.mean(agreed) > 0.985
