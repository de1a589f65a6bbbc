import pickle
import shutil

import numpy as np
import pytest

import wsi_engine
from tests.support.synthetic import glass, lesion_slide, write_svs
from wsi_engine import SlideError, UsageError


@pytest.fixture
def result(slide, colour_model, tmp_path):
    return wsi_engine.run(slide, model=colour_model, output=tmp_path / "out")


def test_a_result_holds_the_lesion_in_every_form(result):
    assert (result.status, result.label, result.scope, result.carcinoma) == ("ok", "invasive", "slide", True)
    assert result.probabilities["invasive"] > 0.95 and result.score > 0.75
    assert (result.needs_review, result.review_reasons) == (False, ())
    (region,) = result.regions
    assert region.outline.bounds == pytest.approx((512, 384, 896, 768), abs=3)
    assert region.diameter_mm == pytest.approx(0.384 * 2**0.5, abs=0.04)
    assert region.outline.area / 1e6 == pytest.approx(region.area_mm2, rel=0.01)

    assert result.heatmap.shape == (10, 12, 4) and np.isnan(result.heatmap[-1, -1]).all()
    hot = np.argwhere(result.heatmap[..., result.classes.index("invasive")] > 0.5)
    assert hot.tolist() == [[row, column] for row in (3, 4, 5) for column in (4, 5, 6)]

    assert len(result.tiles) == result.summary.tiles
    tiles = result.tiles[result.tiles["prob_invasive"] > 0.5]
    assert np.array_equal(np.column_stack([tiles["miny"], tiles["minx"]]), hot * 128)
    assert result.plot().width >= 900
    assert pickle.loads(pickle.dumps(result)).regions == result.regions


def test_load_after_moving(result, tmp_path):
    heatmap, moved = result.heatmap, result.output.rename(tmp_path / "elsewhere")
    result.slide.unlink()
    for path in (moved, str(moved / "summary.json")):
        loaded = wsi_engine.load(path)
        assert (loaded.output, loaded.label, len(loaded.regions)) == (moved, "invasive", 1)
        np.testing.assert_array_equal(loaded.heatmap, heatmap)


def test_load_says_what_is_wrong(result, tmp_path):
    for path, cause in (
        (tmp_path / "nowhere", "no result"),
        (result.slide, "no result"),
        (tmp_path / "out", "whole run"),
    ):
        with pytest.raises(UsageError, match=cause):
            wsi_engine.load(path)
    for content in ("{", "[]", '{"format_version": 2}'):
        (result.output / "summary.json").write_text(content)
        with pytest.raises(UsageError, match=r"summary\.json: is damaged"):
            wsi_engine.load(result.output)


def test_a_later_run_is_never_read_as_this_one(result, colour_model):
    wsi_engine.run(result.slide, model=colour_model, output=result.output.parent, overlap=0.5)
    with pytest.raises(SlideError, match="later run"):
        _ = result.heatmap
    assert "later run" in result._repr_html_()


def test_a_lost_chunk_is_never_read_as_glass(result):
    shutil.rmtree(result.output / "heatmap.ome.zarr" / "0" / "0")
    with pytest.raises(SlideError, match="not as it was written"):
        _ = result.heatmap


def test_without_tissue_and_after_a_failure(colour_model, tmp_path):
    slides = [write_svs(tmp_path / "blank.svs", glass(600, 600)), lesion_slide(tmp_path / "unscaled.svs", mpp=None)]
    blank, failed = wsi_engine.run_many(slides, model=colour_model, output=tmp_path / "out")
    assert (blank.label, blank.regions, len(blank.tiles["prob_normal"])) == (None, (), 0)
    assert np.isnan(blank.heatmap).all()
    with pytest.raises(SlideError, match="--default-mpp"):
        _ = failed.regions
    assert "--default-mpp" in failed._repr_html_() and "<img" not in failed._repr_html_()


def test_shows_itself(colour_model, tmp_path):
    result = wsi_engine.run(lesion_slide(tmp_path / "<i>{{x}}.svs"), model=colour_model, output=tmp_path / "out")
    assert repr(result) == "<Result of <i>{{x}}.svs: invasive (whole slide)>"
    html = result._repr_html_()
    assert "&lt;i&gt;{{x}}.svs: <b>invasive (whole slide)" in html and "data:image/jpeg" in html
    assert "research only" in html


@pytest.mark.parametrize("option", [{"workers": 2.0}, {"overlap": "0.5"}], ids=str)
def test_an_option_of_the_wrong_type_is_not_blamed_on_the_slide(tmp_path, slide, option):
    with pytest.raises(wsi_engine.UsageError, match=f"{next(iter(option))} .* is not a"):
        wsi_engine.run_many(slide, output=tmp_path, **option)
