"""One slide, from the file to its outputs."""

import json
import math

import numpy as np
import openslide
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import wsi_engine
from tests.support.colour_model import write_colour_model
from tests.support.results import features, heatmap, outcome, run, tiles
from tests.support.synthetic import COLOURS, drop_tiles, glass, lesion_slide, picture, write_svs, write_tiff
from wsi_engine.geometry import windows
from wsi_engine.model import GRAPH_FILE, RegionLimits


@pytest.mark.parametrize("label", COLOURS)
def test_a_slide_takes_its_lesions_label(tmp_path, colour_model, label):
    summary = run(lesion_slide(tmp_path / "a.svs", label), colour_model, tmp_path / "out")
    assert (summary.status, summary.label, summary.scope, summary.needs_review) == ("ok", label, "slide", False)
    assert summary.carcinoma == (label in ("in_situ", "invasive"))
    assert summary.probabilities[label] > 0.95 and set(summary.votes.values()) == {label}
    assert sum(summary.area_mm2.values()) == pytest.approx(1.152 * 0.896, rel=0.05)
    assert [region.bounds_px for region in summary.regions] == [pytest.approx((512, 384, 896, 768), abs=1)] * (
        label != "normal"
    )


@pytest.mark.parametrize("overlap", [0, 0.5])
def test_a_small_invasive_focus_touching_a_large_benign_area_decides(tmp_path, colour_model, overlap):
    pixels = picture(2000, 1500, ("benign", (100, 100, 1536, 1400)), ("invasive", (1536, 512, 1792, 768)))
    summary = run(write_svs(tmp_path / "a.svs", pixels), colour_model, tmp_path / "out", overlap=overlap)
    assert summary.label == "invasive" and summary.area_mm2["benign"] > 20 * summary.area_mm2["invasive"]


@pytest.mark.parametrize("shade", [255, 243, 200])
def test_blank_glass_has_no_tissue_and_no_label(tmp_path, colour_model, shade):
    summary = run(write_svs(tmp_path / "a.svs", glass(1500, 900) * 0 + shade), colour_model, tmp_path / "out")
    assert (summary.status, summary.label, summary.tiles) == ("no_tissue", None, 0)
    assert np.isnan(heatmap(summary)).all()


def test_a_small_picture_is_one_region_with_its_last_tiles_moved_in(tmp_path, colour_model):
    pixels = picture(700, 460, ("benign", (0, 0, 700, 460)), ("invasive", (0, 0, 256, 256)))
    Image.fromarray(pixels).save(tmp_path / "field.png")
    summary = run(tmp_path / "field.png", colour_model, tmp_path / "out", mpp=1)
    assert (summary.scope, summary.label, summary.needs_review, summary.tiles) == ("image", "benign", True, 24)
    assert tiles(summary)[-1, :4].tolist() == [572, 332, 128, 128]


def test_a_picture_smaller_than_a_tile_is_padded_and_classified(tmp_path, colour_model):
    Image.fromarray(picture(90, 70, ("in_situ", (0, 0, 90, 70)))).save(tmp_path / "speck.png")
    summary = run(tmp_path / "speck.png", colour_model, tmp_path / "out", mpp=1)
    assert (summary.label, summary.tiles) == ("in_situ", 1)


def test_a_region_of_interest_limits_the_run_and_says_so(tmp_path, colour_model, slide):
    roi = tmp_path / "roi.geojson"
    roi.write_text(json.dumps(shapely.geometry.mapping(shapely.box(128, 128, 384, 1024))))
    summary = run(slide, colour_model, tmp_path / "out", roi=roi)
    assert (summary.scope, summary.label) == ("roi", "normal")
    assert summary.quality.tissue_mm2 == pytest.approx(0.256 * 0.896, rel=0.05)
    roi.write_text(json.dumps(shapely.geometry.mapping(shapely.box(5000, 5000, 6000, 6000))))
    assert "outside" in run(slide, colour_model, tmp_path / "out", roi=roi).error


