"""A damaged file costs only what is damaged, and never passes for whole."""

import shutil
import tracemalloc
from contextlib import closing

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile

from tests.support.colour_model import write_colour_model
from tests.support.results import run, tiles
from tests.support.synthetic import (
    GLASS,
    corrupt_tile,
    drop_tiles,
    lesion_slide,
    overwrite,
    picture,
    write_svs,
    write_tiff,
)
from wsi_engine.geometry.resample import resize
from wsi_engine.slide.base import TileError
from wsi_engine.slide.mosaic import Mosaic
from wsi_engine.slide.opening import open_slide


@pytest.mark.parametrize("compression", ["jpeg", "lzw"], ids=["direct", "openslide"])
def test_a_corrupt_tile_costs_only_its_own_area(tmp_path, colour_model, compression):
    path = lesion_slide(tmp_path / "a.svs", compression=compression)
    whole = run(path, colour_model, tmp_path / "whole")
    summary = run(corrupt_tile(path, 0, 250, 750), colour_model, tmp_path / "out")
    assert (summary.status, summary.label, summary.carcinoma, summary.needs_review) == ("incomplete", None, None, True)
    assert summary.regions[0].area_mm2 == pytest.approx(whole.regions[0].area_mm2, rel=0.01)
    assert summary.quality.unreadable_share == pytest.approx(0.24**2 / whole.quality.tissue_mm2, rel=0.1)
    assert str(path) in summary.error


@pytest.mark.parametrize("compression", ["jpeg", "lzw"], ids=["direct", "openslide"])
def test_a_damaged_low_resolution_level_hides_no_tissue(tmp_path, compression):
    model = write_colour_model(tmp_path / "coarse", mpp=4, tile_width_px=32, tile_height_px=32)
    path = lesion_slide(tmp_path / "a.svs", compression=compression)
    whole = run(path, model, tmp_path / "whole")
    summary = run(corrupt_tile(path, 1, 0, 0), model, tmp_path / "out")
    assert (summary.status, summary.quality.unreadable_share) == ("incomplete", 0)
    assert summary.area_mm2 == pytest.approx(whole.area_mm2, abs=0.01)


@pytest.fixture
def wide(tmp_path):
    """Wide enough that its overview comes from its second level."""
    pixels = picture(8200, 1024, ("normal", (0, 0, 1024, 1024)), ("invasive", (256, 256, 512, 512)))
    return write_tiff(tmp_path / "wide.tif", pixels, downsamples=(1, 4), compression="jpeg")


def test_a_tile_missing_from_the_overview_is_made_from_the_level_below(wide, tmp_path, colour_model):
    drop_tiles(wide, 1, lambda *corner: corner == (0, 0))
    assert run(wide, colour_model, tmp_path / "out").label == "invasive"


@pytest.mark.parametrize(("fill", "compression"), [(GLASS, "jpeg"), (0, "jpeg"), (255, "jpeg"), (GLASS, None)])
def test_a_fragment_that_the_smaller_levels_lack_is_found(tmp_path, colour_model, fill, compression):
    pixels = picture(8200, 1024, ("normal", (0, 0, 1024, 1024)), ("invasive", (5000, 300, 5400, 700)))
    pixels[:, :1024:3] //= 2  # so that the busiest tiles, at which levels are compared, lie elsewhere
    small = resize(pixels, 2050, 256)
    small[:, 1100:] = fill
    path = write_tiff(tmp_path / "a.tif", pixels, compression=compression)
    tifffile.imwrite(path, small, append="force", tile=(128, 128), compression="zlib", subfiletype=1, metadata=None)
    summary = run(path, colour_model, tmp_path / "out")
    assert summary.status == "incomplete" and "smaller levels lack tissue" in summary.error
    assert summary.regions[0].label == "invasive"


@pytest.mark.parametrize("fill", [GLASS, 0, None])
def test_a_fragment_that_only_the_models_level_lacks_is_found(tmp_path, fill):
    pixels = picture(8200, 1024, ("normal", (0, 0, 1024, 1024)), ("invasive", (5120, 256, 5520, 700)))
    pixels[:, :1024:5] -= 40
    path, middle = write_tiff(tmp_path / "a.tif", pixels, compression="jpeg"), resize(pixels, 4100, 512)
    if fill is not None:
        middle[:, 2200:] = fill
    for level in (middle, resize(pixels, 2050, 256)):
        tifffile.imwrite(path, level, append="force", tile=(128, 128), compression="jpeg", subfiletype=1, metadata=None)
    model = write_colour_model(tmp_path / "coarse", mpp=2, tile_width_px=64, tile_height_px=64)
    summary = run(path, model, tmp_path / "out")
    assert (summary.status, summary.label) == (("ok", "invasive") if fill is None else ("incomplete", None))


def test_an_empty_tile_is_glass_unless_the_overview_shows_tissue_there(wide, tmp_path, colour_model):
    drop_tiles(wide, 0, lambda x, _: x >= 1024)
    assert run(wide, colour_model, tmp_path / "out").status == "ok"
    drop_tiles(wide, 0, lambda _, y: y >= 512)
    assert run(wide, colour_model, tmp_path / "out").status == "incomplete"


