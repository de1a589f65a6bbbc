"""Files whose tags mislead, or that OpenSlide will not open, give the right pixels on every level."""

import io
import shutil
import subprocess
from contextlib import closing
from functools import partial

import cv2
import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
import zarr
from PIL import Image
from pydicom import uid
from pydicom.pixels.encoders import RLELosslessEncoder

from tests.slide.writers import TILE, padded, shrunk, write_czi, write_dicom, write_zarr
from tests.support.synthetic import GLASS, overwrite, picture, write_svs, write_tiff
from wsi_engine.errors import SlideError, UnsupportedError
from wsi_engine.geometry.grid import Box
from wsi_engine.slide.mosaic import Mosaic
from wsi_engine.slide.opening import count_scenes, open_slide
from wsi_engine.slide.sources import find_one

PIXELS = picture(720, 560, ("normal", (40, 40, 500, 400)), ("invasive", (450, 350, 700, 540)))
OTHER = picture(360, 280, ("benign", (20, 100, 200, 260)))
SOLID = picture(720, 560, ("normal", (0, 0, 720, 560)))
STACK = [cv2.GaussianBlur(PIXELS, (0, 0), 4), PIXELS, cv2.GaussianBlur(PIXELS, (0, 0), 2)]
SCALED = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
OME = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
GAMMA = "<Instrument><Detectors><Detector><GammaDefault>0.45</GammaDefault></Detector></Detectors></Instrument>"


def ycbcr(pixels):
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]].copy()


def linear(pixels, top):
    return np.rint((pixels / 255) ** (1 / 0.45) * top).astype(np.min_scalar_type(top))


def retagged(path, photometric):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for page in tiff.pages:
            page.tags["PhotometricInterpretation"].overwrite(photometric)


def unmarked(path, pixels, photometric):
    """JPEG tiles of these components, whose streams do not say what they are."""
    tiles = (padded(pixels)[y : y + TILE, x : x + TILE] for y in range(0, 560, TILE) for x in range(0, 720, TILE))
    streams = (imagecodecs.jpeg8_encode(tile.copy(), colorspace="YCBCR", subsampling="444") for tile in tiles)
    options = {"shape": pixels.shape, "dtype": np.uint8, "tile": (TILE, TILE), "compression": "jpeg"}
    tifffile.imwrite(path, (stream[:2] + stream[20:] for stream in streams), subsampling=(1, 1), **options, **SCALED)
    retagged(path, photometric)


def channels(path, order, **channel):
    metadata = OME | {"axes": "CYX", "Channel": channel}
    tifffile.imwrite(path, PIXELS.transpose(2, 0, 1)[order], photometric="minisblack", metadata=metadata)


def described(path, text, **options):
    description = f"Aperio Image Library v12\r\n{text} (128x128) JPEG/RGB Q=90|AppMag = 40|MPP = 0.25"
    tifffile.imwrite(path, PIXELS, tile=(TILE, TILE), description=description, metadata=None, **options)


def volume(path):
    tifffile.imwrite(path, np.stack(STACK), volumetric=True, tile=(1, TILE, TILE), metadata=None, **SCALED)


def sub_directories(path):
    with tifffile.TiffWriter(path) as writer:
        writer.write(PIXELS, tile=(TILE, TILE), subifds=1, description="Aperio Image|MPP = 0.5", metadata=None)
        writer.write(shrunk(PIXELS, 2), tile=(TILE, TILE), subfiletype=1, metadata=None)


def called_overview(path):
    path.mkdir()
    for name, pixels, mpp in (("a.dcm", OTHER, 1000), ("b.dcm", PIXELS, 0.5)):
        write_dicom(path / name, [pixels], mpp, ImageType=["DERIVED", "PRIMARY", "OVERVIEW", "NONE"])


def hot_pixels(path):
    samples = PIXELS * np.uint16(4)
    samples[::97, ::89] = 65535
    tifffile.imwrite(path, samples, **SCALED)


def padded_jpeg(path):
    Image.fromarray(PIXELS).save(stream := io.BytesIO(), "JPEG", quality=95, dpi=(50_800, 50_800))
    content = stream.getvalue()
    path.write_bytes(content[:20] + bytes(3) + content[20:-2] + bytes(500) + content[-2:])


