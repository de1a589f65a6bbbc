"""The rules that QuPath 0.7's readers impose, and the formats' own."""

import json
import math
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import shapely
import yaozarrs
from PIL import Image

import wsi_engine
from tests.support.results import features, heatmap, run
from tests.support.synthetic import COLOURS, picture, write_svs

PATCHES = [
    ("normal", (128, 128, 1408, 1152)),
    ("invasive", (256, 256, 640, 640)),
    ("normal", (384, 384, 512, 512)),  # a hole
    ("invasive", (640, 640, 768, 768)),  # touches at a corner
    ("in_situ", (1152, 896, 1280, 1024)),  # one cell
]


@pytest.fixture(scope="module")
def summary(tmp_path_factory, colour_model):
    folder = tmp_path_factory.mktemp("formats")
    path = write_svs(folder / "a.svs", picture(1700, 1300, *PATCHES))
    wsi_engine.tile(path, model=colour_model, output=folder / "out")
    return run(path, colour_model, folder / "out")


@pytest.mark.parametrize(
    ("name", "dtype", "channels", "pixel_um"),
    [("heatmap.ome.zarr", "<f4", list(COLOURS), 128), ("tiles.ome.zarr", "|u1", ["Red", "Green", "Blue"], 1)],
)
def test_a_store_is_ome_zarr_as_qupath_reads_it(summary, name, dtype, channels, pixel_um):
    store = Path(summary.output, name)
    yaozarrs.validate_zarr_store(str(store))
    attributes = json.loads((store / ".zattrs").read_text())
    (image,) = attributes["multiscales"]
    assert image["version"] == "0.4" and [axis["name"] for axis in image["axes"]] == ["c", "y", "x"]
    assert image["datasets"][0]["coordinateTransformations"][0]["scale"] == [1, pixel_um, pixel_um]
    assert [channel["label"] for channel in attributes["omero"]["channels"]] == channels
    arrays = sorted(store.rglob(".zarray"))
    assert [path.parent.name for path in arrays] == [level["path"] for level in image["datasets"]]
    for array in (json.loads(path.read_text()) for path in arrays):
        found = (array["zarr_format"], array["dimension_separator"], array["compressor"]["id"], array["dtype"])
        assert found == (2, "/", "blosc", dtype)
    pixels = ElementTree.parse(store / "OME/METADATA.ome.xml").find(".//{*}Pixels")
    assert float(pixels.get("PhysicalSizeX")) == float(pixels.get("PhysicalSizeY")) == pixel_um
    assert [int(pixels.get(f"Size{axis}")) for axis in "CYX"] == json.loads(arrays[0].read_text())["shape"]
    assert [channel.get("Name") for channel in pixels.iterfind("{*}Channel")] == channels
    colours = [int(channel.get("Color")) for channel in pixels.iterfind("{*}Channel")]
    assert all(-(2**31) <= colour < 2**31 and colour & 255 == 255 for colour in colours)
    assert dtype != "|u1" or colours == [-16776961, 16711935, 65535]


def test_the_heatmap_is_a_pyramid_with_nan_off_tissue(summary):
    cells, half = heatmap(summary), heatmap(summary, 1)
    assert (cells.shape, half.shape) == ((4, 11, 14), (4, 6, 7))
    assert np.isnan(cells[:, -1, -1]).all() and np.isnan(half[:, -1, -1]).all()
    assert half[:, 1, 1] == pytest.approx(cells[:, 2:4, 2:4].mean(axis=(1, 2)))
    assert cells[3, 2, 2] > 0.95 and cells[0, 3, 3] > 0.95


@pytest.mark.parametrize(("name", "kind"), [("tiles.geojson", "tile"), ("regions.geojson", "annotation")])
def test_geojson_is_as_qupath_imports_it(summary, name, kind):
    found = features(summary, name)
    assert len(found) == (summary.tiles if kind == "tile" else 2)
    for feature in found:
        properties, geometry = feature["properties"], feature["geometry"]
        assert properties["objectType"] == kind and len(properties["classification"]["color"]) == 3
        assert all(math.isfinite(value) for value in properties["measurements"].values())
        assert shapely.from_geojson(json.dumps(geometry)).is_valid  # which refuses an open ring


def test_regions_keep_their_holes_and_corners(summary):
    large, small = (shapely.geometry.shape(feature["geometry"]) for feature in features(summary, "regions.geojson"))
    expected = shapely.box(*PATCHES[1][1]) - shapely.box(*PATCHES[2][1]) | shapely.box(*PATCHES[3][1])
    assert (large ^ expected).area < 0.06 * expected.area
    assert small.bounds == pytest.approx(PATCHES[4][1], abs=5)
    assert [region.counts for region in summary.regions] == [True, False]


def test_the_table_has_wsinfers_columns(summary):
    header = Path(summary.output, "tiles.csv").read_text().splitlines()[0]
    assert header == "minx,miny,width,height,prob_normal,prob_benign,prob_in_situ,prob_invasive"


def test_the_overlay_tints_the_lesion_where_it_is(summary):
    with Image.open(Path(summary.output, "overlay.jpg")) as image:
        scale = image.width / 1700
        lesion, hole, glass = (image.getpixel((at * scale, at * scale)) for at in (320, 448, 60))
    assert lesion[0] > lesion[2] + 15  # purple tissue, now a dark orange
    assert hole[2] > 150 and min(glass) > 235
