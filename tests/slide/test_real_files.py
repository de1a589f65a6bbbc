"""Each real file has its right outcome."""

import numpy as np
import pytest

from tests.support.results import heatmap, run
from wsi_engine.model import bundled_names


@pytest.mark.parametrize(
    ("name", "mpp", "status", "detail"),
    [
        ("CMU-1-Small-Region.svs", None, "ok", 0.499),
        ("small.svs", None, "no_tissue", 0.499),
        ("tcga-cr-7395-01a-01-ts1.svs", None, "failed", "states no scale"),
        ("tcga-cr-7395-01a-01-ts1.svs", 0.5, "ok", 0.5),
        ("1065626.svs", None, "failed", "like immunohistochemistry"),
        ("dicom-cmu1", None, "ok", 0.499),
        ("camelyon-overview.dcm", None, "failed", "too coarse"),
        ("BRACS_1640_N_3_cropped.tiff", None, "failed", "1000 um/px"),
        ("BRACS_1640_N_3_cropped.tiff", 0.25, "ok", 0.25),
        ("CMU-1-Small-Region.jpeg.tiff", None, "failed", "0.00499 um/px"),
        ("CMU-1-Small-Region.webp.tiff", None, "failed", "0.00499 um/px"),
        ("OS-1-detail.ome.tif", None, "ok", 0.2271),
        ("test3-DAPI-2-(387).ndpi", None, "failed", "not brightfield colour"),
        ("mirax-incomplete", None, "failed", "not brightfield colour"),
        ("panimg-no_dzi.tif", None, "failed", "not brightfield colour"),
    ],
)
def test_outcome(data, tmp_path, name, mpp, status, detail):
    summary = run(data / "slides" / name, "breast", tmp_path, mpp=mpp)
    assert summary.status == status
    assert (summary.label is not None) == (status == "ok")
    if status == "failed":
        assert detail in summary.error
    else:
        assert summary.mpp == pytest.approx(detail, abs=1e-4)
    if status == "ok":
        assert summary.quality.looks_like_he


@pytest.mark.parametrize("model", bundled_names())
@pytest.mark.parametrize("name", ["dicom-cmu1", "CMU-1-Small-Region.jpeg.tiff", "CMU-1-Small-Region.webp.tiff"])
def test_one_slide_in_other_formats_gives_nearly_the_same(data, tmp_path, name, model):
    expected = run(data / "slides/CMU-1-Small-Region.svs", model, tmp_path)
    found = run(data / "slides" / name, model, tmp_path, mpp=0.499)
    assert found.quality.tissue_mm2 == pytest.approx(expected.quality.tissue_mm2, rel=0.03)
    assert np.nanmean(np.abs(heatmap(found) - heatmap(expected))) < 0.04
