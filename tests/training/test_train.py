import json
import shutil

import cv2
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from typer.testing import CliRunner

import wsi_engine
from tests.support.synthetic import lesion_slide, picture, write_svs
from wsi_engine.cli.app import app
from wsi_engine.errors import UsageError
from wsi_engine.model import load_model
from wsi_engine.model.networks import load_network
from wsi_engine.slide.fingerprint import fingerprint
from wsi_training.fitting import fit
from wsi_training.fitting.start import start_network
from wsi_training.recipe import NetworkRecipe, Recipe, bundled_recipes, load_recipe
from wsi_training.train import train

RECIPE = """
[card]
name = "colours"
tile_width_px = 32
tile_height_px = 32
mpp = 2
classes = ["normal", "benign", "in_situ", "invasive"]
lesion_classes = ["benign", "in_situ", "invasive"]
carcinoma_classes = ["in_situ", "invasive"]
licence = "Ours"

[network]
name = "multilevel"
backbone = "test_resnet"
weights = "random"
arguments = { hidden = [16], taps = [0, 1], standardise_features = true }

[augment]
glass = 0.1

[fit]
epochs = 4
tiles_per_epoch = 400
batch = 16
learning_rate = 0.01
"""


@pytest.fixture(scope="module")
def trained(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    (folder / "recipe.toml").write_text(RECIPE)
    call = ["train", folder / "recipe.toml", "--data", images / "list.csv", "-o", folder / "model"]
    result = CliRunner().invoke(app, list(map(str, call)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return folder / "model"


@pytest.fixture
def recipe(trained):
    return load_recipe(trained.parent / "recipe.toml")[0]


def changed(recipe, **tables):
    content = recipe.model_dump(exclude_unset=True)
    for name, table in tables.items():
        old = content.get(name, {})
        content[name] = table if isinstance(table, list) else (old[0] if name == "network" else old) | table
    return Recipe.model_validate(content)


def test_an_encoder_as_a_frozen_backbone(recipe, images, tmp_path):
    original = timm.create_model("test_resnet", num_classes=0).state_dict()
    (source := tmp_path / "encoder").mkdir()
    about = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.25] * 3}
    (source / "config.json").write_text(json.dumps({"architecture": "test_resnet", "pretrained_cfg": about}))
    safetensors.torch.save_file(original, source / "model.safetensors")
    network = [{"name": "encoder", "backbone": str(source), "frozen": True}]
    model = train(changed(recipe, network=network, fit={"epochs": 2}), tmp_path / "model", data=images / "list.csv")
    assert wsi_engine.run(lesion_slide(tmp_path / "a.svs"), model=model.folder, output=tmp_path).label == "invasive"
    for name, value in load_network(model).backbone.state_dict().items():
        assert torch.equal(value, original[name]), name
    known = [fingerprint([path]) in model.card.training_checksums for path in images.rglob("*.png")]
    assert 0.5 < np.mean(known) < 1  # the others were held out


def test_one_command_gives_a_model_that_labels_a_slide(trained, tmp_path):
    result = wsi_engine.run(lesion_slide(tmp_path / "slide.svs"), model=trained, output=tmp_path)
    assert result.label == "invasive"


def test_the_report_and_the_card_speak_of_held_out_groups_only(trained):
    evaluation = json.loads((trained / "evaluation.json").read_text())
    card = load_model(trained).card
    held = len(evaluation["images"])
    assert len({image["group"] for image in evaluation["images"]}) == 4
    assert card.training_data.startswith(f"{20 - held} images or slides in 8 groups")
    assert card.accuracy[f"source 1, {held} held-out examples in 4 groups: image accuracy"] == 1
    assert "t-SNE" in (trained / "report.html").read_text()


def test_an_interrupted_run_resumes_to_the_same_weights(trained, recipe, images, tmp_path, monkeypatch):
    learn, steps = fit.Fit._learn, []

    def interrupted(self, batch, rate):
        steps.append(rate)
        monkeypatch.setattr(fit, "_SAVE_EVERY_S", -1 if len(steps) == 30 else 1000)
        if len(steps) == 33:
            raise KeyboardInterrupt
        return learn(self, batch, rate)

    monkeypatch.setattr(fit.Fit, "_learn", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(recipe, tmp_path, data=images / "list.csv")
    resumed = train(recipe, tmp_path, data=images / "list.csv")
    assert len(steps) == 33 + 70
    assert resumed.sha256 == load_model(trained).sha256


def test_another_runs_model_is_not_overwritten(trained, recipe, images):
    before = load_model(trained).sha256
    with pytest.raises(UsageError, match="--restart"):
        train(changed(recipe, fit={"seed": 1}), trained, data=images / "list.csv")
    assert load_model(trained).sha256 == before


def test_running_again_keeps_an_edited_card_and_renews_the_report(trained, recipe, images, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "model")
    edited = (folder / "card.json").read_text().replace("Ours", "Edited")
    (folder / "card.json").write_text(edited)
    model = train(recipe, folder, data=images / "list.csv")
    assert [path.read_text() for path in folder.glob("card-*.json")] == [edited]
    assert json.loads((folder / "evaluation.json").read_text())["model_sha256"] == model.sha256


def test_a_model_is_adapted_only_at_its_own_scale(trained, recipe):
    with pytest.raises(UsageError, match="`mpp`"):
        start_network(NetworkRecipe(weights=str(trained)), recipe.card.model_copy(update={"mpp": 1}))


def test_bad_examples_are_all_named_before_training(recipe, images, tmp_path):
    copy = shutil.copytree(images, tmp_path / "images")
    with pytest.raises(UsageError, match="among the class folders"):
        train(recipe, copy / "model", data=copy)
    with pytest.raises(UsageError, match=r"20 of 20.*states no scale.*the column mpp"):
        train(recipe, tmp_path / "model", data=copy)
    for name in ("benign/1.png", "normal/3.png"):
        (copy / name).write_bytes(b"no picture")
    with pytest.raises(UsageError, match=r"2 of 20") as error:
        train(recipe, tmp_path / "model", data=copy, mpp=2)
    assert "1.png" in str(error.value) and "3.png" in str(error.value)
    assert not list(tmp_path.rglob("*.pt"))


def test_a_class_without_images_is_refused(recipe, images, tmp_path):
    copy = shutil.copytree(images, tmp_path / "images", ignore=shutil.ignore_patterns("benign"))
    with pytest.raises(UsageError, match="labelled benign"):
        train(recipe, tmp_path / "model", data=copy, mpp=2)


def test_a_model_is_adapted_to_annotated_slides_and_keeps_its_licence(trained, recipe, tmp_path):
    # This laboratory's benign looks like the first one's in situ, and the reverse.
    looks = {"Normal": "normal", "Benign": "in_situ", "In situ": "benign", "Invasive": "invasive"}
    boxes = [(left, 20, left + 280, 400) for left in range(20, 1200, 300)]
    slide = write_svs(tmp_path / "slide.svs", picture(1240, 420, *zip(looks.values(), boxes, strict=True)))
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [[[x0, y0], [x1, y0], [x1, y1], [x0, y1], [x0, y0]]]},
            "properties": {"classification": {"name": name}},
        }
        for name, (x0, y0, x1, y1) in zip(looks, boxes, strict=True)
    ]
    (tmp_path / "slide.geojson").write_text(json.dumps(features))
    (tmp_path / "slides.csv").write_text("path,annotations\nslide.svs,slide.geojson")
    content = recipe.model_dump(exclude={"card": {"licence"}}, exclude_unset=True)
    adapting = Recipe.model_validate(content | {"network": {"weights": str(trained), "frozen": True}})
    model = train(adapting, tmp_path / "model", data=tmp_path / "slides.csv")

    assert model.card.licence == "Ours"
    before, after = load_network(load_model(trained)), load_network(model)
    torch.testing.assert_close(after.backbone.state_dict(), before.backbone.state_dict())
    tile = torch.from_numpy(picture(32, 32, ("in_situ", (0, 0, 32, 32)))[None])
    assert (before(tile).argmax(), after(tile).argmax()) == (2, 1)
    assert wsi_engine.run(slide, model=model.folder, output=tmp_path / "results").label == "invasive"


