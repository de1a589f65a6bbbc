"""Importing segmenters, regressors, multi-label models and encoders."""

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from tests.model.foreign import ANSWERS, colour_weights, import_kind, tiles, weights, write_onnx, write_segmenter
from wsi_engine.backends.onnx import OnnxBackend
from wsi_engine.cli.app import app
from wsi_engine.errors import UsageError
from wsi_engine.model.agreement import largest_difference
from wsi_engine.model.convert.importer import import_model

PLAIN = {"mpp": 1, "scaling": "0..1"}
MAP = ANSWERS | {"output": "map"}


def blocks(values, side):
    count, height, width, channels = values.shape
    return values.reshape(count, height // side, side, width // side, side, channels).mean(axis=(2, 4))


def check_map(model, classes, stride):
    """Each cell inside the margin holds the mean probabilities of the pixels that lie under it."""
    card = model.card
    pixels, margin = tiles(*card.tile_px, count=2), card.margin_px
    inner = pixels[:, margin : card.tile_height_px - margin, margin : card.tile_width_px - margin] / 255
    odds = np.exp(blocks(inner, stride) @ colour_weights(classes))
    odds = np.concatenate([np.ones_like(odds), odds], axis=-1) if classes == 1 else odds[..., [1, 2, 0]]
    expected = blocks(odds / odds.sum(axis=-1, keepdims=True), card.cell_px // stride)
    found, cells = OnnxBackend(model).predict(list(pixels)), margin // card.cell_px
    np.testing.assert_allclose(
        found[:, cells:, cells:][:, : expected.shape[1], : expected.shape[2]], expected, atol=1e-5
    )
    np.testing.assert_allclose(found.sum(axis=-1), 1, atol=1e-5)


@pytest.mark.parametrize(
    ("form", "flags", "geometry"),
    [
        ({}, {}, (64, 8, 8)),
        ({"last": True, "opset": 11}, {}, (64, 8, 8)),
        ({"last": True, "ending": "Softmax"}, {}, (64, 8, 8)),
        ({"ending": "Softmax<axis = 1>", "batch": 1}, {}, (64, 8, 8)),
        ({"opset": 7}, {"mpp": 0.5}, (80, 16, 16)),
        ({"opset": 21}, {"cell": 1, "margin": 0}, (64, 1, 0)),
        ({"classes": 1}, {"classes": "tumour"}, (64, 8, 8)),
        ({"classes": 1, "ending": "Sigmoid", "last": True}, {"classes": "rest,tumour"}, (64, 8, 8)),
        ({"stride": 2}, {}, (64, 8, 8)),
        ({"crop": 16}, {}, (64, 8, 16)),
        ({"crop": 5}, {}, (64, 8, 8)),
        ({"crop": 6, "stride": 4, "side": 76}, {}, (80, 8, 8)),
        ({"stride": 14, "side": 112}, {}, (112, 14, 14)),
        ({"side": "h"}, {"tile": 33}, (40, 8, 8)),
    ],
    ids=str,
)
def test_a_segmenters_cells_lie_over_their_own_pixels(tmp_path, form, flags, geometry):
    model = import_model(write_segmenter(tmp_path / "a.onnx", **form), tmp_path / "out", MAP | flags).model
    assert (model.card.tile_width_px, model.card.cell_px, model.card.margin_px) == geometry
    check_map(model, form.get("classes", 3), form.get("stride", 1))
    onnx.checker.check_model(model.graph_path, full_check=True)


@pytest.mark.parametrize("seed", range(12))
def test_any_size_stride_crop_cell_and_margin(tmp_path, seed):
    rng = np.random.default_rng(seed)
    stride, crop = int(rng.choice([1, 2, 4])), int(rng.choice([0, 3, 8]))
    side = tuple(int(each) * stride + 2 * crop for each in rng.integers(40 // stride, 90 // stride, 2))
    source = write_segmenter(tmp_path / "a.onnx", side, stride=stride, crop=crop, last=seed % 2)
    flags = {"cell": stride * int(rng.integers(1, 4)), "margin": int(rng.integers(0, 12))}
    model = import_model(source, tmp_path / "out", MAP | flags).model
    assert model.card.margin_px >= max(flags["margin"] - stride, crop)
    check_map(model, 3, stride)


@pytest.mark.parametrize(
    ("form", "flags", "message"),
    [
        ({}, {"output": None}, "give --output map"),
        ({}, dict.fromkeys(ANSWERS) | PLAIN | {"output": "features"}, "export it with its pooling"),
        ({}, {"classes": "tumour,fat"}, "3 output.* 2 class"),
        ({"ending": "Sigmoid"}, {}, "several labels"),
        ({"ending": "ArgMax<axis = 1>"}, {}, "argmax"),
        ({"side": 48, "stride": 16}, {}, "either axis"),
        ({"stride": 2, "gain": np.zeros((3, 3))}, {"scores": "logits"}, "Give --stride"),
        ({"stride": 2}, {"stride": 4}, "larger than the tile"),
        ({"stride": 2}, {"cell": 3}, "multiple of the network's stride"),
        ({}, {"margin": 32}, "Lower --margin"),
        ({}, {"tile": 128, "resize": 64}, "--resize is for"),
    ],
)
def test_a_segmenter_that_is_unclear_is_refused(tmp_path, form, flags, message):
    with pytest.raises(UsageError, match=message):
        import_model(write_segmenter(tmp_path / "a.onnx", **form), tmp_path / "out", MAP | flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("form", "flags", "squashed"),
    [
        ({"outputs": 1, "gain": 500}, {"values": "cells"}, False),
        ({"outputs": 2, "gain": 500}, {"values": "cells,area"}, False),
        ({"outputs": 2, "ending": ["Sigmoid"]}, {"values": "a,b"}, True),
        ({"outputs": 2}, {"values": "a,b", "scores": "logits"}, True),
        ({"outputs": 40, "gain": 500}, {"output": "features"}, False),
    ],
)
def test_values_and_features_are_served_as_they_are(tmp_path, form, flags, squashed):
    source = write_onnx(tmp_path / "a.onnx", **form)
    model = import_model(source, tmp_path / "out", PLAIN | {"output": "values"} | flags).model
    linear = (tiles() / 255).transpose(0, 3, 1, 2).reshape(6, -1) @ weights(form["outputs"]) * form.get("gain", 1)
    expected = 1 / (1 + np.exp(-linear)) if squashed else linear
    np.testing.assert_allclose(OnnxBackend(model).predict(list(tiles())), expected, atol=1e-5 * np.abs(expected).max())


def test_a_sigmoid_is_not_applied_twice_to_values(tmp_path):
    flags = PLAIN | {"output": "values", "values": "a,b,c", "scores": "logits"}
    with pytest.raises(UsageError, match="gives no logits"):
        import_model(write_onnx(tmp_path / "a.onnx", ending=["Sigmoid"]), tmp_path / "out", flags)


def test_each_value_must_agree_on_its_own_scale(tmp_path):
    card, expected = import_kind("values", tmp_path / "out").card, np.array([[9000, 0.02, 0], [100, 0.01, 0]])
    assert largest_difference(card, expected + np.array([9, 0, 0]), expected) == pytest.approx(0.001)
    assert largest_difference(card, expected + np.array([0, 0.002, 0]), expected) == pytest.approx(0.1)
    assert largest_difference(card, expected * np.nan, expected) == 1


@pytest.mark.parametrize(
    ("kind", "words"), [("map", "each cell of 8 px (8 um)"), ("values", "a, b, c"), ("features", "embedding of 3")]
)
def test_each_kind_is_described_and_is_not_quantized(tmp_path, kind, words):
    folder = str(import_kind(kind, tmp_path / "out").folder)
    text = CliRunner().invoke(app, ["models", folder]).stdout
    assert words in text and ("regions count" in text) == (kind == "map")
    with pytest.raises(UsageError, match=f"its output is {kind}"):
        CliRunner().invoke(app, ["models", "quantize", folder, "a.tif", "-o", f"{folder}8"], catch_exceptions=False)
