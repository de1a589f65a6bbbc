"""Slides whose right answer is known: each class of tissue has a colour of its own."""

import numpy as np
import tifffile

from wsi_engine.geometry.resample import resize

GLASS = (243, 243, 243)
COLOURS = {
    "normal": (228, 160, 196),
    "benign": (205, 100, 165),
    "in_situ": (150, 120, 190),
    "invasive": (112, 55, 135),
}


def glass(width, height):
    return np.full((height, width, 3), GLASS, np.uint8)


def paint(pixels, label, box, seed=0):
    """Fill (left, top, right, bottom) with mottled tissue of this class."""
    left, top, right, bottom = box
    height, width = pixels[top:bottom, left:right].shape[:2]
    coarse = np.random.default_rng(seed).integers(0, 29, (height // 4 + 2, width // 4 + 2, 1), np.uint8)
    mottled = coarse + (np.array(COLOURS[label]) - 14).astype(np.uint8)
    tissue = resize(mottled, width, height)
    # Without clefts that let the light through, quality control would take it for pen, or for blur.
    tissue[np.ix_(*((np.arange(side) + 14) % 30 < 5 for side in (height, width)))] = GLASS
    pixels[top:bottom, left:right] = tissue
    return pixels


def picture(width, height, *patches):
    """Glass, with each (label, box) painted over the ones before."""
    pixels = glass(width, height)
    for seed, (label, box) in enumerate(patches):
        paint(pixels, label, box, seed)
    return pixels


def write_svs(path, pixels, mpp=1.0, downsamples=(1, 4), tile=240, power=None, compression="jpeg"):
    """An Aperio-style slide, which OpenSlide opens."""
    height, width = pixels.shape[:2]
    description = f"Aperio Image Library v12.0.0\r\n{width}x{height} ({tile}x{tile}) JPEG/RGB Q=90"
    description += f"|AppMag = {power}" * (power is not None) + f"|MPP = {mpp}" * (mpp is not None)
    with tifffile.TiffWriter(path) as writer:
        for downsample in downsamples:
            level = resize(pixels, max(1, width // downsample), max(1, height // downsample))
            writer.write(level, tile=(tile, tile), compression=compression, description=description, metadata=None)
    return path


def write_tiff(path, pixels, mpp=(1.0, 1.0), downsamples=(1,), tile=128, compression="zlib", **options):
    """A generic TIFF; untiled if `tile` is None."""
    height, width = pixels.shape[:2]
    with tifffile.TiffWriter(path) as writer:
        for downsample in downsamples:
            writer.write(
                resize(pixels, max(1, width // downsample), max(1, height // downsample)),
                photometric="rgb",
                tile=tile and (tile, tile),
                compression=compression,
                resolution=mpp and (1e4 / mpp[0] / downsample, 1e4 / mpp[1] / downsample),
                resolutionunit=mpp and "CENTIMETER",
                subfiletype=int(downsample > 1),
                metadata=None,
                **options,
            )
    return path


def write_scenes(path, *labels):
    """An OME-TIFF with a scene for each label. None is bare glass, and "grey" has one channel."""
    with tifffile.TiffWriter(path, ome=True) as writer:
        for number, label in enumerate(labels):
            pixels = picture(640 + 64 * number, 512, *[(label, (64, 64, 512, 448))] * (label in COLOURS))
            scale = {"PhysicalSizeX": 1, "PhysicalSizeY": 1}
            writer.write(pixels[..., 0] if label == "grey" else pixels, compression="zlib", metadata=scale)
    return path


def lesion_slide(path, label="invasive", **options):
    """1.5 x 1.2 mm at 1 um/px: normal tissue on glass, with a lesion of 0.15 mm² at (512, 384, 896, 768)."""
    pixels = picture(1500, 1200, ("normal", (128, 128, 1280, 1024)), (label, (512, 384, 896, 768)))
    return write_svs(path, pixels, **options)


def stored_tile(path, page, x, y):
    """The offset and length of the stored tile that holds pixel (x, y) of a TIFF's page."""
    with tifffile.TiffFile(path) as tiff:
        image = tiff.pages[page]
        index = y // image.tilelength * -(-image.imagewidth // image.tilewidth) + x // image.tilewidth
        return image.dataoffsets[index], image.databytecounts[index]


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def corrupt_tile(path, page, x, y):
    """Zero the second half of one stored tile: a JPEG decoder only warns of this."""
    offset, length = stored_tile(path, page, x, y)
    overwrite(path, offset + length // 2, bytes(length - length // 2))
    return path


def drop_tiles(path, page, unwanted):
    """Empty each stored tile whose corner (x, y) is unwanted, as a converter does with blank ones."""
    with tifffile.TiffFile(path, mode="r+") as tiff:
        image = tiff.pages[page]
        columns, rows = range(0, image.imagewidth, image.tilewidth), range(0, image.imagelength, image.tilelength)
        kept = [not unwanted(x, y) for y in rows for x in columns]
        image.tags["TileByteCounts"].overwrite(np.multiply(image.databytecounts, kept).tolist())