@pytest.mark.parametrize("overlap", [0, 0.3])
def test_results_do_not_depend_on_blocks_or_workers(tmp_path, colour_model, monkeypatch, overlap):
    path = lesion_slide(tmp_path / "a.svs", mpp=0.83)
    options = {"overlap": overlap, "stain": "macenko"}
    expected = run(path, colour_model, tmp_path / "one", workers=1, **options)
    monkeypatch.setattr(windows, "_MIN_BLOCKS", 1)
    assert outcome(run(path, colour_model, tmp_path / "many", workers=5, **options)) == outcome(expected)


@settings(max_examples=20)
@given(
    size=st.tuples(st.integers(1100, 2600), st.integers(1100, 2600)),
    mpp=st.tuples(st.floats(0.45, 1.3), st.floats(0.45, 1.3)),
    tile=st.sampled_from([(128, 128), (96, 160)]),
    overlap=st.sampled_from([0, 0.25, 0.5]),
    origin=st.sampled_from([(0, 0), (384, 1024)]),
)
def test_a_marker_in_the_far_corner_lands_in_its_own_cell_in_every_output(
    tmp_path_factory, size, mpp, tile, overlap, origin
):
    folder = tmp_path_factory.mktemp("marker")
    limits = RegionLimits(min_area_mm2=0, min_confidence=0)
    model = write_colour_model(folder / "model", tile_width_px=tile[0], tile_height_px=tile[1], region_limits=limits)
    # The marker is all the tissue there is, so any drift would put its probabilities on glass.
    marker = shapely.box(size[0] - 150 / mpp[0], size[1] - 150 / mpp[1], size[0] - 20, size[1] - 20)
    box = np.array(marker.bounds).astype(int) + origin * 2
    canvas = picture(size[0] + origin[0], size[1] + origin[1], ("invasive", box))
    path = write_tiff(folder / "a.tif", canvas, mpp, downsamples=(1, 2), compression="jpeg")
    drop_tiles(path, 0, lambda x, y: x < origin[0] or y < origin[1])
    with openslide.OpenSlide(path) as slide:
        assert tuple(int(slide.properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy") == origin
    summary = run(path, model, folder / "out", overlap=overlap)

    centre = marker.centroid
    cell = tuple(
        int(at * scale // um) for at, scale, um in zip(centre.coords[0], mpp, summary.geometry.cell_um, strict=True)
    )
    cells = heatmap(summary)
    assert cells[3, cell[1], cell[0]] > 0.7 and np.isnan(cells[:, 0, 0]).all()
    assert cells.shape[:0:-1] == tuple(
        math.ceil(side * scale / um - 1e-6) for side, scale, um in zip(size, mpp, summary.geometry.cell_um, strict=True)
    )
    rows = tiles(summary)
    in_table = shapely.box(*(rows[:, :2] - origin).T, *(rows[:, :2] - origin + rows[:, 2:4]).T)
    drawn = [shapely.geometry.shape(feature["geometry"]) for feature in features(summary, "tiles.geojson")]
    assert shapely.equals(in_table, drawn).all() and shapely.union_all(drawn).contains(marker.buffer(-2))
    assert (rows[shapely.contains(in_table, centre), 7] > 0.7).all()
    region = shapely.geometry.shape(features(summary, "regions.geojson")[0]["geometry"])
    assert region.contains(centre) and region.within(marker.buffer(200 / min(mpp), join_style="mitre"))
    least, most = (shape.area * math.prod(mpp) / 1e6 for shape in (marker, marker.buffer(20 / min(mpp))))
    assert 0.9 * least < summary.quality.tissue_mm2 < most  # the mask has a margin of about one of its pixels


def test_a_misspelt_or_absurd_option_is_an_error(slide):
    with pytest.raises(TypeError, match="overlapp"):
        wsi_engine.run(slide, overlapp=0.5)
    for options in ({"overlap": 1}, {"mpp": 0}, {"mpp": math.nan}, {"stain": "eosin"}, {"workers": 0}, {"model": "x"}):
        with pytest.raises(wsi_engine.UsageError):
            wsi_engine.run(slide, **options)


def test_a_graph_that_does_not_fit_its_card_is_refused(tmp_path, colour_model, slide):
    other = write_colour_model(tmp_path / "other", tile_width_px=64)
    (other / GRAPH_FILE).write_bytes((colour_model / GRAPH_FILE).read_bytes())
    with pytest.raises(wsi_engine.UsageError, match="its card needs"):
        run(slide, other, tmp_path / "out")
