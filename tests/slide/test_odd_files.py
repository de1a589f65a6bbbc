"""The CMU slide, as other programs save it, gives that slide's area and heatmap on the command line."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely
import zarr

from tests.support.colour_model import write_colour_model
from tests.support.processes import wsi_engine
from tests.support.results import run

NAMES = """
12-bit-hot-pixel.tif bioformats-jpeg.ome.tif bioformats-jpeg2000.ome.tif black-fill.tif channels-blue-green-red.ome.tif
cmyk.tif dicom-focal-planes dicom-jpeg2000-ycbcr dicom-jpegls dicom-padded-levels dicom-ybr-full empty-edge-tile.svs
halved-with-stale-description.tif imagej-micrometer.tif jpegxr.czi label-wiped.svs leica-versa.scn padded.jpg
philips-sparse.tiff picture.jp2 scale-in-density.png scale-in-tags.svs slide.ome.zarr two-scenes.ome.tif
vips-jpeg2000.tif vips-page-a-colour.ome.tif ycbcr-tagged-rgb.svs zeiss-library.czi
"""
CMU = "CMU-1-Small-Region.svs"
CELL_UM = 48


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its heatmap shows which colour lies where."""
    return write_colour_model(tmp_path_factory.mktemp("model"), mpp=2, tile_width_px=24, tile_height_px=24)


@pytest.fixture(scope="module")
def results(data, model, tmp_path_factory):
    """The summaries of each file or series, by its name."""
    options = ["--model", model, "--default-mpp", 0.998, "-o", tmp_path_factory.mktemp("out"), "--json"]
    found = {}
    for summary in map(
        json.loads, wsi_engine("run", data / "slides" / CMU, data / "odd", *options).stdout.splitlines()
    ):
        path = Path(summary["slide"])
        found.setdefault((path.parent if path.suffix == ".dcm" else path).name, []).append(summary)
    return found


def smooth_heatmap(summary):
    """Blurred by a cell, since some files have the slide at another place, and so on another grid."""
    cells = zarr.open_group(Path(summary["output"], "heatmap.ome.zarr"), mode="r")["0"][
        1:
    ]  # glass counts as the first class
    fine = cv2.resize(np.nan_to_num(cells).transpose(1, 2, 0), None, fx=4, fy=4, interpolation=cv2.INTER_NEAREST)
    return cv2.GaussianBlur(np.pad(fine, [(16, 16), (16, 16), (0, 0)]), (0, 0), 4)


@pytest.mark.parametrize("name", NAMES.split())
def test_it_gives_the_result_of_the_original(results, name):
    found, (original,) = results[name][0], results[CMU]
    assert found["status"] == "ok" and "doubtful_scan" not in found["review_reasons"]
    assert (found["geometry"]["mpp_source"] == "default") == (name in ("padded.jpg", "picture.jp2"))
    expected = smooth_heatmap(original)
    if name == "black-fill.tif":  # it holds only the upper 1,048 um
        expected = expected[: 1048 * 4 // CELL_UM]
    else:
        assert found["quality"]["tissue_mm2"] == pytest.approx(original["quality"]["tissue_mm2"], rel=0.05)
    shown = np.pad(smooth_heatmap(found), [(8, 8), (8, 8), (0, 0)])
    # Swapping two classes gives 0.6.
    assert cv2.matchTemplate(shown, expected, cv2.TM_SQDIFF).min() / np.square(expected).sum() < 0.04


def test_no_other_file_is_among_them_but_outlines_and_one_that_is_not_supported(results):
    assert results.keys() - {CMU, *NAMES.split()} == {"asap.xml", "imagescope.xml", "ventana-left.bif"}
    assert "which is not supported. Convert it with Bio-Formats" in results["ventana-left.bif"][0]["error"]
    assert [(each["scope"], each["status"]) for each in results["two-scenes.ome.tif"]] == [("scene", "ok")] * 2
    assert "the sharpest was analysed" in results["dicom-focal-planes"][0]["quality"]["findings"][0]


@pytest.mark.parametrize("name", ["asap.xml", "imagescope.xml"])
def test_xml_outlines_give_the_result_of_the_same_in_geojson(data, model, tmp_path, name):
    (drawn := tmp_path / "a.geojson").write_text(shapely.to_geojson(shapely.box(600, 0, 1600, 1500)))
    found, expected = (
        run(data / "slides" / CMU, model, tmp_path / roi.suffix[1:], roi=roi) for roi in (data / "odd" / name, drawn)
    )
    assert (found.scope, found.area_mm2) == ("roi", expected.area_mm2)
