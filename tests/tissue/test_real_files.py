import csv

import cv2
import numpy as np
import pytest
import tifffile

from tests.tissue.pictures import (
    overview_of,
    shrunk,
)
from wsi_engine.tissue import MASK_MPP, brightfield_problem, find_tissue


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


def test_smudges_on_the_glass_are_not_tissue_but_fat_is(data):
    mask = find_tissue(overview_of(data / "sections/lobular-core.svs", 1.01)[0], MASK_MPP).mask
    assert not mask[170:370, 1000:1130].any()
    assert mask[960:1040, 500:580].mean() > 0.9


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
