"""How a model does on real scans and on laid-out slides: `python -m benchmarks.accuracy.scans MODEL DATA`.

Slides are laid out from the images in the model's own `evaluation.json`, so only for a model whose training held some
out. docs/models.md defines each figure.
"""

import argparse
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import tifffile

import wsi_engine
from wsi_engine.model import Model, load_model
from wsi_engine.model.folder import write_card
from wsi_training.evaluation.report import JSON_FILE

REGIONS = ("A03_0", "A03_5", "A03_8")
REGION_MPP = 0.467
BACH_MPP = 0.56
SECTION_MPP = 1
SLIDES = 10
FIELDS_A_SIDE = 4
FOCUS_UM = 600
_SHRINK = 4
_IGNORE = 255

Figures = dict[str, float]


def on_regions(model: Model, data: Path, scratch: Path) -> Figures:
    """The outlines are coarse, so carcinoma is looked for only among nuclei, and false calls only well outside."""
    found, false, mpp = [], [], REGION_MPP * _SHRINK
    for name in REGIONS:
        result = _run(data / f"regions/{name}.svs", model, scratch)
        mask = cv2.imread(str(data / f"regions/{name}.mask.png"), cv2.IMREAD_GRAYSCALE)[::_SHRINK, ::_SHRINK]
        dark = (tifffile.imread(result.slide)[..., 0] < 165).astype(np.float32)
        rich = cv2.GaussianBlur(cv2.resize(dark, mask.shape, interpolation=cv2.INTER_AREA), (0, 0), 16 / mpp) > 0.25
        columns, rows = ((np.arange(len(mask)) * mpp / um).astype(int) for um in result.summary.geometry.cell_um)
        called = (result.heatmap[..., model.card.first_carcinoma :].sum(axis=2) > 0.5)[np.ix_(rows, columns)]
        found.append(called[rich & (mask >= 2) & (mask != _IGNORE)])
        false.append(called[cv2.distanceTransform((mask == 0).astype(np.uint8), cv2.DIST_L2, 5) * mpp >= 50])
    return {
        "A03 scanner regions: share of the carcinoma found": np.concatenate(found).mean(),
        "A03 scanner regions: share of the other area called carcinoma": np.concatenate(false).mean(),
    }


def on_sections(model: Model, data: Path, scratch: Path) -> Figures:
    labels = [_run(path, model, scratch).label for path in sorted(data.glob("sections/*.svs"))]
    return {f"Sections of invasive carcinoma: called invasive, of {len(labels)}": labels.count("invasive")}


def when_changed(model: Model, data: Path, scratch: Path) -> Figures:
    """Each region shifted, turned and recompressed, against itself as it is."""
    relabelled, moved = 0, []
    for name in REGIONS:
        pixels = tifffile.imread(data / f"regions/{name}.svs")
        shifted = np.pad(pixels, ((333, 0), (517, 0), (0, 0)), constant_values=np.percentile(pixels[::9, ::9], 98))
        cases = {"same": (pixels, 90), "shifted": (shifted, 90), "turned": (np.rot90(pixels), 90), "jpeg": (pixels, 40)}
        first, *others = (
            _run(_write(scratch / f"{name}-{case}.tif", *how), model, scratch, REGION_MPP)
            for case, how in cases.items()
        )
        carcinoma_mm2 = sum(first.area_mm2[name] for name in model.card.carcinoma_classes)
        relabelled += sum(other.label != first.label for other in others)
        moved += [
            abs(other.area_mm2[c] - area) / carcinoma_mm2 for other in others for c, area in first.area_mm2.items()
        ]
    what = "A03 scanner regions shifted, turned or recompressed"
    return {f"{what}: labels changed, of 9": relabelled, f"{what}: most that a class's area moved": max(moved)}