def series(path, pad=np.asarray, planes=(PIXELS,), **options):
    path.mkdir()
    for factor in (1, 2, 4):
        write_dicom(path / f"{factor}.dcm", [pad(shrunk(each, factor)) for each in planes], 0.5 * factor, **options)


def dicom(encode, syntax, colours="RGB", **options):
    return partial(series, encode=encode, syntax=syntax, colours=colours, **options)


def rle(tile):
    layout = {"rows": TILE, "columns": TILE, "samples_per_pixel": 3, "number_of_frames": 1, "planar_configuration": 0}
    samples = {"bits_allocated": 8, "bits_stored": 8, "pixel_representation": 0, "photometric_interpretation": "RGB"}
    return RLELosslessEncoder.encode(tile, **layout, **samples)


def every(*_):
    return True


def file_a_plane(path):
    path.mkdir()
    for depth, plane in enumerate(STACK):
        write_dicom(path / f"{depth}.dcm", [plane])


def in_two_files(path):
    path.mkdir()
    for half in (0, 1):
        write_dicom(path / f"{half}.dcm", [PIXELS], keep=lambda number, _, half=half: number % 2 == half)


def bioformats2raw(path):
    zarr.open_group(path, mode="w", zarr_format=2)
    write_zarr(path / "0", [PIXELS])
    write_zarr(path / "1", [OTHER], name="label image")


