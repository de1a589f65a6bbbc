import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from wsi_engine.errors import ModelError
from wsi_engine.model import CARD_FILE, Card, NetworkSpec, load_model
from wsi_engine.model.convert.export import export_model
from wsi_engine.model.networks import build_network, load_network

XCEPTION_TAPS = ["block8", "block9", "block10", "block11", "block12", "act3"]


def card(side=64):
    return Card(
        name="test",
        tile_width_px=side,
        tile_height_px=side,
        mpp=1,
        classes=("a", "b", "c", "d"),
        lesion_classes=("c", "d"),
        carcinoma_classes=("d",),
    )


def build(name, **arguments):
    torch.manual_seed(0)
    return build_network(NetworkSpec(name=name, arguments={"classes": 4, **arguments}))


def tiles(count, side):
    return torch.from_numpy(np.random.default_rng(1).integers(0, 200, (count, side, side, 3), np.uint8))


def parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    network = build("multilevel", architecture="test_convnext", hidden=[8], standardise_features=True).eval()
    return network, export_model(network, card(), tmp_path_factory.mktemp("model"), half_storage=True)


def test_the_multiscale_cnn_is_table_1_of_its_paper():
    network = build("multiscale-cnn").eval()
    assert parameters(network) == 243_716
    convolutions, dense = list(network.convolutions), [*network.dense[1:], network.head]
    layers = []
    for convolution, pool in zip(convolutions, (3, 2, 2, 3, 3), strict=True):
        layers += [convolution, nn.ReLU(), nn.MaxPool2d(pool)]
    batch = tiles(2, 512)
    pixels = batch.permute(0, 3, 1, 2).float()
    with torch.no_grad():
        expected = nn.Sequential(*layers, nn.Flatten(), *dense)((pixels - pixels.mean((2, 3), keepdim=True)) / 64)
        torch.testing.assert_close(network.classify(network.embed(batch)), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("sign", [1, -1])
def test_folding_batch_norm_changes_no_result(sign):
    network, batch = build("multiscale-cnn", batch_norm=True), tiles(2, 512)
    with torch.no_grad():
        network.train()(batch)
        network.norms[1].weight.mul_(sign * 1.5)
        folded = network.for_inference()
        torch.testing.assert_close(folded.embed(batch), network.eval().embed(batch), atol=1e-4, rtol=0)
    assert (parameters(folded) == 243_716) == (sign > 0)


def test_multilevel_xception_has_the_papers_size():
    network = build("multilevel", architecture="legacy_xception", taps=XCEPTION_TAPS)
    assert network.features == 5472
    assert round(parameters(network) / 1e6, 2) == 20.71


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("inception_v3", {}), ("test_vit", {"img_size": 96}), ("swin_tiny_patch4_window7_224", {"img_size": 96})],
)
def test_the_multilevel_head_fits_other_kinds_of_backbone(architecture, options):
    network = build("multilevel", architecture=architecture, options=options, taps=[0, 1]).eval()
    assert network(tiles(2, 96)).shape == (2, 4)


def test_a_plain_classifier_is_standardised_and_reordered():
    network = build("timm", architecture="test_resnet", mean=[0.5, 0.4, 0.3], std=[0.1, 0.2, 0.3], order=[2, 0, 3, 1])
    batch = tiles(2, 64)
    pixels = (batch / 255 - torch.tensor([0.5, 0.4, 0.3])) / torch.tensor([0.1, 0.2, 0.3])
    expected = network.eval().backbone(pixels.permute(0, 3, 1, 2)).softmax(1)[:, [2, 0, 3, 1]]
    torch.testing.assert_close(network(batch), expected)


@pytest.mark.parametrize("count", [1, 5])
def test_graph_and_loaded_network_agree_at_any_batch_size(exported, count):
    network, model = exported
    batch = tiles(count, 64)
    served = onnxruntime.InferenceSession(model.graph_path).run(None, {"tiles": batch.numpy()})[0]
    np.testing.assert_allclose(served, load_network(model)(batch), atol=1e-5)
    np.testing.assert_allclose(served, network(batch).detach(), atol=1e-3)  # 16-bit storage


def test_the_graph_is_small_casts_first_and_names_no_path(exported):
    network, model = exported
    assert model.graph_path.stat().st_size < 2.5 * parameters(network)
    assert [node.op_type for node in onnx.load(model.graph_path).graph.node if "tiles" in node.input] == ["Cast"]
    assert b"site-packages" not in model.graph_path.read_bytes()


def test_weights_that_are_not_finite_are_not_exported(tmp_path):
    network = build("timm", architecture="test_resnet")
    network.backbone.fc.bias.data[0] = torch.nan
    with pytest.raises(ModelError, match="finite"):
        export_model(network, card(), tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "hf-hub:timm/resnet18.a1_in1k"}, "architecture"),
        ({"architecture": "no_such_net"}, "no architecture"),
        ({"options": {"pretrained": True}}, "options"),
        ({"options": {"checkpoint_path": "weights.pkl"}}, "options"),
        ({"hidden": [9]}, "does not fit"),
        ({"hidden": [8, 8]}, "no weight named"),
    ],
)
def test_a_card_cannot_fetch_anything_or_leave_weights_random(exported, tmp_path, change, message):
    _, model = exported
    content = json.loads((model.folder / CARD_FILE).read_text())
    content["network"]["arguments"] |= change
    (tmp_path / CARD_FILE).write_text(json.dumps(content))
    (tmp_path / model.graph_path.name).write_bytes(model.graph_path.read_bytes())
    with pytest.raises(ModelError, match=message):
        load_network(load_model(tmp_path))
