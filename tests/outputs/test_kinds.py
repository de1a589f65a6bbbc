"""What each kind of model gives, in every output."""

import json
import shutil

import h5py
import numpy as np
import pytest
import yaozarrs
from playwright.sync_api import expect

import wsi_engine
from tests.support.browser import browser, visit  # noqa: F401
from tests.support.by_hand import FEATURES, MAP, ORIGIN, VALUES, analyse, write
from tests.support.results import features, table
from wsi_engine import UsageError
from wsi_engine.analysis.heatmap import MAX_POOLED_TILES, Heatmap
from wsi_engine.cli.describe import describe
from wsi_engine.geometry.grid import Box, Frame, Grid
from wsi_engine.model import CARD_FILE, Card
from wsi_engine.outputs import features as features_file
from wsi_engine.outputs.pages.index import write_index
from wsi_engine.outputs.slides_csv import write_slides_csv

# ruff: noqa: F811 (imported fixtures)


def numbers(channels):
    """Counts from -20 in steps of 10, then tiny numbers; the last column is glass."""
    cells = np.full((3, 5, channels), np.nan)
    cells[:, :4] = np.arange(12).reshape(3, 4, 1) * 1e-9
    cells[:, :4, 0] = np.arange(12).reshape(3, 4) * 10 - 20
    return cells


@pytest.fixture(scope="module")
def values(tmp_path_factory):
    return write(analyse(VALUES, numbers(2)), tmp_path_factory.mktemp("values"))


def test_a_map_is_sharp_in_the_heatmap_and_pooled_in_tables(tmp_path):
    classes = np.zeros((42, 61), int)
    classes[10:34, 8:32] = 3
    cells = np.eye(4)[classes]
    cells[:, 58:] = np.nan
    result = write(analyse(MAP, cells), tmp_path)
    assert (result.label, result.area_mm2["invasive"]) == ("invasive", pytest.approx(0.36))
    np.testing.assert_array_equal(result.heatmap, cells)
    tiles = result.tiles
    assert len(tiles) == len(features(result.summary, "tiles.geojson")) == result.summary.tiles == 11 * 15
    assert tiles.dtype.names[4:] == tuple(f"prob_{name}" for name in MAP.classes)
    assert tiles[2 * 15 + 2].tolist() == (400 + ORIGIN[0], 400 + ORIGIN[1], 200, 200, 0.5, 0, 0, 0.5)
    assert tiles[-1]["prob_normal"] == 1  # half of it is glass, which has no say


def test_pooled_tiles_are_few_however_the_tissue_is_scattered():
    shares = np.zeros((1000, 1000), np.float32)
    shares[::4, ::4] = 1
    grid, cells = Grid.over(Frame(Box(0, 0, 25_000, 25_000), 1, 1, 1, 1), (25, 25)), np.argwhere(shares)
    pooled = Heatmap.of(grid, cells, np.ones((len(cells), 1), np.float32), shares).pooled()
    assert MAX_POOLED_TILES / 2 < len(pooled.tiles) <= MAX_POOLED_TILES < len(cells)


def test_values_give_a_heatmap_and_a_table_but_no_label(values):
    assert (values.status, values.label, values.carcinoma, values.probabilities) == ("ok", None, None, None)
    assert dict(values.values["cell_count"]) == {"mean": 35, "min": -20, "max": 90}
    np.testing.assert_allclose(values.heatmap, numbers(2), rtol=1e-6)
    np.testing.assert_allclose(values.tiles["value_width"], np.arange(12) * 1e-9, rtol=1e-6)
    assert features(values.summary, "tiles.geojson")[1]["properties"] == {
        "objectType": "tile",
        "measurements": {"value_cell_count": -10, "value_width": 1e-9},
    }
    yaozarrs.validate_zarr_store(str(values.output / "heatmap.ome.zarr"))
    channel = json.loads((values.output / "heatmap.ome.zarr/.zattrs").read_text())["omero"]["channels"][0]
    assert (channel["label"], channel["window"]["start"], channel["window"]["end"]) == ("cell_count", -20, 90)
    assert "  cell count: mean 35, from -20 to 90" in describe(values.summary)
    assert "mean 35" in values._repr_html_()
    with pytest.raises(UsageError, match="gives values"):
        _ = values.regions