j2k = partial(imagecodecs.jpeg2k_encode, codecformat="J2K")
BGR = [{"color": colour} for colour in ("0000FF", "00FF00", "FF0000")]
# name: (how to write it, its levels). All are PIXELS at 0.5 um/px.
VARIANTS = {
    "ycbcr-tagged-rgb.svs": (lambda path: retagged(write_svs(path, PIXELS, 0.5), 2), 2),
    "unmarked-ycbcr-tagged-rgb.tif": (lambda path: unmarked(path, ycbcr(PIXELS), 2), 1),
    "unmarked-rgb-tagged-ycbcr.tif": (lambda path: unmarked(path, PIXELS, 6), 1),
    "ycbcr-jpeg2000.svs": (lambda path: write_svs(path, ycbcr(PIXELS), 0.5, compression=33005, tile=80), 2),
    "rgb-jpeg2000.svs": (lambda path: write_svs(path, PIXELS, 0.5, compression=33003), 2),
    "ycbcr-jpeg2000.tif": (lambda path: write_tiff(path, ycbcr(PIXELS), (0.5, 0.5), (1, 2), compression=33004), 2),
    "named.ome.tif": (lambda path: channels(path, [2, 0, 1], Name=["TL Blue", "TL Red", "TL Green"]), 1),
    "coloured.ome.tif": (lambda path: channels(path, [2, 1, 0], Color=[65535, 16711935, -16776961]), 1),
    "stack.ome.tif": (lambda path: tifffile.imwrite(path, np.stack(STACK), metadata=OME | {"axes": "ZYXS"}), 1),
    "stack.tif": (lambda path: tifffile.imwrite(path, np.stack(STACK), metadata={"axes": "ZYXS"}, **SCALED), 1),
    "stack-in-a-page.tif": (volume, 1),
    "alpha.ome.tif": (lambda path: channels(path, [0, 2, 1, 0], Name=["Alpha", "Blue", "Green", "Red"]), 1),
    "aperio-with-sub-directories.tif": (sub_directories, 2),
    "cmyk.tif": (lambda path: Image.fromarray(PIXELS).convert("CMYK").save(path, dpi=(50_800, 50_800)), 1),
    "hot-pixels.tif": (hot_pixels, 1),
    "halved.tif": (lambda path: described(path, "9000x9000 [0,100 1440x1120]"), 1),
    "cropped-and-halved.tif": (lambda path: described(path, "9000x9000", **SCALED), 1),
    "padded.jpg": (padded_jpeg, 1),
    "a.bmp": (lambda path: Image.fromarray(PIXELS).save(path, dpi=(50_800, 50_800)), 1),
    "dicom-padded": (partial(series, pad=padded), 3),
    "dicom-sparse": (partial(series, keep=lambda _, tile: tile.min() < GLASS[0], table="extended"), 3),
    "dicom-stack": (partial(series, planes=STACK, table=None, items=2), 3),
    "dicom-sparse-stack": (partial(series, planes=STACK, keep=every, items=3), 3),
    "dicom-file-a-plane": (file_a_plane, 1),
    "dicom-in-two-files": (in_two_files, 1),
    "dicom-called-overview": (called_overview, 1),
    "dicom-tagged-rgb": (partial(series, colours="RGB"), 3),
    "dicom-raw": (dicom(np.ndarray.tobytes, uid.ExplicitVRLittleEndian), 3),
    "dicom-implicit": (dicom(lambda tile: ycbcr(tile).data, uid.ImplicitVRLittleEndian, "YBR_FULL", keep=every), 3),
    "dicom-planar": (dicom(lambda tile: tile.T.mT.tobytes(), uid.ExplicitVRLittleEndian, PlanarConfiguration=1), 3),
    "dicom-lossless": (dicom(partial(imagecodecs.jpeg8_encode, lossless=True), uid.JPEGLosslessSV1), 3),
    "dicom-jpegls": (dicom(imagecodecs.jpegls_encode, uid.JPEGLSLossless), 3),
    "dicom-jpeg2000": (dicom(j2k, uid.JPEG2000Lossless, "YBR_RCT"), 3),
    "dicom-jpeg2000-ycbcr": (dicom(lambda tile: j2k(ycbcr(tile), mct=False), uid.JPEG2000, "YBR_ICT"), 3),
    "dicom-htj2k": (dicom(lambda tile: imagecodecs.htj2k_encode(tile), uid.HTJ2KLossless), 3),
    "dicom-rle": (dicom(rle, uid.RLELossless), 3),
    "raw.czi": (lambda path: write_czi(path, [[PIXELS]]), 2),
    "jpegxr.czi": (lambda path: write_czi(path, [[PIXELS]], compression=4), 2),
    "stack.czi": (lambda path: write_czi(path, [STACK], compression=5), 2),
    "gamma.czi": (lambda path: write_czi(path, [[linear(PIXELS, 255)]], metadata=GAMMA), 2),
    "gamma-14-bit.czi": (lambda path: write_czi(path, [[linear(PIXELS, 16383)]], metadata=GAMMA), 2),
    "stack.zarr": (lambda path: write_zarr(path, STACK), 2),
    "sharded.ome.zarr": (lambda path: write_zarr(path, [PIXELS], 3, shards=(1, 3, 1, 512, 512)), 2),
    "bgr-12-bit.zarr": (lambda path: write_zarr(path, [PIXELS[..., ::-1] * np.uint16(16)], channels=BGR), 2),
    "alpha.zarr": (lambda path: write_zarr(path, [cv2.cvtColor(PIXELS, cv2.COLOR_RGB2RGBA)]), 2),
    "bioformats2raw": (bioformats2raw, 2),
}


def opened(path, scene=None):
    return closing(open_slide(find_one(path).path, scene))


def difference(reader, level, pixels):
    expected = shrunk(pixels, round(level.downsample_x))
    found = Mosaic(reader, GLASS).window(level, Box(0, 0, *expected.shape[1::-1]))
    return np.abs(found.astype(int) - expected).mean()


@pytest.mark.parametrize("name", VARIANTS)
def test_every_level_shows_the_picture_at_its_scale(tmp_path, name):
    write, levels = VARIANTS[name]
    write(tmp_path / name)
    with opened(tmp_path / name) as reader:
        info, stored = reader.info, [level for level in reader.info.levels if level.shrink == 1]
        assert (len(stored), info.damage, info.doubts) == (levels, (), ())
        assert info.stated_mpp == pytest.approx((0.5, 0.5), rel=1e-4)
        assert max(difference(reader, level, PIXELS) for level in stored) < 2
        assert any("the sharpest was analysed: number 2" in note for note in info.notes) == (
            "stack" in name or "plane" in name
        )
        assert bool(info.scale_doubt) == (name == "halved.tif")


@pytest.mark.parametrize("name", ["a.jp2", "a.j2k", "ycbcr.j2k", "a.webp"])
def test_other_pictures_are_read(tmp_path, name):
    Image.fromarray(ycbcr(PIXELS) if "ycbcr" in name else PIXELS).save(tmp_path / name, lossless=True)
    with opened(tmp_path / name) as reader:
        assert difference(reader, reader.info.levels[0], PIXELS) <= ("ycbcr" in name)


