"""How a model does on scanner regions, glass and laid-out slides: `python -m benchmarks.accuracy.scans MODEL DATA`.

The slides are laid out from the images in the model's own `evaluation.json`, so that must be the
one that training wrote.
"""

import argparse
import csv
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
import tifffile
from sklearn.metrics import roc_auc_score

import wsi_engine
from wsi_engine.model import Model, load_model
from wsi_engine.model.folder import write_card
from wsi_engine.summary import RegionSummary, Summary
from wsi_training.evaluation.report import JSON_FILE

REGIONS = ("A03_0", "A03_5", "A03_8")
BACH_MPP = 0.56
FIELD_MM2 = 0.86 * 0.645
SLIDES = 5
FIELDS_A_SIDE = 6
FOCUS_MM2 = 2
_IGNORE = 255
_GLASS_ROWS = 1400
"""The top of the region A01 is bare glass. Training reads none of it."""

Figures = dict[str, float]


def on_regions(model: Model, data: Path, scratch: Path) -> Figures:
    """A tile is carcinoma if most of it is outlined as such. Tiles mostly marked `ignore` are left out."""
    shares, scores, called = [], [], 0
    for name in REGIONS:
        result = wsi_engine.run(data / f"regions/{name}.svs", model=model.folder, output=scratch)
        mask = cv2.imread(str(data / f"regions/{name}.mask.png"), cv2.IMREAD_GRAYSCALE)
        called += bool(result.summary.carcinoma)
        _list(name, result.summary, model)
        for tile, score in _tiles(result, model):
            left, top, width, height = (int(tile[key]) for key in ("minx", "miny", "width", "height"))
            under = mask[top : top + height, left : left + width]
            if np.mean(under == _IGNORE) <= 0.5:
                shares.append(np.mean(under[under != _IGNORE] >= 2))
                scores.append(score)
    shares, scores = np.array(shares), np.array(scores)
    clear = (shares > 0.5) | (shares == 0)
    return {
        "A03 scanner regions: tile AUC for carcinoma": roc_auc_score(shares > 0.5, scores),
        "A03 scanner regions: tile AUC without tiles partly outlined": roc_auc_score(
            shares[clear] > 0.5, scores[clear]
        ),
        "A03 scanner regions: called carcinoma, of 3": called,
    }


