"""Splits, tiles, the loss and the SVM, each on its own."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import shapely
import torch
from shapely.geometry import mapping

from wsi_engine.model.networks.multiscale import MultiscaleArguments, MultiscaleCnn
from wsi_engine.stain import StainFit
from wsi_training.data.augment import cut
from wsi_training.data.cells import Role, label_cells
from wsi_training.data.fields import Field
from wsi_training.data.labels import Example
from wsi_training.data.outlines import labelled_areas
from wsi_training.data.sampler import Batch, Sampler
from wsi_training.data.split import hold_out, make_folds
from wsi_training.fitting.losses import losses
from wsi_training.fitting.svm import add_svm
from wsi_training.recipe import Augmentation, Source, load_recipe

CARD = load_recipe("araujo")[0].card
SMALL = CARD.model_copy(update={"tile_width_px": 32, "tile_height_px": 32})
EXAMPLES = [
    Example(Path(f"{label}{number}"), label, frozenset([label]), f"{label}{number // 4}")
    for label, count in (("a", 80), ("b", 20), ("c", 4))
    for number in range(count)
]


def field(label, width=40, height=40):
    return Field(np.zeros((height, width, 3), np.uint8), 1, label, label, (240, 240, 240), StainFit())


@pytest.mark.parametrize("seed", range(5))
def test_a_share_of_each_label_is_held_out_but_never_all(seed):
    held = hold_out(EXAMPLES, 0.2, seed)
    assert Counter(example.label for example in EXAMPLES if example.group in held) == {"a": 16, "b": 4}
    assert not hold_out(EXAMPLES, 0, seed)


def test_folds_share_no_group_and_spread_each_label():
    folds = make_folds(EXAMPLES, 5, 0)
    assert sorted(group for fold in folds for group in fold) == sorted({example.group for example in EXAMPLES})
    for fold in folds:
        counts = Counter(example.label for example in EXAMPLES if example.group in fold)
        assert (counts["a"], counts["b"]) == (16, 4)


def test_an_image_of_araujos_gives_35_patches_in_eight_orientations():
    sampler = Sampler([(Source(), [field("normal", 2040, 1536)])], CARD, Augmentation(place="grid"))
    assert sampler.tiles_held == 35 * 8


def test_grid_patches_are_the_images_own_pixels():
    rng = np.random.default_rng(0)
    image = rng.integers(0, 255, (32, 60, 3), np.uint8)
    patches = [image[:, left : left + 32] for left in (0, 16, 28)]
    expected = {
        np.rot90(side, turn).tobytes() for patch in patches for side in (patch, patch[::-1]) for turn in range(4)
    }
    assert {cut(image, 32, 32, 1, Augmentation(place="grid"), rng).tobytes() for _ in range(400)} == expected


@pytest.mark.parametrize(("balance", "share"), [("classes", 0.5), ("none", 0.1)])
def test_balancing_draws_a_rare_class_as_often_as_a_common_one(balance, share):
    sampler = Sampler([(Source(balance=balance), [field("benign")] + [field("normal")] * 9)], SMALL, Augmentation())
    assert sampler.draw(500, [0]).allowed[:, 1].mean() == pytest.approx(share, abs=0.06)


def test_a_lesion_under_glass_is_normal():
    batch = Sampler([(Source(), [field("invasive")])], SMALL, Augmentation(glass=1)).draw(200, [0])
    visible = (batch.tiles == 0).mean(axis=(1, 2, 3))
    assert set(batch.weights[visible < 0.02]) == {0}
    assert set(batch.weights[visible > 0.6]) == {1}


def test_a_partial_label_is_satisfied_by_any_of_its_classes():
    logits = torch.tensor([[0.1, 0.1, 0.7, 0.1], [0.1, 0.1, 0.1, 0.7], [0.1, 0.1, 0.1, 0.7]]).log()
    batch = Batch(None, [], np.array([[False, False, True, True]] * 3), np.array([1, 1, 0], np.float32))
    np.testing.assert_allclose(losses(logits, batch), -np.log([0.8, 0.8, 0.1]), rtol=1e-5)


@pytest.mark.parametrize("count", [2, 4])
def test_the_svm_in_the_graph_is_scikit_learns(count):
    rng = np.random.default_rng(0)
    classes = np.arange(120) % count
    features = (rng.normal(0, 1, (120, 128)) + rng.normal(0, 0.4, (count, 128))[classes] + 3).astype(np.float32)
    cnn = MultiscaleCnn(MultiscaleArguments(classes=count))
    network, machine = add_svm(cnn, features[:90], classes[:90], [str(index // 10) for index in range(90)])
    unseen = torch.from_numpy(features[90:])
    scaled = (features[90:] - features[:90].mean(axis=0)) / np.sqrt(features[:90].var(axis=0).sum())
    margins = np.abs(machine.decision_function(scaled)).reshape(30, -1)
    np.testing.assert_allclose(network.head.margins(unseen).abs(), margins, atol=1e-4)
    np.testing.assert_array_equal(network.classify(unseen).argmax(dim=1), machine.predict(scaled))


def test_a_persons_outline_wins_over_the_engines_region(tmp_path):
    def feature(label, name, *box):
        properties = {"classification": {"name": label}, "name": name}
        return {"type": "Feature", "geometry": mapping(shapely.box(*box)), "properties": properties}

    features = [
        feature("invasive", "1: invasive", 0, 0, 10, 10),
        feature("in_situ", "2: in situ (below limits)", 20, 0, 30, 10),
        feature("benign", "3: invasive", 40, 0, 50, 10),  # reclassified, so it is the person's
        feature("normal", None, 5, 0, 60, 10),
    ]
    (tmp_path / "a.geojson").write_text(json.dumps(features))
    areas = labelled_areas(tmp_path / "a.geojson", SMALL)
    assert {label: area.area for label, area in areas.items()} == {
        "invasive": 50,
        "in_situ": 0,
        "benign": 100,
        "normal": 450,
    }


def test_nuclei_say_where_an_images_label_holds():
    pixels = np.full((200, 400, 3), (230, 160, 200), np.uint8)
    pixels[:, :200][np.random.default_rng(0).random((200, 200)) < 0.4] = (80, 50, 130)
    image = Field(pixels, 1, "invasive", "a", (240, 240, 240), StainFit())
    cells = label_cells(image, SMALL, exact=False)
    assert (cells.labels[:, :45] == 3).all() and (cells.roles[:, :45] == Role.LIKELY).all()
    assert (cells.labels[:, 70:] == 0).all() and (cells.roles[:, 70:] == Role.SURE).all()
    assert (label_cells(image, SMALL, exact=True).labels == 3).all()