@pytest.mark.parametrize(("second", "kept"), [("true", True), ("blank", False), ("misplaced", False)])
def test_levels_are_compared_only_where_the_finer_has_tiles(tmp_path, second, kept):
    pixels = resize(np.random.default_rng(0).integers(80, 160, (48, 48, 3), np.uint8), 1024, 1024)
    path, small = write_tiff(tmp_path / "a.tif", pixels, compression="jpeg"), resize(pixels, 256, 256)
    small = {"true": small, "blank": np.full_like(small, 243), "misplaced": np.roll(small, (11, 11), (0, 1))}[second]
    tifffile.imwrite(path, small, append="force", tile=(128, 128), compression="zlib", subfiletype=1, metadata=None)
    drop_tiles(path, 0, lambda x, y: (x + y) % 256)
    with closing(open_slide(path)) as reader:
        assert (reader.info.levels[-1].stored == 1) == kept


def test_a_file_whose_writer_has_not_filled_in_its_index_is_not_blank_glass(tmp_path, colour_model):
    path = write_tiff(tmp_path / "a.tif", picture(900, 900, ("normal", (0, 0, 900, 900))))
    drop_tiles(path, 0, lambda *_: True)
    assert run(path, colour_model, tmp_path / "out").status in ("incomplete", "failed")


@pytest.mark.parametrize("tile", [128, None], ids=["tiles", "strips"])
def test_zeros_in_the_middle_of_uncompressed_pixels_are_damage(tmp_path, colour_model, tile):
    path = write_tiff(tmp_path / "a.tif", picture(900, 900, ("normal", (0, 0, 900, 900))), tile=tile, compression=None)
    overwrite(path, 500_000, bytes(300_000))
    assert run(path, colour_model, tmp_path / "out").status in ("incomplete", "failed")


def test_tiles_that_stop_in_tissue_are_damage_and_a_gap_in_tissue_is_a_doubt(tmp_path, colour_model):
    path = lesion_slide(tmp_path / "stopped.svs", downsamples=(1,))
    drop_tiles(path, 0, lambda _, y: y >= 240)
    assert run(path, colour_model, tmp_path / "out").status == "incomplete"
    path, pixels = tmp_path / "gap.tif", picture(1280, 512, ("normal", (0, 0, 1280, 512)))
    stored = (None if x == 512 else pixels[y : y + 256, x : x + 256] for y in (0, 256) for x in range(0, 1280, 256))
    scale = {"resolution": (1e4, 1e4), "resolutionunit": "CENTIMETER"}
    tifffile.imwrite(path, stored, shape=pixels.shape, dtype=np.uint8, tile=(256, 256), **scale)
    summary = run(path, colour_model, tmp_path / "out")
    assert (summary.status, summary.needs_review) == ("ok", True) and "not scanned" in summary.quality.findings[0]
    path = lesion_slide(tmp_path / "shown.svs")
    drop_tiles(path, 0, lambda x, _: 480 <= x < 960)
    assert run(path, colour_model, tmp_path / "out").status == "incomplete"


@pytest.mark.parametrize("offsets_too", [False, True])
def test_a_fragment_whose_entries_in_the_index_were_zeroed_is_not_glass(tmp_path, colour_model, offsets_too):
    pixels = picture(960, 1440, ("normal", (100, 100, 900, 400)), ("invasive", (300, 800, 600, 1100)))
    path = write_svs(tmp_path / "a.svs", pixels, downsamples=(1,))
    drop_tiles(path, 0, lambda _, y: 720 <= y < 1200)
    if offsets_too:
        with tifffile.TiffFile(path, mode="r+") as tiff:
            page = tiff.pages[0]
            page.tags["TileOffsets"].overwrite((np.sign(page.databytecounts) * page.dataoffsets).tolist())
    summary = run(path, colour_model, tmp_path / "out")
    assert summary.status == "incomplete" and "index has lost tiles" in summary.error


def test_black_first_rows_are_a_doubt_unless_the_writer_fills_with_black(tmp_path):
    pixels = picture(600, 600, ("normal", (100, 350, 400, 500)))
    pixels[:300] = 0
    with closing(open_slide(write_tiff(tmp_path / "a.tif", pixels, tile=None, compression=None))) as reader:
        assert "all zeros" in reader.info.doubts[0]
    pixels[:, 500:] = pixels[550:] = 0
    for tile in (None, 64):
        with closing(open_slide(write_tiff(tmp_path / "b.tif", pixels, tile=tile, compression=None))) as reader:
            shown = (mosaic := Mosaic(reader)).window(reader.info.levels[0], reader.info.bounds)
            assert not tile or shown.min() > 0
            assert not (reader.info.doubts or reader.info.damage or mosaic.losses.findings)


