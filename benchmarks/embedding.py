"""Embeddings and slide labels on real weights and real tissue: python -m benchmarks.embedding CHECK DATA WORK.

DATA is the folder of test data, and WORK a new folder. `agreement` and `attention` fetch models from the hub.
"""

import resource
import subprocess
import sys
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import tifffile
from PIL import Image

import wsi_engine

MPP, PIECE_PX = 1.0, 448


def command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "wsi_engine", *map(str, arguments)], check=True)


def write_slide(path: Path, pixels: object, mpp: float, **options: object) -> None:
    scale = {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "CENTIMETER"}
    tifffile.imwrite(path, pixels, tile=(256, 256), photometric="rgb", metadata=None, **scale, **options)


def agreement(data: Path, work: Path) -> None:
    """The lowest cosine between `embed`'s features and each library's own, on the same pixels."""
    import h5py
    import timm
    import torch
    import transformers

    pixels = np.asarray(Image.open(sorted(data.glob("bach/*/*"))[0]).convert("RGB"))

    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    dino = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()
    for name, tile_px, network in (
        ("timm/resnet18.a1_in1k", 224, resnet),
        ("facebook/dinov2-small", 256, lambda tiles: dino(tiles).pooler_output),
    ):
        write_slide(work / "a.tif", pixels[: 3 * tile_px, : 3 * tile_px], 0.5)
        command("embed", work / "a.tif", "--model", name, "--tile", tile_px, "-o", work / str(tile_px))
        with h5py.File(work / f"{tile_px}/a.h5") as file:
            corners, found = file["coords"][:], torch.from_numpy(file["features"][:])
        tiles = [Image.fromarray(pixels[y : y + tile_px, x : x + tile_px]) for x, y in corners]
        resized = np.stack([tile.resize((224, 224), Image.Resampling.BICUBIC) for tile in tiles])
        scaled = torch.tensor((resized / 255 - timm.data.IMAGENET_DEFAULT_MEAN) / timm.data.IMAGENET_DEFAULT_STD)
        with torch.no_grad():
            cosines = torch.cosine_similarity(found, network(scaled.float().permute(0, 3, 1, 2)))
        print(f"{name}, {len(tiles)} tiles of {tile_px} px: cosine from {cosines.min():.7f}")


def attention(data: Path, work: Path, others: tuple[str, ...] = ("normal",)) -> None:
    """Slides of nine pieces of BACH's photographs. In every second one, one piece is invasive carcinoma.

    New slides are cut from the last fifth of each class's photographs, which no training slide has a piece of.
    """
    table, rng, tumours = pd.read_csv(data / "bach/labels.csv"), np.random.default_rng(0), {}

    def piece(label: str, is_new: bool) -> np.ndarray:
        paths = sorted(table.path[table.label == label])
        path = rng.choice(paths[-len(paths) // 5 :] if is_new else paths[: -len(paths) // 5])
        picture = cv2.resize(np.asarray(Image.open(data / "bach" / path).convert("RGB")), None, None, 0.56, 0.56, 3)
        y, x = rng.integers(np.subtract(picture.shape[:2], PIECE_PX))
        return picture[y : y + PIECE_PX, x : x + PIECE_PX]

    for name, numbers in (("labels", range(40)), ("new", range(40, 56))):
        for number in numbers:
            labels = list(rng.choice(others, 9).tolist())
            if number % 2:
                labels[tumours.setdefault(number, rng.integers(9))] = "invasive"
            pieces = [piece(label, name == "new") for label in labels]
            write_slide(work / f"{number}.tif", np.vstack([np.hstack(pieces[at : at + 3]) for at in (0, 3, 6)]), MPP)
        rows = [f"{number}.tif,{'tumour' if number % 2 else 'normal'}\n" for number in numbers]
        (work / f"{name}.csv").write_text("".join(["path,label\n", *rows]))
    encoder = ["--encoder", "timm/resnet18.a1_in1k", "--tile-mpp", MPP, "--positive", "tumour"]
    command("train", "slide-labels", "--data", work / "labels.csv", *encoder, "-o", work / "model")
    right, hits, shares = 0, 0, []
    for result in wsi_engine.run_many(work / "new.csv", model=work / "model", output=work / "results"):
        number, tiles = int(result.slide.stem), result.tiles
        right += (result.label == "tumour") == number % 2
        if number % 2:
            inside = tiles["miny"] // PIECE_PX * 3 + tiles["minx"] // PIECE_PX == tumours[number]
            hits += inside[tiles["attention"].argmax()]
            shares.append(tiles["attention"][inside].sum() / len(tiles))
    print(f"{right} of 16 new slides right. The top tile is in the tumour on {hits} of 8.")
    print(f"The tumour has 11% of the area, and {np.mean(shares):.0%} of the attention.")


def memory(data: Path, work: Path) -> None:
    """The peak of `embed` on a million tiles of 16 px, with 512 features each: 2 GB of them."""
    import imagecodecs
    import onnx

    side_px = 16_384
    piece = np.asarray(Image.open(sorted(data.glob("bach/invasive/*"))[0]).convert("RGB"))[400:656, 600:856]
    tiles = iter([imagecodecs.jpeg8_encode(np.ascontiguousarray(piece))] * (side_px // 256) ** 2)
    write_slide(work / "a.tif", tiles, 0.5, shape=(side_px, side_px, 3), dtype="u1", compression="jpeg")
    graph = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 13]> g (float[n, 3, 16, 16] tiles) => (float[n, 512] features) '
        "{ rows = Flatten(tiles) features = Slice(rows, start, end, axis) }"
    )
    limits = {"start": 0, "end": 512, "axis": 1}
    graph.graph.initializer.extend(onnx.numpy_helper.from_array(np.array([at]), name) for name, at in limits.items())
    onnx.save(graph, work / "encoder.onnx")
    command("embed", work / "a.tif", "--model", work / "encoder.onnx", "--scaling", "0..1", "-o", work / "features")
    print(f"The largest process peaked at {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024:.0f} MiB.")


if __name__ == "__main__":
    check, data, work = sys.argv[1:]
    Path(work).mkdir(parents=True)
    checks = {"agreement": agreement, "attention": attention, "memory": memory}
    checks["attention-among-benign"] = partial(attention, others=("normal", "benign"))
    checks[check](Path(data), Path(work))