def test_an_ndpi_file_says_which_of_its_focal_planes_was_read(data, tmp_path):
    path = shutil.copyfile(data / "slides/test3-DAPI-2-(387).ndpi", tmp_path / "a.ndpi")
    with tifffile.TiffFile(path) as tiff:
        depth_at = tiff.pages[3].tags[65424].valueoffset
    overwrite(path, depth_at, b"\x40")
    with opened(path) as reader:
        assert reader.info.notes == ("Of 2 focal planes, the one that the scanner focused on was analysed.",)


def test_a_leica_file_says_which_of_its_focal_planes_was_read(tmp_path):
    planes = "".join(f'<dimension sizeX="720" sizeY="560" r="0" z="{z}" ifd="{z}"/>' for z in range(2))
    description = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="9000000" sizeY="9000000"><image><pixels>{planes}</pixels>'
        '<view sizeX="720000" sizeY="560000" offsetX="0" offsetY="0"/><scanSettings>'
        "<objectiveSettings><objective>10</objective></objectiveSettings><illuminationSettings>"
        "<illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings>"
        "</image></collection></scn>"
    )
    with tifffile.TiffWriter(tmp_path / "a.scn", bigtiff=True) as writer:
        for pixels in (PIXELS, SOLID):
            writer.write(pixels, tile=(128, 128), compression="zlib", description=description, metadata=None)
    with opened(tmp_path / "a.scn") as reader:
        assert reader.info.notes == ("Of 2 focal planes, plane 0 was analysed, sharpest or not.",)
        assert np.array_equal(Mosaic(reader).window(reader.info.levels[0], reader.info.bounds), PIXELS)


@pytest.mark.parametrize("stored", [SOLID, ycbcr(SOLID)], ids=["rgb", "ycbcr"])
def test_colours_are_told_without_any_glass(tmp_path, stored):
    with opened(write_tiff(tmp_path / "a.tif", stored, compression="jpeg2000")) as reader:
        assert difference(reader, reader.info.levels[0], SOLID) < 1


def test_a_cropped_aperio_image_keeps_its_scale_with_a_doubt(tmp_path):
    described(tmp_path / "a.svs", "9000x9000")
    with opened(tmp_path / "a.svs") as reader:
        assert reader.info.stated_mpp == (0.25, 0.25) and "cropped" in reader.info.scale_doubt


@pytest.mark.parametrize("name", ["raw.czi", "dicom-sparse"])
def test_our_own_parsers_give_openslides_pixels(tmp_path, name):
    VARIANTS[name][0](tmp_path / name)
    with opened(tmp_path / name) as reader, openslide.OpenSlide(reader.info.path) as reference:
        expected = np.asarray(reference.read_region((0, 0), 0, reference.dimensions))
        found = Mosaic(reader, (0, 0, 0)).window(reader.info.levels[0], reader.info.bounds)
    assert np.array_equal(found, expected[..., :3])