def on_laid_out_slides(model: Model, scratch: Path) -> Figures:
    """Each slide has other fields, mirrored at random. It is run again with a disc of invasive carcinoma put in."""
    images = json.loads((model.folder / JSON_FILE).read_text())["images"]
    normal, invasive = ([each["path"] for each in images if each["truth"] == name] for name in ("normal", "invasive"))
    clean, with_focus = [], []
    for seed in range(SLIDES):
        rng = np.random.default_rng(seed)
        pixels = np.pad(_lay_out(normal, FIELDS_A_SIDE, rng), ((700, 700), (700, 700), (0, 0)), constant_values=243)
        clean.append(_run(_write(scratch / f"normal-{seed}.tif", pixels), model, scratch, BACH_MPP))
        radius = round(FOCUS_UM / BACH_MPP / 2)
        disc = np.hypot(*np.mgrid[-radius:radius, -radius:radius]) < radius
        top, left = rng.integers(1000, 3000, 2)
        place = pixels[top : top + 2 * radius, left : left + 2 * radius]
        place[disc] = _lay_out(invasive, 1, rng)[: 2 * radius, : 2 * radius][disc]
        with_focus.append(_run(_write(scratch / f"focus-{seed}.tif", pixels), model, scratch, BACH_MPP))
    tissue_mm2 = sum(each.summary.quality.tissue_mm2 for each in clean)
    false_mm2 = sum(each.area_mm2[name] for each in clean for name in model.card.carcinoma_classes)
    what = f"Laid-out slides ({SLIDES}, of {tissue_mm2:.0f} mm2 together, repeating {len(normal)} unseen normal images)"
    return {
        f"{what}: called normal": sum(each.label == "normal" for each in clean),
        f"{what}: called carcinoma": sum(bool(each.carcinoma) for each in clean),
        f"{what}: need review": sum(each.needs_review for each in clean),
        f"{what}: share of the tissue called carcinoma": false_mm2 / tissue_mm2,
        f"{what}: called carcinoma with a {FOCUS_UM} um focus put in": sum(bool(each.carcinoma) for each in with_focus),
        f"{what}: cleared without review despite that focus": sum(
            not (each.carcinoma or each.needs_review) for each in with_focus
        ),
    }


def _lay_out(paths: Sequence[str], side: int, rng: np.random.Generator) -> np.ndarray:
    fields = [cv2.imread(path, cv2.IMREAD_COLOR_RGB) for path in np.resize(rng.permutation(paths), side * side)]
    fields = [field[:: rng.choice([-1, 1]), :: rng.choice([-1, 1])] for field in fields]
    return np.vstack([np.hstack(fields[row * side : (row + 1) * side]) for row in range(side)])


def _write(path: Path, pixels: np.ndarray, quality: int = 85) -> Path:
    tifffile.imwrite(path, pixels, tile=(256, 256), compression="jpeg", compressionargs={"level": quality})
    return path


def _run(path: Path, model: Model, scratch: Path, mpp: float | None = None) -> wsi_engine.Result:
    result = wsi_engine.run(path, model=model.folder, mpp=mpp, output=scratch / "results")
    areas = ", ".join(f"{name} {area:.2f}" for name, area in result.area_mm2.items())
    print(f"{path.stem}: {result.label}, score {result.score:.2f}; mm2: {areas}", *result.review_reasons, flush=True)
    return result


def measure(model: Model, data: Path, scratch: Path) -> Figures:
    figures = on_regions(model, data, scratch) | when_changed(model, data, scratch)
    if model.card.mpp >= SECTION_MPP:
        figures |= on_sections(model, data, scratch)
    if (model.folder / JSON_FILE).exists():
        figures |= on_laid_out_slides(model, scratch)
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
    parser.add_argument("--keep", type=Path, help="a folder for the slides and their results, to look at")
    given = parser.parse_args()
    model = load_model(given.model)
    with tempfile.TemporaryDirectory() as scratch:
        figures = measure(model, given.data, given.keep or Path(scratch))
    print(json.dumps(figures, indent=1))
    if given.record:
        record(model, figures)


if __name__ == "__main__":
    main()
