"""Models to time that are not bundled."""

import tomllib
import warnings
from pathlib import Path

from benchmarks.measure import ENGINE, WORK, time_process

RECIPES = Path(__file__).parents[1] / "training" / "recipes"
SUPPORT_VECTORS = 5000
RESNET_MPP = 0.96


def random_model(name: str) -> Path:
    """`svm` or `xception`, with random weights, which change nothing of their speed."""
    folder = WORK / "models" / name
    if folder.exists():
        return folder
    import torch

    from wsi_engine.model import NetworkSpec, load_model
    from wsi_engine.model.convert.export import export_model
    from wsi_engine.model.networks import build_network

    hameed = tomllib.loads((RECIPES / "hameed.toml").read_text())
    network, arguments, (width_px, height_px, mpp) = {
        "svm": ("multiscale-svm", {"support_vectors": SUPPORT_VECTORS}, (512, 512, 0.42)),
        "xception": (
            "multilevel",
            {"architecture": "legacy_xception", **hameed["network"]["arguments"]},
            [hameed["card"][key] for key in ("tile_width_px", "tile_height_px", "mpp")],
        ),
    }[name]
    torch.manual_seed(0)
    bundled = load_model("multiscale-cnn").card
    changes = {"name": name, "tile_width_px": width_px, "tile_height_px": height_px, "mpp": mpp, "overlap": 0}
    card = bundled.model_copy(update=changes | {"stain": bundled.stain.using("none"), "accuracy": {}})
    export_model(build_network(NetworkSpec(name=network, arguments={"classes": 4, **arguments})), card, folder)
    return folder


def imported_resnet(paths: list[Path], image_mpp: float, folder: Path) -> Path:
    """ImageNet's ResNet-34 from the hub, with a last layer fitted to images in class folders, through `models import`.

    Its weights must be real: how many tiles 8 bits leave in doubt decides their speed.
    """
    import cv2
    import numpy as np
    import timm
    import torch
    from sklearn.linear_model import LogisticRegression

    zoom = image_mpp / RESNET_MPP
    classes = sorted({path.parent.name for path in paths})
    network = timm.create_model("resnet34.tv_in1k", pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(network.pretrained_cfg[key]) * 255 for key in ("mean", "std"))

    def features(path: Path) -> np.ndarray:
        image = cv2.resize(cv2.imread(path, cv2.IMREAD_COLOR_RGB), None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
        ends = (slice(224), slice(-224, None))
        corners = torch.from_numpy(np.stack([image[rows, columns] for rows in ends for columns in ends]))
        return network(((corners - mean) / std).permute(0, 3, 1, 2)).numpy()

    with torch.no_grad():
        rows = np.concatenate([features(path) for path in paths])
    head = LogisticRegression(max_iter=2000).fit(rows, np.repeat([path.parent.name for path in paths], 4))
    last = {"fc.weight": torch.tensor(head.coef_).float(), "fc.bias": torch.tensor(head.intercept_).float()}
    torch.save(network.state_dict() | last, weights := folder.with_suffix(".pt"))
    facts = ("--architecture", "resnet34", "--mpp", RESNET_MPP, "--tile", 224, "--scaling", "imagenet")
    names = ("--classes", ",".join(classes), "--lesions", classes[-1], "--carcinoma", "none")
    time_process(*ENGINE, "models", "import", weights, "-o", folder, *facts, *names)
    return folder


def in_8_bits(model: Path, paths: list[Path], image_mpp: float, folder: Path) -> Path:
    """Through `models quantize`, so only if it passes the check."""
    time_process(*ENGINE, "models", "quantize", model, *paths, "--mpp", image_mpp, "-o", folder)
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
