"""Folders as timm and transformers publish them, with small random networks."""

import json

import timm
import torch
import transformers
from safetensors.torch import save_file

MEAN, STD = (0.6, 0.4, 0.5), (0.2, 0.3, 0.25)
SMALL = {"depth": 1, "embed_dim": 32, "num_heads": 2}
TINY = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "patch_size": 16}


def shaken(module):
    """Fresh networks scale their blocks by next to nothing, which would hide a mistake in them."""
    for value in module.eval().requires_grad_(False).parameters():
        value.add_(torch.randn_like(value) * 0.1)
    return module


def save_timm(folder, architecture, stated, side_px=32, **unstated):
    module = shaken(timm.create_model(architecture, **stated, **unstated))
    folder.mkdir()
    about = {"input_size": [3, side_px, side_px], "fixed_input_size": "vit" in architecture, "mean": MEAN, "std": STD}
    config = {"architecture": architecture, "model_args": stated, "pretrained_cfg": about}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(module.state_dict(), folder / "model.safetensors")
    return module


def save_transformers(folder, kind, loader=transformers.AutoModel, **config):
    module = shaken(loader.from_config(transformers.AutoConfig.for_model(kind, **config)))
    module.save_pretrained(folder)
    steps = {"size": {"shortest_edge": 32}, "image_mean": MEAN, "image_std": STD, "resample": 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(steps))
    return module
