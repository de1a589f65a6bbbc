"""One suite over every reader, and each fast path against OpenSlide."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

from tests.support.synthetic import picture, write_svs, write_tiff
from wsi_engine.geometry.grid import Box, Frame
from wsi_engine.geometry.resample import resize
from wsi_engine.slide.base import cheapest_level
from wsi_engine.slide.mosaic import Mosaic, tiles_of
from wsi_engine.slide.opening import open_slide
from wsi_engine.slide.scale import find_scale

PIXELS = picture(1001, 777, ("normal", (0, 0, 600, 500)), ("invasive", (700, 600, 1001, 777)))
SCALE = {"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5}
ALPHA = np.dstack([PIXELS, np.full(PIXELS.shape[:2], 255, np.uint8)])


def ome(path, move, **options):
    with tifffile.TiffWriter(path, ome=True) as writer:
        writer.write(picture(1200, 900), photometric="rgb", metadata={"Name": "macro image"})
        metadata = SCALE | options.pop("metadata", {})
        writer.write(move(PIXELS), tile=(128, 128), subifds=1, metadata=metadata, **options)
        writer.write(move(resize(PIXELS, 250, 194)), tile=(128, 128), subfiletype=1, metadata=None, **options)


def label_first(path):
    with tifffile.TiffWriter(path) as writer:
        writer.write(np.zeros((300, 400, 3), np.uint8) + 9, tile=(64, 64), metadata=None)
        writer.write(PIXELS, tile=(128, 128), resolution=(2e4, 2e4), resolutionunit="CENTIMETER", metadata=None)


def planes(pixels):
    return np.moveaxis(pixels, 2, 0)


HALF = (0.5, 0.5)
# name: (how to write it, its reader, its stored levels, its scale)
FILES = {
    "jpeg.svs": (lambda path: write_svs(path, PIXELS, 0.5), "direct", 2, HALF),
    "lzw.svs": (lambda path: write_svs(path, PIXELS, 0.5, compression="lzw"), "openslide", 2, HALF),
    "webp.svs": (lambda path: write_svs(path, PIXELS, 0.5, compression="webp"), "tifffile", 2, HALF),
    "power.SVS": (lambda path: write_svs(path, PIXELS, None, power=20), "direct", 2, HALF),
    "pyramid.tif": (lambda path: write_tiff(path, PIXELS, (0.5, 0.25), (1, 2, 4)), "tifffile", 3, (0.5, 0.25)),
    "jpeg2000.tif": (lambda path: write_tiff(path, PIXELS, HALF, compression="jpeg2000"), "tifffile", 1, HALF),
    "strips.tif": (lambda path: write_tiff(path, PIXELS, HALF, tile=None, rowsperstrip=10), "tifffile", 1, HALF),
    "jpeg-strips.tif": (
        lambda path: write_tiff(path, PIXELS, HALF, tile=None, rowsperstrip=32, compression="jpeg"),
        "tifffile",
        1,
        HALF,
    ),
    "16-bit.tif": (lambda path: tifffile.imwrite(path, PIXELS * np.uint16(257), byteorder=">"), "tifffile", 1, None),
    "12-bit.tif": (lambda path: tifffile.imwrite(path, PIXELS * np.uint16(16), tile=(64, 64)), "tifffile", 1, None),
    "alpha.tif": (lambda path: tifffile.imwrite(path, ALPHA, tile=(64, 64)), "tifffile", 1, None),
    "palette.tif": (lambda path: Image.fromarray(PIXELS).quantize().save(path), "tifffile", 1, None),
    "imagej.tif": (
        lambda path: tifffile.imwrite(path, PIXELS, imagej=True, resolution=(2, 2), metadata={"unit": "micron"}),
        "tifffile",
        1,
        HALF,
    ),
    "label-first.tif": (label_first, "tifffile", 1, HALF),
    "rgb.ome.tif": (lambda path: ome(path, np.asarray, compression="jpeg"), "tifffile", 2, HALF),
    "planar.ome.tif": (lambda path: ome(path, planes, photometric="rgb", planarconfig="separate"), "tifffile", 2, HALF),
    "channels.ome.tif": (
        lambda path: ome(path, planes, photometric="minisblack", compression="jpeg", metadata={"axes": "CYX"}),
        "tifffile",
        2,
        HALF,
    ),
    "rgb.png": (lambda path: Image.fromarray(PIXELS).save(path, dpi=(300, 300)), "image", 1, None),
    "alpha.png": (lambda path: Image.fromarray(ALPHA).save(path), "image", 1, None),
    "palette.png": (lambda path: Image.fromarray(PIXELS).quantize().save(path), "image", 1, None),
    "16-bit.png": (lambda path: path.write_bytes(imagecodecs.png_encode(PIXELS * np.uint16(257))), "image", 1, None),
    "photo.JPG": (lambda path: Image.fromarray(PIXELS).save(path, quality=92, progressive=True), "image", 1, None),
    "cmyk.jpg": (lambda path: Image.fromarray(PIXELS).convert("CMYK").save(path, quality=92), "image", 1, None),
}


@pytest.fixture(scope="module", params=FILES)
def case(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("reader") / request.param
    write, *expected = FILES[request.param]
    write(path)
    with closing(open_slide(path)) as reader:
        yield reader, *expected


def test_it_describes_the_scan(case):
    reader, name, stored, mpp = case
    assert (reader.info.reader, reader.info.bounds, reader.info.damage) == (name, (0, 0, 1001, 777), ())
    assert len({level.stored for level in reader.info.levels}) == stored
    if mpp:
        assert find_scale(reader.info).mpp == pytest.approx(mpp)
    else:
        assert reader.info.stated_mpp is None or reader.info.stated_mpp[0] > 100


@pytest.mark.parametrize("step", [1, 1.7, 2, 4, 9])
def test_it_gives_the_picture_at_any_scale_with_glass_beyond_the_edge(case, step):
    reader = case[0]
    width, height = int(1001 / step), int(777 / step)
    mosaic = Mosaic(reader, (1, 2, 3))
    pixels = mosaic.read(Frame(reader.info.bounds, 1, 1, step, step), Box(0, 0, width + 9, height + 9))
    expected = resize(PIXELS[: round(height * step), : round(width * step)], width, height)
    assert np.abs(pixels[:height, :width].astype(int) - expected).mean() < 2.5
    assert (pixels[-3:] == (1, 2, 3)).all() and (pixels[:, -3:] == (1, 2, 3)).all()
    assert not mosaic.losses.findings


def test_threads_may_share_it(case):
    reader = case[0]
    level = reader.info.levels[0]
    places = tiles_of(level, reader.info.bounds) * 2
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda place: reader.read_tile(level, *place), places))
    assert all(np.array_equal(tile, reader.read_tile(level, *at)) for tile, at in zip(together, places, strict=True))


@pytest.mark.parametrize("name", ["clear.png", "clear.tif"])
def test_what_is_transparent_is_glass_not_black(tmp_path, name):
    pixels = ALPHA.copy()
    pixels[:100] = 0
    Image.fromarray(pixels).save(tmp_path / name)
    with closing(open_slide(tmp_path / name)) as reader:
        tile = reader.read_tile(reader.info.levels[0], 0, 0)
    assert (tile[:100] == 255).all() and np.array_equal(tile[100:], PIXELS[100:])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("slides/CMU-1-Small-Region.svs", "direct"),
        ("slides/CMU-1-Small-Region.jpeg.tiff", "tifffile"),
        ("slides/BRACS_1640_N_3_cropped.tiff", "tifffile"),
        ("slides/small.svs", "direct"),
        ("regions/A03_0.svs", "direct"),
        ("slides/tcga-cr-7395-01a-01-ts1.svs", "direct"),
        ("slides/camelyon-overview.dcm", "direct"),
        ("slides/dicom-cmu1/1.2.826.0.1.3680043.8.498.58740178995208579534253317996600852419.dcm", "direct"),
        ("slides/test3-DAPI-2-(387).ndpi", "openslide"),
    ],
)
def test_every_pixel_equals_openslides(data, name, expected):
    with closing(open_slide(data / name)) as reader, openslide.OpenSlide(data / name) as reference:
        assert reader.info.reader == expected
        for level in reader.info.levels:
            if level.shrink == 1 and reference.level_downsamples[level.stored].is_integer():
                step = level.downsample_x
                pixels = Mosaic(reader).read(
                    Frame(reader.info.bounds, 1, 1, step, step), Box(0, 0, level.width_px, level.height_px)
                )
                whole = reference.read_region((0, 0), level.stored, (level.width_px, level.height_px))
                assert np.array_equal(pixels, np.asarray(whole.convert("RGB")))


@pytest.mark.parametrize(
    "name", ["slides/tcga-cr-7395-01a-01-ts1.svs", "slides/BRACS_1640_N_3_cropped.tiff", "regions/A01.svs"]
)
def test_no_true_level_is_taken_for_false(data, name):
    with closing(open_slide(data / name)) as reader, openslide.OpenSlide(data / name) as reference:
        assert len({level.stored for level in reader.info.levels}) == reference.level_count


def test_a_downsample_of_4_0002_serves_as_4(data):
    with closing(open_slide(data / "slides/1065626.svs")) as reader:
        assert cheapest_level(reader.info.levels, 4, 4).stored == 1
        assert cheapest_level(reader.info.levels, 3.5, 3.5).stored == 0


def test_an_icc_profile_changes_no_pixel(tmp_path, data):
    with tifffile.TiffFile(data / "slides/1065626.svs") as tiff:
        profile = tiff.pages[0].iccprofile
    write_tiff(tmp_path / "profiled.tif", PIXELS, tile=None, iccprofile=profile)
    Image.fromarray(PIXELS).save(tmp_path / "profiled.png", icc_profile=profile)
    for name in ("profiled.tif", "profiled.png"):
        with closing(open_slide(tmp_path / name)) as reader:
            assert np.array_equal(reader.read_tile(reader.info.levels[0], 0, 0), PIXELS)
