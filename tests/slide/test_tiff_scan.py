"""Finding the scan among a TIFF's images, and trusting only levels that show it."""

import numpy as np
import pytest
import tifffile

from tests.support.results import run
from tests.support.synthetic import glass, picture
from wsi_engine.geometry.resample import resize

SCAN = picture(1536, 1280, ("normal", (128, 128, 1280, 1152)), ("invasive", (512, 640, 896, 1024)))
PHOTO = picture(500, 400, ("benign", (50, 50, 450, 350)))
TILED = {"tile": (256, 256), "compression": "jpeg"}
SCALED = {"resolution": (1e4, 1e4), "resolutionunit": "CENTIMETER"}
LEVEL = TILED | {"subfiletype": 1}


def ome(name, mpp=None):
    return TILED | {"metadata": {"Name": name} | ({"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {})}


def padded(pixels):
    return np.pad(pixels, [(0, -side % 256) for side in pixels.shape[:2]] + [(0, 0)], constant_values=255)


def write(path, pages):
    with tifffile.TiffWriter(path) as writer:
        for pixels, options in pages:
            writer.write(pixels, **{"metadata": None} | options)
    return path


FINE = np.pad(resize(SCAN, 3072, 2560), ((0, 1024), (0, 512), (0, 0)), constant_values=243)
HALF = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
READ = {
    "scaled-label-first.tif": [(PHOTO, SCALED), (SCAN, TILED | SCALED)],
    "larger-macro-first.tif": [
        (resize(PHOTO, 3000, 1400), {}),
        (SCAN, TILED | SCALED),
        (resize(SCAN, 384, 320), LEVEL),
    ],
    "label-of-the-same-shape.tif": [
        (SCAN, TILED | SCALED),
        (resize(PHOTO, 768, 640), TILED | {"description": "label"}),
    ],
    "blank-level.tif": [(FINE, TILED | HALF), (glass(1792, 1792), LEVEL)],
    "padded-levels.tif": [(FINE, TILED | HALF), *((padded(resize(FINE, n, n)), LEVEL) for n in (1792, 896, 448))],
    "named-like-a-macro.ome.tif": [(SCAN, ome("Macro-metastasis 7", 1)), (PHOTO, ome("photo"))],
    "named-overview.ome.tif": [(SCAN, ome("overview 10x", 1)), (PHOTO, ome("Image 1"))],
    "larger-label.ome.tif": [(resize(PHOTO, 1800, 1700), ome("a.vsi - label")), (SCAN, ome("a.vsi - 20x", 1))],
    "flattened.ome.tif": [(SCAN, ome("a.svs #1", 1)), (resize(SCAN, 384, 320), ome("a.svs #2", 1))],
}


@pytest.mark.parametrize("name", READ)
def test_the_scan_is_found_and_its_lesion_is_where_it_belongs(tmp_path, colour_model, name):
    summary = run(write(tmp_path / name, READ[name]), colour_model, tmp_path / "out")
    assert (summary.status, summary.label) == ("ok", "invasive"), summary.error
    assert [side * summary.mpp for side in summary.regions[0].bounds_px] == pytest.approx([512, 640, 896, 1024], abs=1)
