"""Files that cannot be analysed say why, and what to do."""

import os
import struct
import zlib

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

import wsi_engine
from tests.support.results import run
from tests.support.synthetic import lesion_slide, picture, write_svs, write_tiff

TISSUE = picture(400, 300, ("normal", (20, 20, 380, 280)))
GRAIN = np.random.default_rng(0).integers(90, 240, (99, 99, 1), np.uint8).repeat(4, axis=0).repeat(4, axis=1)


def huge_tiff(path, side, tile):
    write_tiff(path, TISSUE, tile=tile)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name in ("ImageWidth", "ImageLength"):
            tiff.pages[0].tags[name].overwrite(side)


def huge_png(path):
    Image.fromarray(TISSUE).save(path)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 40_000, 40_000) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


def vast_tiles(path, side=16_000):
    write_tiff(path, TISSUE, tile=512, compression="png")
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name in ("ImageWidth", "ImageLength", "TileWidth", "TileLength"):
            tiff.pages[0].tags[name].overwrite(side if "Tile" in name else 16_000)


def piped_vms(path):
    path.write_text(
        "[Virtual Microscope Specimen]\nNoLayers=1\nNoJpegColumns=1\nNoJpegRows=1\nImageFile=a.jpg\nMapFile=a.jpg\n"
    )
    os.mkfifo(path.with_name("a.jpg"))


def animation(path):
    Image.fromarray(TISSUE).save(path, save_all=True, append_images=[Image.fromarray(TISSUE // 2)])


def dark_field(path):
    pixels = np.zeros((600, 600, 3), np.uint8)
    pixels[100:400:3, 100:400, 2] = 220
    write_tiff(path, pixels)


CASES = {
    "missing.svs": (lambda path: None, "no such file"),
    "empty.svs": (lambda path: path.touch(), "is empty"),
    "text.svs": (lambda path: path.write_text("hello"), "not a slide"),
    "notes.txt": (lambda path: path.write_text("hello"), "not a slide"),
    "unscaled.png": (lambda path: Image.fromarray(TISSUE).save(path, dpi=(72, 72)), "states no scale.*--default-mpp"),
    **{
        f"scale{mpp}.svs": (lambda path, mpp=mpp: write_svs(path, TISSUE, mpp), "scale.*--default-mpp")
        for mpp in (None, 0, -1, 0.005, 352.8, 1000, "nan")
    },
    "coarse.svs": (lambda path: write_svs(path, TISSUE, 2.1), "too coarse"),
    "grey.png": (lambda path: Image.fromarray(TISSUE[..., 0]).save(path), "not brightfield colour"),
    "grey.jpg": (lambda path: Image.fromarray(TISSUE[..., 0]).save(path), "not brightfield colour"),
    "grey-as-rgb.tif": (lambda path: write_tiff(path, GRAIN.repeat(3, axis=2), (2, 2)), "not brightfield colour"),
    "dark.tif": (dark_field, "not brightfield colour"),
    "five.ome.tif": (
        lambda path: tifffile.imwrite(path, np.ones((5, 64, 64), np.uint8), metadata={"axes": "CYX"}),
        "not brightfield colour",
    ),
    "float.tif": (lambda path: tifffile.imwrite(path, TISSUE / np.float32(255), photometric="rgb"), "float32"),
    "unlike.ome.tif": (
        lambda path: tifffile.imwrite(path, np.stack([TISSUE, TISSUE // 2]), metadata={"axes": "ZYXS"}),
        "different pictures as if they were focal planes",
    ),
    "salmon.tif": (lambda path: write_tiff(path, cv2.cvtColor(TISSUE, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]]), "salmon"),
    "magenta.tif": (lambda path: write_tiff(path, cv2.cvtColor(TISSUE, cv2.COLOR_YCrCb2RGB)), "magenta"),
    "grey.svs": (lambda path: write_svs(path, TISSUE[..., 1], compression=33005), "1 channel"),
    "a.vsi": (lambda path: write_tiff(path, TISSUE), "Olympus VSI format, which is not supported.*bfconvert"),
    "vast-tiles.tif": (vast_tiles, "limit is 8,192 px"),
    "large-tiles.tif": (lambda path: vast_tiles(path, 8000), "more than 4,096 px square, which is not supported"),
    "piped.vms": (piped_vms, "a.jpg is a pipe"),
    "animation.png": (animation, "is an animation"),
    "12-bit.jpg": (lambda path: path.write_bytes(imagecodecs.jpeg8_encode(TISSUE * np.uint16(16))), "not supported"),
    "fifo.vms": (os.mkfifo, "neither a slide's file"),
    "vast.tif": (lambda path: huge_tiff(path, 2_000_000, 128), "limit is 500,000 px"),
    "vast-untiled.tif": (lambda path: huge_tiff(path, 40_000, None), "600 megapixels"),
    "vast.png": (huge_png, "600 megapixels"),
    "preview.mrxs": (lambda path: Image.fromarray(TISSUE).save(path, "JPEG"), "data folder"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_error_names_the_file_and_the_cause(tmp_path, colour_model, name):
    write, cause = CASES[name]
    write(tmp_path / name)
    with pytest.raises(wsi_engine.SlideError, match=cause) as caught:
        wsi_engine.run(tmp_path / name, model=colour_model, output=tmp_path / "out")
    assert str(caught.value).startswith(f"{tmp_path / name}: ") and "\n" not in str(caught.value)


@pytest.mark.parametrize("stated", [None, 0, 1000])
def test_the_objective_power_stands_in_for_a_scale_and_is_recorded(tmp_path, colour_model, stated):
    summary = run(lesion_slide(tmp_path / "a.svs", mpp=stated, power=10), colour_model, tmp_path / "out")
    assert (summary.label, summary.mpp, summary.geometry.mpp_source) == ("invasive", 1, "objective power")


def test_mpp_overrides_the_file(tmp_path, colour_model):
    summary = run(lesion_slide(tmp_path / "a.svs", mpp=0.25), colour_model, tmp_path / "out", mpp=1)
    assert summary.area_mm2["invasive"] == pytest.approx(0.384**2, rel=0.01)
