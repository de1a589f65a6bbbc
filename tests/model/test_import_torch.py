import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torchvision import transforms

from tests.model.foreign import served, tiles
from tests.support import results
from tests.support.synthetic import picture, write_tiff
from wsi_engine.backends.onnx import OnnxBackend
from wsi_engine.errors import ModelError
from wsi_engine.model.convert.importer import import_model
from wsi_engine.model.networks import load_network

MEAN, STD = [0.7238, 0.5716, 0.6779], [0.112, 0.1459, 0.1089]
RESIZE = {"name": "Resize", "arguments": {"size": 64}}
SCALE = [{"name": "ToTensor"}, {"name": "Normalize", "arguments": {"mean": MEAN, "std": STD}}]
CONFIG = {
    "spec_version": "1.0",
    "architecture": "test_resnet",
    "num_classes": 2,
    "class_names": ["Tumor", "Other"],
    "patch_size_pixels": 100,
    "spacing_um_px": 2.0,
    "transform": [RESIZE, *SCALE],
}
ANSWERS = {"lesions": "Tumor", "carcinoma": "Tumor"}
FLAGS = ANSWERS | {"architecture": "test_resnet", "classes": "Tumor,Other", "mpp": 1, "tile": 100, "resize": 64}
FLAGS |= {"mean": MEAN, "std": STD}
PREPARE = transforms.Compose([transforms.Resize(64), transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


def network(outputs=2):
    torch.manual_seed(0)
    module = timm.create_model("test_resnet", num_classes=outputs, zero_init_last=False)
    with torch.no_grad():
        for _ in range(20):  # so that batch norm passes a signal on
            module(torch.randn(4, 3, 32, 32) * 2)
    return module.eval().requires_grad_(False)


def as_wsinfer_does(module, pixels):
    logits = module(torch.stack([PREPARE(Image.fromarray(tile)) for tile in pixels]))
    return (logits.softmax(dim=1) if logits.shape[1] > 1 else logits.sigmoid()).numpy()


def write_wsinfer(folder, module, *, weights=True, program=True, **changes):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    if weights:
        save_file(module.state_dict(), folder / "model.safetensors")
    if program:
        with warnings.catch_warnings(action="ignore"):
            torch.jit.trace(module, torch.zeros(1, 3, 64, 64)).save(folder / "torchscript_model.pt")
    return folder


@pytest.mark.parametrize("trust", [False, True])
def test_a_wsinfer_model_gives_wsinfers_probabilities_on_a_slide(tmp_path, trust):
    module = network()
    imported = import_model(write_wsinfer(tmp_path / "in", module), tmp_path / "out", ANSWERS, trust_torchscript=trust)
    assert ("TorchScript" in imported.checked_against) == trust
    pixels = picture(700, 600, ("normal", (30, 30, 650, 560)), ("invasive", (250, 180, 520, 430)))
    summary = results.run(write_tiff(tmp_path / "a.tif", pixels, mpp=(2, 2)), tmp_path / "out", tmp_path / "results")
    rows = results.tiles(summary)
    expected = as_wsinfer_does(module, [pixels[y : y + h, x : x + w] for x, y, w, h in rows[:, :4].astype(int)])
    assert summary.model.classes == ("Other", "Tumor")
    assert len(rows) > 30
    assert np.ptp(expected[:, 0]) > 0.1
    np.testing.assert_allclose(rows[:, [5, 4]], expected, atol=1e-4)


def test_a_wsinfer_model_with_one_output(tmp_path):
    module = network(1)
    source = write_wsinfer(tmp_path / "in", module, program=False, num_classes=1, class_names=["Tumor"])
    model = import_model(source, tmp_path / "out", ANSWERS).model
    pixels = tiles(100, 100)
    np.testing.assert_allclose(served(model, pixels, ["Tumor"]), as_wsinfer_does(module, pixels), atol=1e-4)


def test_a_checkpoint_with_one_output_is_a_regressor_only_if_that_is_said(tmp_path):
    module, pixels = network(1), tiles(100, 100)
    save_file(module.state_dict(), source := tmp_path / "a.safetensors")
    with pytest.raises(ModelError, match="--output values"):
        import_model(source, tmp_path / "out", FLAGS)
    flags = FLAGS | dict.fromkeys(["classes", *ANSWERS]) | {"output": "values", "values": "cells"}
    found = OnnxBackend(import_model(source, tmp_path / "out", flags).model).predict(list(pixels))
    np.testing.assert_allclose(found, module(torch.stack([PREPARE(Image.fromarray(t)) for t in pixels])), atol=1e-4)


def test_a_torchscript_segmenter_that_ends_in_a_sigmoid(tmp_path):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 1, 9), torch.nn.Sigmoid())
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(module, torch.zeros(1, 3, 64, 64)).save(source := tmp_path / "a.pt")
    flags = FLAGS | {"output": "map", "resize": None}
    with pytest.raises(ModelError, match="gives no logits"):
        import_model(source, tmp_path / "out", flags | {"scores": "logits"}, trust_torchscript=True)
    assert import_model(source, tmp_path / "out", flags, trust_torchscript=True).model.card.output_shape == (13, 13, 2)