def test_a_map_is_trained_from_images_and_a_mask_and_outlines_a_lesion(recipe, images, tmp_path):
    boxes = [(0, 0, 256, 192), (128, 0, 256, 192)]
    (data := tmp_path / "data").mkdir()
    write_svs(data / "slide.svs", picture(256, 192, *zip(("normal", "benign"), boxes, strict=True)), mpp=2)
    cv2.imwrite(str(data / "mask.png"), np.tile(np.arange(256) // 128, (192, 1)).astype(np.uint8))
    every_change = dict.fromkeys(("blood", "dirt", "tears", "folds", "scatter", "dark_nuclei", "contrast", "mix"), 0.03)
    mapping = changed(
        recipe,
        card={"output": "map", "tile_width_px": 128, "tile_height_px": 128, "cell_px": 4, "margin_px": 16},
        network={"name": "dense", "arguments": {"taps": [1, 2], "width": 16, "context_cells": 1}},
        data=[
            {"labels": str(images / "list.csv"), "exact": True},
            {"labels": "slide.svs", "annotations": "mask.png", "exact": True, "share": 0.2, "hold_out": 0},
        ],
        cells={"crop_px": 32},
        augment=every_change,
        fit={"average": 0.3},
        second_round={"epochs": 1, "learning_rate": 0.003, "foci": 0.3},
    )
    model = train(mapping, tmp_path / "model", data=data)
    assert [value for name, value in model.card.accuracy.items() if name.endswith("image accuracy")] == [1]

    pixels = picture(800, 800, ("normal", (20, 20, 780, 780)), ("invasive", (200, 300, 520, 500)))
    result = wsi_engine.run(write_svs(tmp_path / "new.svs", pixels, mpp=2), model=model.folder, output=tmp_path / "out")
    assert result.label == "invasive"
    assert result.regions[0].bounds_px == pytest.approx((200, 300, 520, 500), abs=8)

    cv2.imwrite(str(data / "mask.png"), np.full((192, 256), 7, np.uint8))
    with pytest.raises(UsageError, match=r"mask\.png: is not a mask of classes.*3 for invasive"):
        train(mapping, tmp_path / "other", data=data)


def test_an_ensemble_gives_its_members_mean_logits_times_the_odds(recipe, images, tmp_path):
    members = [recipe.network[0].model_dump() | {"frozen": frozen} for frozen in (False, ["conv1"])]
    pair = changed(recipe, network=members, fit={"epochs": 1}, finish={"odds": {"benign": 3}})
    model = train(pair, tmp_path, data=images / "list.csv")
    tile, logits = torch.from_numpy(picture(32, 32, ("normal", (0, 0, 20, 32)))[None]), []
    for checkpoint in model.folder.glob("checkpoints/*.pt"):
        member = start_network(recipe.network[0], recipe.card)
        member.load_state_dict(torch.load(checkpoint)["network"])
        logits.append(member.classify(member.embed(tile)))
    expected = ((logits[0] + logits[1]) / 2 + torch.tensor([1, 3, 1, 1]).log()).softmax(dim=1)
    torch.testing.assert_close(load_network(model)(tile), expected)


def test_weights_come_from_a_file_or_training_says_why_not(recipe, tmp_path):
    weights = timm.create_model("test_resnet").state_dict()
    safetensors.torch.save_file(weights, tmp_path / "whole.safetensors")
    torch.save({name: value for name, value in weights.items() if name != "conv1.0.weight"}, tmp_path / "part.pth")

    def start(**network):
        return start_network(changed(recipe, network=network).network[0], recipe.card)

    loaded = start(weights=str(tmp_path / "whole.safetensors")).backbone.state_dict()
    torch.testing.assert_close(loaded, {name: weights[name] for name in loaded})
    with pytest.raises(UsageError, match=r"does not fit.*conv1\.0\.weight"):
        start(weights=str(tmp_path / "part.pth"))
    with pytest.raises(UsageError, match=r"cannot be had.*--weights random"):
        start(weights=None, backbone="resnet200")  # timm has none for it


def test_cross_validated_xception_goes_from_random_weights_to_a_heatmap(images, tmp_path):
    short = changed(
        load_recipe("hameed")[0].overridden("random", 1),
        card={"tile_width_px": 96, "tile_height_px": 64, "mpp": 4},
        fit={"folds": 2, "batch": 4, "tiles_at_once": 2, "tiles_per_epoch": 4},
        data=[{"hold_out": 0}],
    )
    model = train(short, tmp_path / "model", data=images / "list.csv")
    assert len(list(model.folder.rglob("*.pt"))) == 3
    assert any("2-fold" in name for name in model.card.accuracy)
    result = wsi_engine.run(lesion_slide(tmp_path / "slide.svs"), model=model.folder, output=tmp_path)
    assert np.isclose(sum(result.summary.probabilities.values()), 1, atol=1e-4)
    assert next(tmp_path.rglob("heatmap.ome.zarr")).is_dir()


def test_araujos_cnn_and_svm_are_served_like_any_model(images, tmp_path):
    short = changed(
        load_recipe("araujo-svm")[0].overridden(None, 1),
        finish={"svm_tiles": 40},
        fit={"batch": 4, "tiles_per_epoch": 4},
        data=[{"hold_out": 0}],
    )
    model = train(short, tmp_path / "model", data=images, mpp=0.8)
    assert model.card.network.name == "multiscale-svm"
    result = wsi_engine.run(images / "invasive/0.png", model=model.folder, mpp=0.8, output=tmp_path)
    assert result.summary.status == "ok"


@pytest.mark.parametrize("name", bundled_recipes())
def test_our_recipes_load(name):
    assert load_recipe(name)[0].fit.epochs


def test_a_misspelt_key_is_an_error(tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE.replace("learning_rate", "learning_rat"))
    with pytest.raises(UsageError, match=r"fit\.learning_rat"):
        load_recipe(tmp_path / "recipe.toml")
