"""Encoders of timm and transformers, on random weights, against those libraries' own results."""

import json

import h5py
import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.model.foreign import tiles, write_onnx
from tests.model.pretrained import MEAN, SMALL, STD, TINY, save_timm, save_transformers
from tests.support.processes import in_this_process
from tests.support.synthetic import corrupt_tile, glass, lesion_slide, write_svs
from wsi_engine.backends import open_backend
from wsi_engine.errors import ModelError, UsageError
from wsi_engine.model.drawn import draw_tiles
from wsi_engine.model.encoders import conversion
from wsi_engine.model.encoders.cache import find_cached, load_encoder
from wsi_engine.model.encoders.origin import find_origin
from wsi_engine.model.known_encoders import KNOWN, find_known, same_encoder
from wsi_engine.model.networks.encoder import Encoder, transformers_config

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SWIGLU = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WSI_ENGINE_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)


def prepared(pixels, side_px, mean=MEAN, std=STD, method=Image.Resampling.BILINEAR):
    resized = np.stack([Image.fromarray(tile).resize((side_px, side_px), method) for tile in pixels])
    return torch.tensor((resized / 255 - mean) / std).float().permute(0, 3, 1, 2)


def assert_agree(found, expected):
    assert torch.cosine_similarity(torch.as_tensor(found), expected).min() >= 0.9999
    assert torch.cosine_similarity(expected[:1], expected[1:]).min() < 0.999  # or any tile's features would pass


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_converted_once_and_served_by_each_backend(tmp_path, monkeypatch, library):
    pixels, source = draw_tiles((48, 48), 2), tmp_path / "mine"
    if library == "timm":
        module = save_timm(source, "vit_tiny_patch16_224", SMALL | {"img_size": 32})
        expected = module.forward_head(module.forward_features(prepared(pixels, 32)), pre_logits=True)
    else:
        module = save_transformers(source, "dinov2", **TINY, image_size=80)
        expected = module(prepared(pixels, 32, method=Image.Resampling.BICUBIC)).pooler_output
    model = load_encoder(source, 48)
    assert (model.card.name, model.card.tile_px, model.card.mpp, model.card.features) == ("mine", (48, 48), 0.5, 32)
    for backend in ("onnx", "torch"):
        assert_agree(open_backend(model.reference, model.sha256, backend).backend.predict(pixels), expected)

    monkeypatch.setattr(conversion, "convert_encoder", lambda *_: 1 / 0)
    coarser = load_encoder(source, 48, 2)
    assert (coarser.card.mpp, coarser.graph_path.samefile(model.graph_path)) == (2, True)
    assert find_cached(model.graph_sha256).graph_sha256 == model.graph_sha256
    (source / "model.safetensors").write_bytes(b"other weights")
    with pytest.raises(ZeroDivisionError):
        load_encoder(source, 48)


def embedded(source, pixels):
    network = conversion.pretrained_encoder(find_origin(source), pixels[0].shape[0]).eval()
    return network.requires_grad_(False)(torch.from_numpy(np.stack(pixels)))


def test_other_families_and_their_classifiers(tmp_path):
    pixels, classifier = draw_tiles((32, 32), 2), transformers.AutoModelForImageClassification
    vit = save_transformers(tmp_path / "a", "vit", classifier, **TINY, intermediate_size=32, image_size=32).vit
    assert_agree(embedded(tmp_path / "a", pixels), vit(prepared(pixels, 32)).last_hidden_state[:, 0])
    pixels = draw_tiles((64, 64), 2)  # convolutional networks take a tile as it is
    resnet = save_transformers(tmp_path / "b", "resnet", classifier, hidden_sizes=[16, 32], depths=[1, 1]).resnet
    assert_agree(embedded(tmp_path / "b", pixels), resnet(prepared(pixels, 64)).pooler_output.flatten(1))
    resnet = save_timm(tmp_path / "c", "test_resnet", {})
    assert_agree(embedded(tmp_path / "c", pixels), resnet.forward_features(prepared(pixels, 64)).mean(dim=(2, 3)))