@pytest.mark.parametrize("name", ["dicom-padded", "dicom-stack", "dicom-raw", "raw.czi", "stack.czi", "a.bmp"])
def test_a_copy_that_is_cut_short_or_ends_in_zeros_is_damaged(tmp_path, name):
    VARIANTS[name][0](tmp_path / name)
    for file in find_one(tmp_path / name).files():
        content = file.read_bytes()
        for kept in (len(content) // 2, len(content) - (50_000 if name in ("dicom-raw", "a.bmp") else 300)):
            for tail in (0, len(content) - kept):
                file.write_bytes(content[:kept] + bytes(tail))
                try:
                    with opened(tmp_path / name) as reader:
                        assert reader.info.damage or reader.info.doubts, (file.name, kept, tail)
                except SlideError as error:
                    assert "damaged" in str(error)
        file.write_bytes(content)


@pytest.mark.parametrize("kind", ["tif", "dicom", "zarr", "czi"])
def test_a_level_that_is_misplaced_is_not_used_though_the_tissue_is_even(tmp_path, monkeypatch, kind):
    def stretched(pixels, width, height):
        return pixels if width == pixels.shape[1] else cv2.resize(pixels[50:, 50:], (width, height))

    for module in ("tests.slide.writers", "tests.support.synthetic"):
        monkeypatch.setattr(f"{module}.resize", stretched)
    # The usual tissue has clefts at regular steps, which match one another wherever a level lies.
    mottled = np.random.default_rng(0).integers(0, 29, (37, 47, 1), np.uint8) + np.uint8([214, 146, 182])
    path, even = tmp_path / f"a.{kind}", cv2.resize(mottled, (720, 560))
    {
        "tif": lambda: write_tiff(path, even, downsamples=(1, 2)),
        "dicom": lambda: series(path, planes=[even]),
        "zarr": lambda: write_zarr(path, [even]),
        "czi": lambda: write_czi(path, [[even]]),
    }[kind]()
    with opened(path) as reader:
        assert {level.stored for level in reader.info.levels} == {0}


def test_a_zarr_that_lacks_chunks_is_not_glass_there(tmp_path):
    path = write_zarr(tmp_path / "a.zarr", [PIXELS], downsamples=(1,))
    (path / "0/0.1.0.0.0").unlink()
    overwrite(path / "0/0.1.0.1.1", 0, bytes(40))
    for channel in range(3):
        (path / f"0/0.{channel}.0.0.1").unlink()
    with opened(path) as reader:
        (mosaic := Mosaic(reader)).window(reader.info.levels[0], reader.info.bounds)
        assert mosaic.losses.unreadable == {(0, 0, 256, 256), (256, 256, 512, 512)}
        assert "chunks are missing" in reader.info.doubts[0]


def pages(path, **options):
    with tifffile.TiffWriter(path) as writer:
        for pixels in (PIXELS, OTHER):
            writer.write(pixels, **options)


def two_pyramids(path):
    path.mkdir()
    for number, pixels in enumerate((PIXELS, OTHER)):
        write_dicom(path / f"{number}.dcm", [pixels], PyramidUID=f"1.2.{number}")


def two_series(path):
    bioformats2raw(path)
    write_zarr(path / "2", [OTHER])


def second_aperio_page(path):
    write_svs(path, PIXELS, 0.5)
    tifffile.imwrite(path, OTHER[:, :200], append="force", tile=(64, 64), metadata=None, **SCALED)


SCENES = {
    "untiled.ome.tif": partial(pages, metadata=OME),
    "tiled.ome.tif": partial(pages, metadata=OME, tile=(64, 64)),
    "untiled.tif": partial(pages, metadata=None),
    "tiled.tif": partial(pages, metadata=None, tile=(64, 64), **SCALED),
    "a.svs": second_aperio_page,
    "a.czi": lambda path: write_czi(path, [[PIXELS], [OTHER]]),
    "dicom": two_pyramids,
    "a.zarr": two_series,
}


@pytest.mark.parametrize("name", SCENES)
def test_a_second_scene_is_found_though_it_has_the_shape_of_a_level(tmp_path, name):
    SCENES[name](path := tmp_path / name)
    assert count_scenes(find_one(path).path) == 2
    for scene, pixels in enumerate((PIXELS, OTHER[:, :200])):
        with opened(path, scene) as reader:
            assert difference(reader, reader.info.levels[0], pixels) < 2
    with pytest.raises(UnsupportedError, match="2 scenes"):
        opened(path)


def test_an_unsupported_file_is_converted_by_the_command_that_its_error_gives(tmp_path):
    if not shutil.which("vips"):
        pytest.skip("needs libvips's command")
    lab = cv2.cvtColor(PIXELS, cv2.COLOR_RGB2Lab) - np.uint8([0, 128, 128])
    tifffile.imwrite(tmp_path / "IN", lab, photometric="cielab", **SCALED)
    with pytest.raises(UnsupportedError, match="not supported") as caught:
        open_slide(tmp_path / "IN")
    subprocess.run(str(caught.value).partition("libvips: ")[2], shell=True, check=True, cwd=tmp_path)
    with opened(tmp_path / "OUT.tif") as reader:
        assert reader.info.stated_mpp == pytest.approx((0.5, 0.5))
        assert difference(reader, reader.info.levels[0], PIXELS) < 3