def test_a_tile_whose_stream_claims_more_than_a_tile_is_not_decoded(tmp_path):
    stream, path = imagecodecs.png_encode(np.zeros((2000, 2000, 3), np.uint8)), tmp_path / "a.tif"
    tifffile.imwrite(path, iter([stream]), shape=(64, 64, 3), dtype=np.uint8, tile=(64, 64), compression="png")
    tracemalloc.start()
    with closing(open_slide(path)) as reader, pytest.raises(TileError):
        reader.read_tile(reader.info.levels[0], 0, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * 2000


def test_a_partly_zeroed_jpeg_2000_tile_is_damage(data, tmp_path, colour_model):
    path = shutil.copyfile(data / "slides/tcga-cr-7395-01a-01-ts1.svs", tmp_path / "a.svs")
    summary = run(corrupt_tile(path, 2, 1000, 1000), colour_model, tmp_path / "out", mpp=0.5)
    assert (summary.status, summary.quality.unreadable_share) == ("incomplete", 0)  # level 0 stands in


def test_a_wiped_label_is_no_damage(data, tmp_path, colour_model):
    path = shutil.copyfile(data / "slides/CMU-1-Small-Region.svs", tmp_path / "a.svs")
    with tifffile.TiffFile(path) as tiff:
        label = tiff.pages[2]
        overwrite(path, label.dataoffsets[0], bytes(sum(label.databytecounts)))
    assert run(path, colour_model, tmp_path / "out").status == "ok"


def test_a_dicom_series_with_a_truncated_file_is_not_ok(data, tmp_path, colour_model):
    folder = shutil.copytree(data / "slides/dicom-cmu1", tmp_path / "case", copy_function=shutil.copyfile)
    scan = max(folder.iterdir(), key=lambda path: path.stat().st_size)
    scan.write_bytes(scan.read_bytes()[:-500])
    assert run(folder, colour_model, tmp_path / "out").status in ("incomplete", "failed")


def test_a_mirax_slide_without_a_data_file_is_known_to_be_damaged(data, tmp_path):
    folder = shutil.copytree(data / "slides/mirax-incomplete", tmp_path / "case", copy_function=shutil.copyfile)
    (index,) = folder.glob("*/Slidedat.ini")
    index.write_bytes(index.read_bytes().replace(b"SLIDE_TYPE_FLUORESCENCE", b"SLIDE_TYPE_BRIGHTFIELD"))
    with closing(open_slide(next(folder.glob("*.mrxs")))) as reader:
        assert reader.info.bounds[:2] == (9153, 102664)
        assert reader.info.damage == ("data files are missing: Data0005.dat, Data0006.dat",)


def openslide_fails(path):
    try:
        with openslide.OpenSlide(path) as slide:
            slide.read_region((0, 0), 0, slide.dimensions)
    except openslide.OpenSlideError:
        return True
    return False


FUZZED = {
    "CMU-1-Small-Region.svs": 70,
    "CMU-1-Small-Region.jpeg.tiff": 50,
    "OS-1-detail.ome.tif": 50,
    "BRACS_1640_N_3_cropped.tiff": 40,
    "camelyon-overview.dcm": 50,
    "CMU-1-Small-Region.webp.tiff": 20,
    "tcga-cr-7395-01a-01-ts1.svs": 8,
    "../bach/benign/b001.jpg": 20,
}


@pytest.mark.parametrize("name", FUZZED)
def test_spoilt_copies_of_real_slides_are_never_taken_for_whole(data, tmp_path, name):
    """Every copy ends in a status with a known cause; one that is `ok` decodes in OpenSlide too."""
    model = write_colour_model(tmp_path / "model", mpp=2, tile_width_px=64, tile_height_px=64)
    original = data / "slides" / name
    content, rng = original.read_bytes(), np.random.default_rng(len(name))
    mpp = 1 if name.startswith("CMU") else 2
    reference_reads = not openslide_fails(original) and not name.startswith("tcga")
    whole = run(original, model, tmp_path / "whole", mpp=mpp)
    for trial in range(FUZZED[name]):
        path = tmp_path / str(trial) / original.name
        path.parent.mkdir()
        kind = ("cut", "zero tail", "noise", "header")[trial % 4]
        at = int(rng.integers(len(content) - 100))
        path.write_bytes(content[:at] if kind == "cut" else content)
        if kind == "zero tail":
            overwrite(path, at, bytes(len(content) - at))
        elif kind == "noise":
            overwrite(path, at, rng.bytes(min(2000, len(content) - at)))
        elif kind == "header":
            for place in rng.integers(-900, 900, 6):
                overwrite(path, int(place) % len(content), rng.bytes(1))
        summary = run(path, model, path.parent / "out", mpp=mpp)
        assert "unexpected" not in (summary.error or ""), (trial, kind)
        if kind in ("cut", "zero tail"):
            assert summary.status in ("failed", "incomplete"), (trial, kind, at)
        elif summary.status == "ok" and reference_reads and kind == "noise" and openslide_fails(path):
            assert np.array_equal(tiles(summary), tiles(whole)), (trial, kind, at)
        shutil.rmtree(path.parent)