@pytest.mark.parametrize("weights", [False, True])
def test_torchscript_is_never_loaded_unasked(tmp_path, monkeypatch, weights):
    source = write_wsinfer(tmp_path / "in", network(), weights=weights, architecture="preactresnet34")
    with monkeypatch.context() as patch:
        patch.setattr(torch.jit, "load", lambda *_, **__: pytest.fail("ran the program"))
        with pytest.raises(ModelError, match="--trust-torchscript"):
            import_model(source, tmp_path / "out", ANSWERS)
    assert import_model(source, tmp_path / "out", ANSWERS, trust_torchscript=True).difference < 1e-4


def test_a_checkpoint_that_holds_code_is_refused(tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    torch.save({"state_dict": network().state_dict(), "hook": Toucher()}, tmp_path / "a.pth")
    with pytest.raises(ModelError, match="could run code"):
        import_model(tmp_path / "a.pth", tmp_path / "out", FLAGS, trust_torchscript=True)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("prefix", ["", "module.", "net.model."])
def test_checkpoints_as_trainers_write_them(tmp_path, prefix):
    module = network()
    weights = {prefix + name: value for name, value in module.state_dict().items()}
    torch.save({"epoch": 3, "args": argparse.Namespace(lr=0.1), "state_dict": weights}, tmp_path / "best.pth.tar")
    model = import_model(tmp_path / "best.pth.tar", tmp_path / "out", FLAGS).model
    pixels = tiles(100, 100)
    np.testing.assert_allclose(served(model, pixels, ["Tumor", "Other"]), as_wsinfer_does(module, pixels), atol=1e-4)


def test_a_folder_that_timm_saved_is_served_by_pytorch_too(tmp_path):
    module = network(3)
    module.pretrained_cfg |= {"mean": MEAN, "std": STD, "input_size": (3, 64, 64)}
    names = ["Tumor", "fat", "stroma"]
    timm.models._hub.save_for_hf(module, tmp_path / "in", {"label_names": names}, safe_serialization=True)
    model = import_model(tmp_path / "in", tmp_path / "out", ANSWERS | {"mpp": 0.5, "tile": 64}).model
    pixels = tiles(64, 64)
    expected = as_wsinfer_does(module, pixels)
    np.testing.assert_allclose(served(model, pixels, names), expected, atol=1e-4)
    np.testing.assert_allclose(load_network(model)(torch.from_numpy(pixels)), expected[:, [1, 2, 0]], atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "test_vit"}, "does not fit timm's test_vit"),
        ({"architecture": "test_resnet", "num_classes": 3}, "num_classes is 3"),
        ({"num_classes": 3, "class_names": ["Tumor", "a", "b"]}, "2 output.* 3 class"),
        ({"architecture": "hf-hub:timm/resnet18"}, "architecture"),
        ({"transform": [*SCALE, RESIZE]}, "in this order"),
        ({"transform": [*SCALE, {"name": "Scale", "arguments": {}}]}, "Scale"),
        ({"transform": [{"name": "Resize", "arguments": {"size": 64, "interpolation": 3}}, *SCALE]}, "interpolation"),
        ({"spacing_um_px": 0}, "mpp"),
        ({"spec_version": "2.0"}, "spec_version"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        import_model(write_wsinfer(tmp_path / "in", network(), program=False, **changes), tmp_path / "out", ANSWERS)