def test_short_names_bring_their_options_scaling_and_pooling(tmp_path):
    pixels, own = draw_tiles((224, 224), 0.5)[::4], {"init_values": 1e-5, "reg_tokens": 4, "mlp_ratio": 5.3375}
    module = save_timm(tmp_path / "Virchow2", "vit_huge_patch14_224", SMALL | {"global_pool": ""}, **own, **SWIGLU)
    tokens = module(prepared(pixels, 224, *IMAGENET))
    assert_agree(embedded(tmp_path / "Virchow2", pixels), torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], 1))
    module = save_transformers(tmp_path / "midnight", "dinov2", **TINY, use_swiglu_ffn=True)
    tokens = module(prepared(pixels, 224, 0.5, 0.5)).last_hidden_state
    assert_agree(embedded(tmp_path / "midnight", pixels), torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
    with pytest.raises(ModelError, match="gives 64 features, but midnight gives 3072"):
        load_encoder(tmp_path / "midnight")
    with pytest.raises(ModelError, match="does not fit its config"):  # without the short name's options
        load_encoder((tmp_path / "Virchow2").rename(tmp_path / "renamed"))
    assert find_known("MahmoodLab/UNI2-h").name == "uni2-h" and same_encoder("uni_v2", "uni2-h")
    assert not same_encoder("uni_v1", "uni2-h") and not same_encoder("a", "b")


def dinov2(width, layers, **more):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": width // 64}
    return {"model_type": "dinov2", **sizes, **more}


def of_timm(architecture, **options):
    return {"architecture": architecture, "model_args": options, "pretrained_cfg": {}}


PUBLISHED = {  # an architecture, and its millions of weights
    "phikon": ({"model_type": "vit"}, 86),
    "phikon-v2": (dinov2(1024, 24, patch_size=16), 303),
    "midnight": (dinov2(1536, 40, use_swiglu_ffn=True, image_size=518), 1136),
    "uni": (of_timm("vit_large_patch16_224"), 303),
    "uni2-h": (of_timm("vit_giant_patch14_224"), 681),
    "virchow": (of_timm("vit_huge_patch14_224"), 631),
    "virchow2": (of_timm("vit_huge_patch14_224"), 631),
    "h-optimus-0": (of_timm("vit_giant_patch14_reg4_dinov2"), 1135),
    "h-optimus-1": (of_timm("vit_giant_patch14_reg4_dinov2"), 1135),
    "h0-mini": (of_timm("vit_base_patch14_reg4_dinov2", mlp_ratio=5.33334, global_pool=""), 86),
    "prov-gigapath": (of_timm("vit_giant_patch14_dinov2", patch_size=16), 1135),
    "lunit-vits": (of_timm("vit_small_patch16_224"), 22),
    "kaiko-vits16": (of_timm("vit_small_patch16_224"), 22),
    "kaiko-vitb16": (of_timm("vit_base_patch16_224"), 86),
}


@pytest.mark.parametrize("known", KNOWN, ids=lambda known: known.name)
def test_each_short_name_builds_a_network_of_the_published_size(tmp_path, known):
    config, millions = PUBLISHED[known.name]
    (folder := tmp_path / known.repository).mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        network = Encoder(conversion.encoder_arguments(find_origin(folder), None))
    assert network.features == known.features
    assert round(sum(value.numel() for value in network.parameters()) / 1e6) == millions


def test_no_code_runs_and_no_weight_stays_random(tmp_path):
    save_transformers(source := tmp_path / "mine", "dinov2", **TINY)
    config = json.loads((source / "config.json").read_text())
    kernels = {"_attn_implementation_internal": "lab/code", "attn_implementation": "lab/code"}
    assert "lab/code" not in str(transformers_config(config | kernels)[1])
    weights = load_file(source / "model.safetensors")
    save_file({name: value for name, value in weights.items() if "cls_token" not in name}, source / "model.safetensors")
    for change, words in (({}, "no embeddings.cls_token"), ({"auto_map": {}}, "never run"), ({"model_type": "x"}, "x")):
        (source / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(ModelError, match=words):
            load_encoder(source)
    assert not list((tmp_path / "cache").glob("encoders/*/"))


def test_wrong_calls(colour_model, tmp_path):
    graph = write_onnx(tmp_path / "a.onnx")
    for arguments, words in (
        (["phikon-v9"], "no such encoder.*phikon-v2"),
        ([colour_model], "gives classes, not features"),
        ([graph], "--scaling"),
        ([tmp_path / "gone.onnx"], "No such file"),
        (["uni", 5], "--tile"),
        (["uni", None, float("nan")], "--tile-mpp"),
    ):
        with pytest.raises(UsageError, match=words):
            load_encoder(*arguments)
    model = load_encoder(graph, scaling="0..1")
    assert open_backend(model.reference, model.sha256, "onnx").backend.predict(list(tiles())).shape == (6, 3)


def test_embed_keeps_a_flat_folder_of_the_slides_that_were_read_whole(tmp_path):
    slides, output = tmp_path / "slides", tmp_path / "features"
    slides.mkdir()
    output.mkdir()
    (output / "a.h5").write_text("another program's")
    lesion_slide(slides / "a.svs"), lesion_slide(slides / "b.svs"), write_svs(slides / "c.svs", glass(900, 900))
    command = ["embed", slides, "--model", write_onnx(tmp_path / "net.onnx"), "--scaling", "0..1", "-o", output]
    command += ["--tile", 32, "--tile-mpp", 4]
    assert in_this_process(*command) == 0
    assert sorted(path.name for path in output.glob("*.h5")) == ["a.h5", "b.h5"]
    assert next((output / "changed").iterdir()).read_text() == "another program's"
    with h5py.File(output / "a.h5") as file:
        about = file["coords"].attrs
        assert (about["patch_size"], about["patch_size_level0"], about["target_magnification"]) == (32, 128, 2.5)
        assert file["features"].shape == (len(file["coords"]), 3) and file["features"].attrs["encoder"] == "net"

    corrupt_tile(slides / "b.svs", 1, 100, 100)
    assert in_this_process(*command) == 1
    assert [path.name for path in output.glob("*.h5")] == ["a.h5"]
