"""Models to time that are not bundled. Their weights are random, which changes nothing of their speed."""

import shutil
import tomllib
import warnings
from pathlib import Path

from benchmarks.measure import WORK

RECIPES = Path(__file__).parents[1] / "training" / "recipes"
SUPPORT_VECTORS = 5000


def random_model(name: str) -> Path:
    """`svm`, `xception` or `resnet34`."""
    folder = WORK / "models" / name
    if folder.exists():
        return folder
    import torch

    from wsi_engine.model import NetworkSpec, load_model
    from wsi_engine.model.networks import build_network
    from wsi_engine.model.networks.export import export_model

    hameed = tomllib.loads((RECIPES / "hameed.toml").read_text())
    network, arguments, (width_px, height_px, mpp) = {
        "svm": ("multiscale-svm", {"support_vectors": SUPPORT_VECTORS}, (512, 512, 0.42)),
        "xception": (
            "multilevel",
            {"architecture": "legacy_xception", **hameed["network"]["arguments"]},
            [hameed["card"][key] for key in ("tile_width_px", "tile_height_px", "mpp")],
        ),
        "resnet34": ("timm", {"architecture": "resnet34"}, (224, 224, 0.96)),
    }[name]
    torch.manual_seed(0)
    bundled = load_model("multiscale-cnn").card
    changes = {"name": name, "tile_width_px": width_px, "tile_height_px": height_px, "mpp": mpp, "overlap": 0}
    card = bundled.model_copy(update=changes | {"stain": bundled.stain.using("none"), "accuracy": {}})
    export_model(build_network(NetworkSpec(name=network, arguments={"classes": 4, **arguments})), card, folder)
    return folder


def in_8_bits(model: Path, slide: Path) -> Path:
    """The graph that `models quantize` would serve. That command refuses random weights, which give one class only."""
    folder = model.with_name(f"{model.name}-8-bit")
    if not folder.exists():
        from wsi_engine.model import GRAPH_FILE
        from wsi_engine.model.int8_graph import write_int8_graph
        from wsi_engine.options import Options
        from wsi_engine.pipeline.engine import Engine
        from wsi_engine.pipeline.sampling import draw_places, read_places
        from wsi_engine.slide.sources import find_sources

        with Engine(Options(model=model)) as engine:
            tiles = list(read_places(draw_places(engine, find_sources([slide]), 16)))
        write_int8_graph(model / GRAPH_FILE, tiles, shutil.copytree(model, folder) / GRAPH_FILE)
    return folder


def torchscript(model_name: object) -> Path:
    """The same network as the peers take it: ImageNet-normalised tiles in, channels first; logits out."""
    import torch

    from wsi_engine.model import load_model
    from wsi_engine.model.networks import load_network

    model = load_model(str(model_name))

    class ForPeers(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = load_network(model)
            self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1) * 255)
            self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1) * 255)

        def forward(self, tiles: torch.Tensor) -> torch.Tensor:
            pixels = torch.addcmul(self.mean, tiles, self.std).permute(0, 2, 3, 1)
            return self.network.classify(self.network.embed(pixels))

    path = WORK / "models" / f"{model.sha256[:12]}.ts.pt"
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(ForPeers().eval(), torch.zeros(2, 3, model.card.tile_height_px, model.card.tile_width_px)).save(
            path
        )
    return path
