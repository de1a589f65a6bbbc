"""The bundled weights themselves. `benchmarks/accuracy` measures them in full."""

import numpy as np
import pytest
import torch

import wsi_engine
from benchmarks.accuracy.scans import on_regions
from tests.support.synthetic import COLOURS, picture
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
    assert any("false carcinoma regions" in figure for figure in card.accuracy)


def test_adapting_starts_from_the_scale_of_breast():
    shared = {"tile_width_px", "tile_height_px", "mpp", "classes", "stain", "region_limits"}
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
    assert run(open_session(model.graph_path), tiles)[:, 0].min() > 0.8


def test_breast_finds_carcinoma_on_scans_of_a_patient_it_never_saw(data, tmp_path):
    model = load_model("breast")
    figures = on_regions(model, data, tmp_path)
    assert figures["A03 scanner regions: called carcinoma, of 3"] == 3
    assert figures["A03 scanner regions: tile AUC for carcinoma"] >= 0.92
    assert figures == pytest.approx({name: model.card.accuracy[name] for name in figures}, abs=0.02)
    assert wsi_engine.run(data / "regions/A01.svs", output=tmp_path).summary.carcinoma is False
