"""Small DICOM, CZI and OME-Zarr slides, in the variants that scanners and converters write."""

import struct

import imagecodecs
import numpy as np
import zarr
from pydicom import Dataset, FileMetaDataset, encaps, uid

from tests.support.synthetic import GLASS
from wsi_engine.geometry.resample import resize

TILE = 128


def shrunk(pixels, factor):
    return resize(pixels, pixels.shape[1] // factor, pixels.shape[0] // factor)


def padded(pixels, tile=TILE):
    return np.pad(pixels, [(0, -side % tile) for side in pixels.shape[:2]] + [(0, 0)], constant_values=GLASS[0])


def dataset(**tags):
    made = Dataset()
    made.update(tags)
    return made


def write_dicom(
    path,
    planes,
    mpp=0.5,
    encode=imagecodecs.jpeg8_encode,
    syntax=uid.JPEGBaseline8Bit,
    colours="YBR_FULL_422",
    keep=None,
    items=1,
    table="basic",
    **tags,
):
    """One level. With `keep`, a test of a tile's number and pixels, it is sparse and its frames are out of order."""
    height, width = planes[0].shape[:2]
    places = [(z, y, x) for z in range(len(planes)) for y in range(0, height, TILE) for x in range(0, width, TILE)]
    whole = [padded(plane) for plane in planes]
    tiles = {(z, y, x): whole[z][y : y + TILE, x : x + TILE].copy() for z, y, x in places}
    if keep:
        places = [place for number, place in enumerate(places) if keep(number, tiles[place])][::-1]
        positions = (
            dataset(
                ColumnPositionInTotalImagePixelMatrix=x + 1,
                RowPositionInTotalImagePixelMatrix=y + 1,
                ZOffsetInSlideCoordinateSystem=z + x / 10_000,
            )
            for z, y, x in places
        )
        tags["PerFrameFunctionalGroupsSequence"] = [dataset(PlanePositionSlideSequence=[each]) for each in positions]
    measures = dataset(PixelMeasuresSequence=[dataset(PixelSpacing=[mpp / 1000] * 2)])
    made = dataset(
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=uid.generate_uid(entropy_srcs=[path.name]),
        SeriesInstanceUID="1.2.3",
        ImageType=["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED"],
        DimensionOrganizationType="TILED_SPARSE" if keep else "TILED_FULL",
        TotalPixelMatrixColumns=width,
        TotalPixelMatrixRows=height,
        Columns=TILE,
        Rows=TILE,
        NumberOfFrames=len(places),
        SamplesPerPixel=3,
        BitsAllocated=8,
        BitsStored=8,
        HighBit=7,
        PixelRepresentation=0,
        PlanarConfiguration=0,
        PhotometricInterpretation=colours,
        SharedFunctionalGroupsSequence=[measures],
    )
    made.update(tags)
    frames = [bytes(encode(tiles[place])) for place in places]
    if not uid.UID(syntax).is_compressed:
        made.PixelData = b"".join(frames)
    elif table == "extended":
        made.PixelData, made.ExtendedOffsetTable, made.ExtendedOffsetTableLengths = encaps.encapsulate_extended(frames)
    else:
        made.PixelData = encaps.encapsulate(frames, items, has_bot=table == "basic")
    made.file_meta = FileMetaDataset()
    made.file_meta.TransferSyntaxUID = syntax
    made.save_as(path, enforce_file_format=True)
    return path


def write_czi(path, scenes, downsamples=(1, 2), compression=0, metadata=""):
    """Each scene is a list of focal planes. Subblocks overlap, and the scenes lie side by side, at 0.5 um/px."""

    def segment(kind, content):
        return struct.pack("<16sqq", kind, len(content), len(content)) + content

    encode = {0: lambda rgb: rgb[..., ::-1].tobytes(), 4: lambda rgb: imagecodecs.jpegxr_encode(rgb.copy(), 1.0)}
    encode[5] = lambda rgb: imagecodecs.zstd_encode(encode[0](rgb))
    body, entries = b"", []
    for scene, planes in enumerate(scenes):
        for depth, factor in np.ndindex(len(planes), max(downsamples) + 1):
            level = shrunk(planes[depth], factor) if factor in downsamples else np.zeros((0, 0))
            for top, left in ((y, x) for y in range(0, len(level), 280) for x in range(0, level.shape[1], 280)):
                part = level[top : top + 300, left : left + 300]
                starts = {b"X": left * factor + scene * 5000 - 3000, b"Y": top * factor + 70, b"C": 0, b"S": scene}
                starts |= {b"M": len(entries)} | ({b"Z": depth} if len(planes) > 1 else {})
                pixel_type = 3 if part.dtype == np.uint8 else 4
                entry = struct.pack("<2siqii6xi", b"DV", pixel_type, 544 + len(body), 0, compression, len(starts))
                for name, start in starts.items():
                    stored = {b"X": part.shape[1], b"Y": part.shape[0]}.get(name)
                    entry += struct.pack("<4siifi", name, start, stored * factor if stored else 1, 0, stored or 1)
                data = encode.get(compression, encode[0])(part)
                body += segment(
                    b"ZISRAWSUBBLOCK", (struct.pack("<iiq", 0, 0, len(data)) + entry).ljust(256, b"\0") + data
                )
                entries.append(entry)
    height, width = scenes[0][0].shape[:2]
    distances = "".join(f'<Distance Id="{axis}"><Value>5e-7</Value></Distance>' for axis in "XY")
    image = f"<Image><SizeX>{width}</SizeX><SizeY>{height}</SizeY><SizeS>{len(scenes)}</SizeS></Image>"
    xml = f"<Information>{image}{metadata}</Information><Scaling><Items>{distances}</Items></Scaling>"
    xml = f"<ImageDocument><Metadata>{xml}</Metadata></ImageDocument>".encode()
    directory = segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
    attachments = segment(b"ZISRAWATTDIR", bytes(256))
    at = 544 + np.cumsum([len(body), len(attachments), len(directory)])
    header = struct.pack("<ii44xqq4xq", 1, 0, at[1], at[2], at[0]).ljust(512, b"\0")
    described = segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    path.write_bytes(segment(b"ZISRAWFILE", header) + body + attachments + directory + described)
    return path


def write_zarr(path, planes, version=2, name="", mpp=0.5, channels=None, downsamples=(1, 2), **options):
    """Focal planes as an OME-Zarr image with all five axes; `version` is Zarr's."""
    group = zarr.open_group(path, mode="w", zarr_format=version)
    datasets = []
    for number, factor in enumerate(downsamples):
        data = np.stack([shrunk(plane, factor) for plane in planes]).transpose(3, 0, 1, 2)[None]
        group.create_array(str(number), data=data, **{"chunks": (1, 1, 1, 256, 256)} | options)
        scale = [1, 1, 1, mpp * 1000 * factor, mpp * 1000 * factor]
        datasets.append({"path": str(number), "coordinateTransformations": [{"type": "scale", "scale": scale}]})
    axes = [{"name": axis} for axis in "tcz"] + [{"name": axis, "unit": "nanometer"} for axis in "yx"]
    attributes = {"multiscales": [{"name": name, "axes": axes, "datasets": datasets}]}
    attributes["omero"] = {"channels": channels or []}
    group.attrs.update(attributes if version == 2 else {"ome": attributes})
    return path
