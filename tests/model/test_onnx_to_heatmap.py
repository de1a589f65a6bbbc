"""From an ONNX file, through the command line, to the files that QuPath reads."""

import json

import numpy as np
import onnx
import pytest
import zarr
from shapely.geometry import box, shape
from typer.testing import CliRunner

from tests.model.foreign import parse, write_segmenter
from tests.support.synthetic import picture, write_tiff
from wsi_engine.cli.app import app

TISSUE, LESION = (64, 32, 1216, 928), (328, 208, 808, 584)
"""Left, top, right and bottom in pixels of 1 um. The lesion's edges lie on those of cells, but inside tiles."""


@pytest.fixture(scope="module")
def pixels():
    return picture(1280, 960, ("normal", TISSUE), ("invasive", LESION))


def import_and_run(source, pixels, *flags):
    """The heatmap, its pixel size in um, and a reader of the GeoJSON files."""
    folder = source.parent
    slide = write_tiff(folder / "slide.tif", pixels)
    for command in (
        ["models", "import", source, "-o", folder / "model", "--mpp", "1", "--scaling", "0..1", *flags],
        ["run", slide, "--model", folder / "model", "-o", folder / "results"],
    ):
        assert CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False).exit_code == 0
    group = zarr.open_group(folder / "results/slide/heatmap.ome.zarr", mode="r")
    scale = group.attrs["multiscales"][0]["datasets"][0]["coordinateTransformations"][0]["scale"]
    return group["0"][:], scale[1:], lambda name: json.loads((folder / "results/slide" / name).read_text())["features"]


def means(values, side):
    return values.reshape(values.shape[0] // side, side, -1, side).mean(axis=(1, 3))


@pytest.mark.parametrize("form", [{"side": 128}, {"side": 138, "crop": 11, "last": True}], ids=["padded", "unpadded"])
def test_a_segmenter_outlines_the_lesion_to_the_cell(tmp_path, pixels, form):
    blue_over_red = np.array([[-100], [-10], [100]])  # positive only for the lesion's colour
    source = write_segmenter(tmp_path / "unet.onnx", classes=1, gain=blue_over_red, **form)
    flags = ["--output", "map", "--classes", "rest,tumour", "--lesions", "tumour", "--carcinoma", "tumour"]
    heatmap, cell_um, features = import_and_run(source, pixels, *flags)
    tumour = 1 / (1 + np.exp(-(pixels / 255 @ blue_over_red)[..., 0]))
    left, top, right, bottom = (side // 8 for side in TISSUE)
    assert cell_um == [8, 8]
    np.testing.assert_allclose(heatmap[1, top:bottom, left:right], means(tumour, 8)[top:bottom, left:right], atol=2e-3)

    (region,) = (each for each in features("regions.geojson") if each["properties"]["measurements"]["counts"])
    assert region["properties"]["classification"]["name"] == "tumour"
    assert shape(region["geometry"]).hausdorff_distance(box(*LESION)) < 8
    for tile in features("tiles.geojson"):
        square, found = shape(tile["geometry"]), tile["properties"]["measurements"]["prob_tumour"]
        if square.within(box(*TISSUE)):
            assert found == pytest.approx(
                square.intersection(box(*LESION)).area / square.area, abs=0.04
            )  # clefts are 3%


def test_a_regressor_gives_each_tile_its_own_values(tmp_path, pixels):
    gain = np.array([[1000, 0], [0, -50], [0, 0]], np.float32)
    body = "mean = ReduceMean<axes = [2, 3], keepdims = 0>(x) y = MatMul(mean, gain)"
    onnx.save(parse("(float[n, 3, 64, 64] x) => (float[n, 2] y)", body, gain=gain), tmp_path / "regressor.onnx")
    flags = ["--output", "values", "--values", "red,green"]
    heatmap, cell_um, features = import_and_run(tmp_path / "regressor.onnx", pixels, *flags)
    expected = np.stack([means(pixels / 255 @ column, 64) for column in gain.T])
    assert cell_um == [64, 64]
    np.testing.assert_allclose(heatmap[:, :, 1:19], expected[:, :, 1:19], rtol=1e-4)

    tiles = features("tiles.geojson")
    assert len(tiles) == np.isfinite(heatmap[0]).sum() >= 15 * 18
    for tile in tiles:
        left, top, _, _ = (int(side) // 64 for side in shape(tile["geometry"]).bounds)
        red, green = expected[:, top, left]
        assert tile["properties"]["measurements"] == pytest.approx({"value_red": red, "value_green": green}, rel=1e-4)
    assert json.loads((tmp_path / "results/slide/summary.json").read_text())["label"] is None