def test_the_report_of_values_reads_them_out_and_claims_nothing(visit, values):
    page = visit(values.output / "report.html")
    expect(page.locator(".label")).to_contain_text("values only: no label")
    expect(page.locator("#ramp")).to_have_text("cell count: -2090")
    assert "probab" not in page.locator("body").inner_text().lower()
    size = page.locator("#viewer").bounding_box()
    page.locator("#viewer").hover(position={"x": size["width"] * 0.7, "y": size["height"] * 0.8})
    expect(page.locator("#readout")).to_have_text("cell count ≈ 90")
    page.get_by_role("radio", name="width").check()
    expect(page.locator("#ramp")).to_have_text("width: 01.1e-8")


def test_features_are_streamed_into_a_file_that_other_tools_read(monkeypatch, tmp_path):
    cells, sizes = numbers(6), []

    def read(tiles):
        sizes.append(len(tiles))
        return cells[tuple(tiles.T)]

    monkeypatch.setattr(features_file, "_NUMBERS_AT_ONCE", 30)
    result = write(analyse(FEATURES, cells, read=read), tmp_path)
    assert sizes == [5, 5, 2]
    assert set(result.summary.files) == {"features.h5", "quality.geojson", "report.html", "thumbnail.jpg"}
    np.testing.assert_allclose(result.features, cells[:, :4].reshape(12, 6), rtol=1e-6)
    assert result.coords.dtype == np.int64 and result.coords[6].tolist() == [400 + ORIGIN[0], 200 + ORIGIN[1]]
    with h5py.File(tmp_path / "features.h5") as file:
        assert dict(file["features"].attrs) == {"name": "case", "encoder": "test"}
        about = file["coords"].attrs
        assert (about["patch_size"], about["patch_size_level0"], about["overlap"]) == (100, 200, 0)
        assert (about["level0_magnification"], about["target_magnification"]) == (20, 10)
    assert describe(result.summary)[0] == "case.svs: features only: no label (whole slide)"
    assert "data:image/jpeg" in result._repr_html_()


@pytest.mark.parametrize("card", [MAP, VALUES, FEATURES], ids=lambda card: card.output)
@pytest.mark.parametrize("status", ["no_tissue", "incomplete"])
def test_every_kind_without_an_answer(tmp_path, card, status):
    cells = np.full((4, 4, card.channels), np.nan if status == "no_tissue" else 0.25)
    result = write(analyse(card, cells, findings=["it is cut short"] if status == "incomplete" else []), tmp_path)
    assert (result.status, result.label) == (status, None)
    write_slides_csv({tmp_path: result.summary}, tmp_path / "slides.csv")
    assert "mean_width" not in table(tmp_path)[0]


def test_listings_hold_every_kind(visit, tmp_path):
    values = write(analyse(VALUES, numbers(2)), tmp_path / "values")
    name = "a\r=1+1.svs"
    embedded = write(analyse(FEATURES, numbers(6), name=name), tmp_path / "embedded")
    summaries = {each.output: each.summary for each in (values, embedded)}
    write_slides_csv(summaries, tmp_path / "slides.csv")
    first, second = table(tmp_path)
    assert [first[name] for name in ("status", "label", "mean_cell_count", "max_cell_count")] == [
        "ok",
        "",
        "35.0",
        "90.0",
    ]
    assert (second["slide"], second["mean_cell_count"]) == (f"/slides/{name}", "")
    write_index(summaries, tmp_path / "index.html")
    page = visit(tmp_path / "index.html")
    expect(page.locator("td.result b")).to_have_text(["values only: no label", "features only: no label"])
    expect(page.locator("td.note").first).to_contain_text("cell count: mean 35")
    expect(visit(embedded.output / "report.html").locator(".verdict")).to_contain_text("6 features for each of 12")


@pytest.mark.parametrize("kind", [{"values": ("a", "b", "c", "d")}, {"features": 4}], ids=str)
def test_a_whole_run_without_classes(slide, colour_model, tmp_path, kind):
    model = shutil.copytree(colour_model, tmp_path / "model")
    card = Card(name="numbers", tile_width_px=128, tile_height_px=128, mpp=1, output=next(iter(kind)), **kind)
    (model / CARD_FILE).write_text(card.model_dump_json())
    result = wsi_engine.run(slide, model=model, output=tmp_path / "out")
    assert (result.status, result.label, result.score) == ("ok", None, None)
    if card.features:
        hot = result.coords[result.features[:, 3] > 0.5]
    else:
        hot = np.column_stack([result.tiles["minx"], result.tiles["miny"]])[result.tiles["value_d"] > 0.5]
    assert hot.tolist() == [[x, y] for y in (384, 512, 640) for x in (512, 640, 768)]