def on_glass(model: Model, data: Path) -> Figures:
    """The network itself, since the tissue mask would keep it from seeing any."""
    import openslide

    from wsi_engine.backends import open_backend
    from wsi_engine.geometry.resample import resize

    card = model.card
    with openslide.OpenSlide(data / "regions/A01.svs") as slide:
        side = round(card.tile_width_px * card.mpp / float(slide.properties["openslide.mpp-x"]))
        corners = [(x, y) for y in range(0, _GLASS_ROWS - side, side // 2) for x in range(0, 5000 - side, side)]
        windows = [np.array(slide.read_region(corner, 0, (side, side)).convert("RGB")) for corner in corners]
    tiles = [resize(window, card.tile_width_px, card.tile_height_px) for window in windows]
    probabilities = open_backend(str(model.folder), model.sha256, "onnx").backend.predict(tiles)
    return {
        "Glass of the scan A01, beside the part trained on: highest probability of carcinoma": probabilities[
            :, card.first_carcinoma :
        ]
        .sum(axis=1)
        .max()
    }


def on_laid_out_slides(model: Model, scratch: Path) -> Figures:
    """Each slide has the fields in another order, mirrored at random, and at another offset from the tiles."""
    images = json.loads((model.folder / JSON_FILE).read_text())["images"]
    normal, invasive = ([each["path"] for each in images if each["truth"] == name] for name in ("normal", "invasive"))
    false, labels, tissue_mm2, found = [], [], 0, 0
    for seed in range(SLIDES):
        rng = np.random.default_rng(seed)
        pixels = _lay_out(normal, FIELDS_A_SIDE, rng)[rng.integers(600) :, rng.integers(600) :]
        summary = _run(pixels, scratch / f"normal-{seed}.tif", model)
        false += _carcinoma(summary, model)
        labels.append(summary.label)
        tissue_mm2 += summary.quality.tissue_mm2

        focus = _lay_out(invasive, 2, rng)
        focus = focus[:, : round(FOCUS_MM2 * 1e6 / BACH_MPP**2 / len(focus))]
        top, left = rng.integers(1000, 3000, 2)
        pixels[top : top + focus.shape[0], left : left + focus.shape[1]] = focus
        summary = _run(pixels, scratch / f"focus-{seed}.tif", model)
        x, y = left + focus.shape[1] / 2, top + focus.shape[0] / 2
        boxes = [region.bounds_px for region in _carcinoma(summary, model) if region.counts]
        found += any(
            abs(x0 + x1 - 2 * x) < focus.shape[1] and abs(y0 + y1 - 2 * y) < len(focus) for x0, y0, x1, y1 in boxes
        )
    what = (
        f"Laid-out slides ({SLIDES}, of {tissue_mm2 / 100:.2f} cm2, repeating {len(normal)} unseen normal images of "
        f"{len(normal) * FIELD_MM2 / 100:.2f} cm2; the region limits were chosen on them)"
    )
    return {
        f"{what}: false carcinoma regions a cm2": sum(region.counts for region in false) / tissue_mm2 * 100,
        f"{what}: the same, with those under the limits": len(false) / tissue_mm2 * 100,
        f"{what}: largest false carcinoma region, mm2": max((region.area_mm2 for region in false), default=0),
        f"{what}: called carcinoma": sum(label in model.card.carcinoma_classes for label in labels),
        f"{what}: called normal": labels.count("normal"),
        f"{what}: {FOCUS_MM2} mm2 invasive foci found, one put into each": found,
    }


def alone_and_inside(model: Model, scratch: Path) -> Figures:
    """The very same tiles, with a stain fit on their own field and on a slide of 16 fields of all classes."""
    images = [each["path"] for each in json.loads((model.folder / JSON_FILE).read_text())["images"]]
    side = round(model.card.tile_width_px * model.card.mpp / BACH_MPP)
    fields = [cv2.imread(path, cv2.IMREAD_COLOR_RGB) for path in np.random.default_rng(0).choice(images, 16, False)]
    fields = [field[: field.shape[0] // side * side, : field.shape[1] // side * side] for field in fields]

    def scores(pixels: np.ndarray, name: str, top: int = 0) -> dict[tuple[int, int], float]:
        tifffile.imwrite(scratch / name, pixels, tile=(256, 256))
        result = wsi_engine.run(scratch / name, model=model.folder, mpp=BACH_MPP, output=scratch)
        return {(int(tile["minx"]), int(tile["miny"]) + top): score for tile, score in _tiles(result, model)}

    inside, pairs = scores(np.vstack(fields), "together.tif"), []
    for number, field in enumerate(fields):
        alone = scores(field, f"alone-{number}.tif", number * len(field))
        pairs += [(score, inside[place]) for place, score in alone.items() if place in inside]
    return {
        "Fields alone and inside a slide: mean change in a tile's probability of carcinoma": np.abs(
            np.diff(pairs)
        ).mean()
    }


def _lay_out(paths: Sequence[str], side: int, rng: np.random.Generator) -> np.ndarray:
    fields = [cv2.imread(path, cv2.IMREAD_COLOR_RGB) for path in np.resize(rng.permutation(paths), side * side)]
    fields = [field[:: rng.choice([-1, 1]), :: rng.choice([-1, 1])] for field in fields]
    return np.vstack([np.hstack(fields[row * side : (row + 1) * side]) for row in range(side)])


def _run(pixels: np.ndarray, path: Path, model: Model) -> Summary:
    on_glass = np.pad(pixels, ((700, 700), (700, 700), (0, 0)), constant_values=243)
    tifffile.imwrite(path, on_glass, tile=(256, 256), compression="jpeg", compressionargs={"level": 85})
    summary = wsi_engine.run(path, model=model.folder, mpp=BACH_MPP, output=path.parent).summary
    _list(path.stem, summary, model)
    return summary


def _tiles(result: wsi_engine.Result, model: Model) -> Iterator[tuple[dict[str, str], float]]:
    with (result.output / "tiles.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            yield row, sum(float(row[f"prob_{name}"]) for name in model.card.carcinoma_classes)


def _carcinoma(summary: Summary, model: Model) -> list[RegionSummary]:
    return [region for region in summary.regions if region.label in model.card.carcinoma_classes]


def _list(name: str, summary: Summary, model: Model) -> None:
    """The regions from which the card's limits are chosen."""
    largest = sorted(_carcinoma(summary, model), key=lambda region: -region.area_mm2)[:5]
    print(
        f"{name}: {summary.label};", ", ".join(f"{r.label} {r.area_mm2:.2f} mm2 at {r.confidence:.2f}" for r in largest)
    )


def measure(model: Model, data: Path) -> Figures:
    with tempfile.TemporaryDirectory() as scratch:
        figures = on_regions(model, data, Path(scratch)) | on_glass(model, data)
        if (model.folder / JSON_FILE).exists():
            figures |= on_laid_out_slides(model, Path(scratch)) | alone_and_inside(model, Path(scratch))
    return {name: round(float(value), 4) for name, value in figures.items()}


def record(model: Model, figures: Figures) -> None:
    """These figures replace all earlier ones that begin with the same word."""
    renewed = {name.split()[0] for name in figures}
    kept = {name: value for name, value in model.card.accuracy.items() if name.split()[0] not in renewed}
    write_card(model.folder, model.card.model_copy(update={"accuracy": kept | figures}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--record", action="store_true", help="write the figures on the model's card")
    given = parser.parse_args()
    model = load_model(given.model)
    figures = measure(model, given.data)
    print(json.dumps(figures, indent=1))
    if given.record:
        record(model, figures)


if __name__ == "__main__":
    main()
