"""Compare an imported WSInfer model with WSInfer itself, tile by tile, through both command lines.

    python -m benchmarks.wsinfer_agreement SLIDE --wsinfer COMMAND [--mpp X] [--model FOLDER]

COMMAND starts WSInfer 0.6.1, which needs an environment of its own. Without --model, the model has the form of
WSInfer's breast-tumor-resnet34.tcga-brca: torchvision's ResNet-34, on tiles of 350 px that are resized to 224. Its
weights are ImageNet's, and its last layer is the first principal component of the slide's own tiles, so that the
probabilities spread from 0 to 1: saturated ones would agree whatever the pixels were.
"""

import argparse
import csv
import json
import shlex
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import openslide
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torchvision import transforms

MEAN, STD = [0.7238, 0.5716, 0.6779], [0.112, 0.1459, 0.1089]
TILE_PX, INPUT_PX = 350, 224
ENGINE = [sys.executable, "-m", "wsi_engine"]


def write_model(folder: Path, slide_path: Path, mpp: float | None) -> None:
    network = torchvision.models.resnet34().eval().requires_grad_(False)
    network.load_state_dict(timm.create_model("resnet34.tv_in1k", pretrained=True).state_dict())
    network.fc = torch.nn.Identity()
    steps = transforms.Compose([transforms.Resize(INPUT_PX), transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    with openslide.OpenSlide(slide_path) as slide:
        own_mpp = float(slide.properties[openslide.PROPERTY_NAME_MPP_X])
        side = round(TILE_PX * (mpp or own_mpp) / own_mpp)
        corners = np.random.default_rng(0).integers(0, np.array(slide.dimensions) - side, (200, 2)).tolist()
        tiles = [slide.read_region(corner, 0, (side, side)).convert("RGB") for corner in corners]
    features = network(torch.stack([steps(tile) for tile in tiles if np.mean(tile) < 200][:24]))
    centre = features.mean(dim=0)
    direction = torch.linalg.svd(features - centre, full_matrices=False).Vh[0]
    direction *= 1.5 / (features @ direction).std()
    network.fc = torch.nn.Linear(len(direction), 2).requires_grad_(False)
    network.fc.weight[:] = torch.stack([-direction, direction])
    network.fc.bias[:] = -network.fc.weight @ centre

    folder.mkdir()
    save_file(network.state_dict(), folder / "model.safetensors")
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(network).save(folder / "torchscript_model.pt")
    config = {
        "spec_version": "1.0",
        "architecture": "resnet34",
        "num_classes": 2,
        "class_names": ["Tumor", "Other"],
        "patch_size_pixels": TILE_PX,
        "spacing_um_px": mpp or own_mpp,
        "transform": [
            {"name": "Resize", "arguments": {"size": INPUT_PX}},
            {"name": "ToTensor"},
            {"name": "Normalize", "arguments": {"mean": MEAN, "std": STD}},
        ],
    }
    (folder / "config.json").write_text(json.dumps(config))


def read_tiles(table: Path, classes: list[str]) -> dict[tuple[int, ...], list[float]]:
    with table.open(newline="") as file:
        return {
            tuple(int(row[name]) for name in ("minx", "miny", "width", "height")): [
                float(row[f"prob_{name}"]) for name in classes
            ]
            for row in csv.DictReader(file)
        }


def call(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def compare(slide: Path, wsinfer: list[str], model: Path, work: Path) -> None:
    classes = json.loads((model / "config.json").read_text())["class_names"]
    (work / "slides").mkdir()
    (work / "slides" / slide.name).symlink_to(slide.resolve())
    files = ["--config", model / "config.json", "--model-path", model / "torchscript_model.pt"]
    call(*wsinfer, "run", "--wsi-dir", work / "slides", "--results-dir", work / "wsinfer", *files, "--num-workers", 1)
    theirs = read_tiles(work / "wsinfer" / "model-outputs-csv" / f"{slide.stem}.csv", classes)
    with openslide.OpenSlide(slide) as opened:
        width, height = opened.dimensions

    for route, flags in (("safetensors", []), ("torchscript", ["--trust-torchscript"])):
        answers = ["--lesions", classes[0], "--carcinoma", "none"]
        call(*ENGINE, "models", "import", model, "-o", work / route, *answers, *flags)
        summary = json.loads(
            call(*ENGINE, "run", slide, "--model", work / route, "-o", work / f"{route}-run", "--json")
        )
        ours = read_tiles(Path(summary["output"], "tiles.csv"), classes)
        # Past the slide's edge WSInfer sees black, and we see glass.
        shared = [box for box in theirs if box in ours and box[0] + box[2] <= width and box[1] + box[3] <= height]
        expected, found = (np.array([tiles[box] for box in shared]) for tiles in (theirs, ours))
        differences = np.abs(expected - found).max(axis=1)
        print(
            f"{route}: {len(shared)} tiles in common, of WSInfer's {len(theirs)} and our {len(ours)}; "
            f"{np.mean(expected.max(axis=1) < 0.9):.0%} with no probability over 0.9; "
            f"difference: largest {differences.max():.1e}, median {np.median(differences):.1e}; "
            f"same class {np.mean(expected.argmax(axis=1) == found.argmax(axis=1)):.1%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--wsinfer", type=shlex.split, required=True, metavar="COMMAND")
    parser.add_argument("--mpp", type=float, help="the scale of the model that is made (default: the slide's)")
    parser.add_argument("--model", type=Path, help="config.json, model.safetensors and torchscript_model.pt")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        if not arguments.model:
            write_model(work / "model", arguments.slide, arguments.mpp)
        compare(arguments.slide, arguments.wsinfer, arguments.model or work / "model", work)


if __name__ == "__main__":
    main()
