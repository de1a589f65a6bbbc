"""Lay out a slide of any size from a folder of images: `python -m benchmarks.slides IMAGES OUT.svs --size 40000 30000`.

Fields are placed on glass in a lattice of whole stored tiles, so that each distinct tile is encoded only once and a
slide of 100,000 px a side takes seconds to write. A reader still decodes every tile, as it would a scanner's.
"""

import argparse
import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import tifffile

from wsi_engine.common.files import atomic
from wsi_engine.geometry.resample import resize

GLASS = 243
FORMATS = ("jpeg", "jpeg2000", "ome-tiff", "dicom")


@dataclass(frozen=True)
class Layout:
    width_px: int = 34_236
    height_px: int = 27_348
    mpp: float = 0.25
    tissue: float = 0.6
    """The share of the places for a field that hold one."""
    format: str = "jpeg"
    downsamples: tuple[int, ...] = (1, 4, 16)
    image_mpp: float = 0.56
    tile_px: int = 240
    distinct: int = 64
    """At most this many images are used, each as often as it takes."""
    seed: int = 0


def images_of(images: Path, layout: Layout, rng: np.random.Generator | None = None) -> list[Path]:
    """Those that a slide of this layout shows."""
    paths = sorted(path for path in images.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png", ".tif"))
    if not paths:
        raise SystemExit(f"{images}: holds no images.")
    order = (rng or np.random.default_rng(layout.seed)).permutation(len(paths))
    return [paths[index] for index in order[: layout.distinct]]


class _Fields:
    """The slide as a lattice of places, each holding one image or glass."""

    def __init__(self, images: Path, layout: Layout) -> None:
        rng = np.random.default_rng(layout.seed)
        self.paths = images_of(images, layout, rng)
        self.layout = layout
        height, width = cv2.imread(str(self.paths[0])).shape[:2]
        self.zoom = layout.image_mpp / layout.mpp
        self.field_px = tuple(int(side * self.zoom // layout.tile_px) * layout.tile_px for side in (width, height))
        rows, columns = layout.height_px // self.field_px[1], layout.width_px // self.field_px[0]
        # Dense tissue is one piece around the middle, like a resection; sparse tissue is scattered, like biopsies.
        y, x = np.meshgrid(np.linspace(-1, 1, rows), np.linspace(-1, 1, columns), indexing="ij")
        distance = np.hypot(x, y) + rng.random((rows, columns)) * (0.3 if layout.tissue > 0.3 else 30)
        chosen = np.argsort(distance, axis=None)[: max(1, round(layout.tissue * rows * columns))]
        self.places = np.full((rows, columns), -1)
        self.places.flat[chosen] = np.arange(len(chosen)) % len(self.paths)

    def field(self, index: int, downsample: int) -> np.ndarray:
        width, height = self.field_px
        image = cv2.imread(str(self.paths[index]), cv2.IMREAD_COLOR_RGB)
        image = image[: round(height / self.zoom), : round(width / self.zoom)]
        return resize(image, width // downsample, height // downsample)

    def tiles(self, downsample: int, encode):
        """One level's encoded tiles, row by row."""
        layout, tile = self.layout, self.layout.tile_px
        width, height = (side // downsample for side in self.field_px)
        blank = encode(np.full((tile, tile, 3), GLASS, np.uint8))
        small = cache(lambda index: self.field(index, downsample))

        @cache
        def encoded_field(index: int) -> dict[tuple[int, int], bytes]:
            pixels = self.field(index, 1)
            corners = ((x, y) for y in range(0, height, tile) for x in range(0, width, tile))
            return {(x, y): encode(np.ascontiguousarray(pixels[y : y + tile, x : x + tile])) for x, y in corners}

        for top in range(0, layout.height_px // downsample, tile):
            for left in range(0, layout.width_px // downsample, tile):
                row, column = top // height, left // width
                under = self.places[row : (top + tile - 1) // height + 1, column : (left + tile - 1) // width + 1]
                if not (under >= 0).any():
                    yield blank
                elif downsample == 1:
                    yield encoded_field(int(under[0, 0]))[left % width, top % height]
                else:
                    pixels = np.full((tile, tile, 3), GLASS, np.uint8)
                    for down, across in np.argwhere(under >= 0):
                        x, y = (column + across) * width - left, (row + down) * height - top
                        part = small(int(under[down, across]))[max(0, -y) : tile - y, max(0, -x) : tile - x]
                        pixels[max(0, y) : max(0, y) + part.shape[0], max(0, x) : max(0, x) + part.shape[1]] = part
                    yield encode(pixels)


def _jpeg(pixels: np.ndarray) -> bytes:
    return imagecodecs.jpeg8_encode(pixels, level=70, subsampling="420")


def _jpeg2000(pixels: np.ndarray) -> bytes:
    return imagecodecs.jpeg2k_encode(pixels, level=38, codecformat="j2k", reversible=False)


def _write_tiff(path: Path, fields: _Fields) -> None:
    layout = fields.layout
    is_ome, is_jpeg2000 = layout.format == "ome-tiff", layout.format == "jpeg2000"
    description = (
        f"Aperio Image Library v12.0.0\r\n{layout.width_px}x{layout.height_px} ({layout.tile_px}x{layout.tile_px})"
        f"|AppMag = {10 / layout.mpp:.0f}|MPP = {layout.mpp}"
    )
    with tifffile.TiffWriter(path, bigtiff=True, ome=is_ome) as writer:
        for downsample in layout.downsamples:
            if not is_ome:
                options = {"description": description, "metadata": None}
            elif downsample == 1:
                scale = {"PhysicalSizeX": layout.mpp, "PhysicalSizeY": layout.mpp}
                options = {"subifds": len(layout.downsamples) - 1, "metadata": scale}
            else:
                options = {"subfiletype": 1, "metadata": None}
            writer.write(
                fields.tiles(downsample, _jpeg2000 if is_jpeg2000 else _jpeg),
                shape=(layout.height_px // downsample, layout.width_px // downsample, 3),
                dtype=np.uint8,
                tile=(layout.tile_px, layout.tile_px),
                compression="aperio_jp2000_rgb" if is_jpeg2000 else "jpeg",
                photometric="rgb",
                **options,
            )
            if downsample == 1 and not is_ome:  # readers take an Aperio file's second page for its thumbnail
                small = (512, math.ceil(512 * layout.height_px / layout.width_px))
                thumbnail = cv2.resize(np.where(fields.places < 0, GLASS, 150).astype(np.uint8), small)
                writer.write(np.dstack([thumbnail] * 3), description=description, metadata=None)


def _write_dicom(folder: Path, fields: _Fields) -> None:
    from pydicom import Dataset, FileMetaDataset, encaps, uid

    layout, series = fields.layout, uid.generate_uid()
    folder.mkdir()
    for downsample in layout.downsamples:
        frames = list(fields.tiles(downsample, _jpeg))
        file, measures, shared = Dataset(), Dataset(), Dataset()
        file.file_meta = FileMetaDataset()
        file.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
        measures.PixelSpacing = [f"{layout.mpp * downsample / 1000:.8f}"] * 2
        shared.PixelMeasuresSequence = [measures]
        file.update(
            {
                "SOPClassUID": uid.VLWholeSlideMicroscopyImageStorage,
                "SOPInstanceUID": uid.generate_uid(),
                "SeriesInstanceUID": series,
                "ImageType": ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]
                if downsample == 1
                else ["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED"],
                "DimensionOrganizationType": "TILED_FULL",
                "TotalPixelMatrixColumns": layout.width_px // downsample,
                "TotalPixelMatrixRows": layout.height_px // downsample,
                "TotalPixelMatrixFocalPlanes": 1,
                "Rows": layout.tile_px,
                "Columns": layout.tile_px,
                "NumberOfFrames": len(frames),
                "SamplesPerPixel": 3,
                "PhotometricInterpretation": "YBR_FULL_422",
                "PlanarConfiguration": 0,
                "BitsAllocated": 8,
                "BitsStored": 8,
                "HighBit": 7,
                "PixelRepresentation": 0,
                "SharedFunctionalGroupsSequence": [shared],
                "PixelData": encaps.encapsulate(frames),
            }
        )
        file["PixelData"].VR = "OB"
        file.save_as(folder / f"downsample-{downsample}.dcm", enforce_file_format=True)


def build_slide(images: Path, path: Path, layout: Layout) -> Path:
    """Write the slide, unless it is there already. A DICOM slide is a folder."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as temporary:
            (_write_dicom if layout.format == "dicom" else _write_tiff)(temporary, _Fields(images, layout))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=(Layout.width_px, Layout.height_px), metavar=("W", "H"))
    parser.add_argument("--mpp", type=float, default=Layout.mpp)
    parser.add_argument("--image-mpp", type=float, default=Layout.image_mpp, help="the scale of the images")
    parser.add_argument("--tissue", type=float, default=Layout.tissue)
    parser.add_argument("--format", choices=FORMATS, default=Layout.format)
    parser.add_argument("--downsamples", type=int, nargs="+", default=Layout.downsamples, choices=(1, 2, 4, 8, 16))
    given = parser.parse_args()
    layout = Layout(*given.size, given.mpp, given.tissue, given.format, tuple(given.downsamples), given.image_mpp)
    print(build_slide(given.images, given.slide, layout))


if __name__ == "__main__":
    main()
