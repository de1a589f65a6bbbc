"""The bundled weights themselves. `benchmarks/accuracy` measures them in full."""

import numpy as np
import pytest
import tifffile
import torch

import wsi_engine
from benchmarks.accuracy.scans import on_regions
from tests.support.synthetic import COLOURS, picture, write_svs, write_tiff
from wsi_engine.geometry.resample import resize
from wsi_engine.model import bundled_names, load_model
from wsi_engine.model.folder import BUNDLED
from wsi_engine.model.networks import load_network
from wsi_engine.model.session import open_session, run
from wsi_training.recipe import load_recipe

NAMES = ["breast", "multiscale-cnn"]


def test_the_bundled_models_fit_in_25_mb():
    assert bundled_names() == NAMES
    assert sum(path.stat().st_size for path in BUNDLED.rglob("*")) <= 25_000_000


@pytest.mark.parametrize("name", NAMES)
def test_the_card_is_its_recipes_with_figures(name):
    card, made = load_model(name).card, {"network", "accuracy", "training_checksums"}
    assert card.model_dump(exclude=made) == load_recipe(name)[0].card.model_dump(exclude=made)
    assert card.training_checksums and card.known_failures and "Non-commercial" in card.licence
    assert any("Laid-out slides" in figure for figure in card.accuracy)


def test_adapting_starts_from_the_scale_of_breast():
    shared = {
        "output",
        "tile_width_px",
        "tile_height_px",
        "cell_px",
        "margin_px",
        "mpp",
        "classes",
        "stain",
        "region_limits",
    }
    assert load_recipe("adapt")[0].card.model_dump(include=shared) == load_model("breast").card.model_dump(
        include=shared
    )


@pytest.mark.parametrize("name", NAMES)
def test_pytorch_agrees_with_the_graph(name):
    model = load_model(name)
    side = model.card.tile_width_px
    tiles = np.stack([picture(side, side, (label, (0, 0, side, side - 40))) for label in COLOURS])
    expected = load_network(model)(torch.from_numpy(tiles))
    np.testing.assert_allclose(run(open_session(model.graph_path), tiles), expected, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_glass_of_any_shade_is_normal(name):
    model = load_model(name)
    shades = np.array([(255, 255, 255), (243, 243, 243), (225, 228, 225), (205, 200, 220)], np.uint8)
    tiles = np.tile(shades[:, None, None], (1, model.card.tile_height_px, model.card.tile_width_px, 1))
    assert run(open_session(model.graph_path), tiles)[..., 0].min() > 0.8


def test_breast_finds_carcinoma_on_scans_of_a_patient_it_never_saw(data, tmp_path):
    model = load_model("breast")
    figures = on_regions(model, data, tmp_path)
    assert figures["A03 scanner regions: share of the carcinoma found"] >= 0.92
    assert figures["A03 scanner regions: share of the other area called carcinoma"] <= 0.01
    assert figures == pytest.approx({name: model.card.accuracy[name] for name in figures}, abs=0.01)
    labels = [wsi_engine.load(tmp_path / "results" / name).label for name in ("A03_0", "A03_5", "A03_8")]
    assert labels == ["in_situ", "in_situ", "invasive"]


@pytest.mark.parametrize("name", ["frozen-1", "frozen-2", "lobular-core"])
def test_sections_of_invasive_carcinoma_are_invasive(data, tmp_path, name):
    assert wsi_engine.run(data / f"sections/{name}.svs", output=tmp_path).label == "invasive"


def region(data, name):
    """At 0.934 um/px."""
    return resize(tifffile.imread(data / f"regions/{name}.svs"), 2500, 2500)


@pytest.mark.parametrize(
    ("on_glass", "count", "diameter_um"), [(False, 0, 200), (False, 18, 200), (False, 12, 450), (True, 1, 650)]
)
def test_small_foci_are_not_cleared_and_stroma_alone_is(data, tmp_path, on_glass, count, diameter_um):
    strip = np.vstack([region(data, "A01")[1300:2200, :2160]] * 3)
    pixels = np.full((1440, 1440, 3), 226, np.uint8) if on_glass else np.hstack([strip, strip[:, ::-1]])
    radius = int(diameter_um / 0.934 / 2)
    disc = np.hypot(*np.mgrid[-radius:radius, -radius:radius]) <= radius
    focus = region(data, "A03_8")[1500 - radius : 1500 + radius, 1100 - radius : 1100 + radius]
    for row, column in (divmod(index, 6) for index in range(count)):
        pixels[200 + 900 * row :, 100 + 700 * column :][: 2 * radius, : 2 * radius][disc] = focus[disc]
    result = wsi_engine.run(write_svs(tmp_path / "a.svs", pixels, 0.934), output=tmp_path)
    if not count:
        assert (result.label, result.needs_review) == ("normal", False)
    else:
        assert result.carcinoma or (diameter_um == 200 and result.review_reasons == ("possible_carcinoma",))


def test_the_windows_of_breast_hardly_change_its_map(data, tmp_path):
    """The engine's windows, against one pass of PyTorch over all of the region."""
    model = load_model("breast")
    pixels = resize(region(data, "A03_8"), 1344, 1344)
    found = wsi_engine.run(write_tiff(tmp_path / "a.tif", pixels, (1.75, 1.75)), output=tmp_path).heatmap
    whole = load_network(model)(torch.from_numpy(pixels)[None])[0].numpy()
    difference = np.abs(found - whole)[8:-8, 8:-8].max(axis=2)
    assert np.nanmean(difference) < 0.02
