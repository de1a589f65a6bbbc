"""The forms here are those that QuPath's own serialisers write."""

import gzip
import json
import math
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pytest
import shapely

from wsi_engine import UsageError
from wsi_engine.geometry.grid import Box
from wsi_engine.slide import annotations
from wsi_engine.slide.annotations import rasterise, read_annotations


def ring(left, top, side):
    return [[left, top], [left + side, top], [left + side, top + side], [left, top + side], [left, top]]


def square(side, left=0):
    return {"type": "Polygon", "coordinates": [ring(left, 0, side)]}


def feature(geometry, **properties):
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def read(tmp_path, content):
    (path := tmp_path / "drawn.geojson").write_text(json.dumps(content))
    return read_annotations(path)


ONE = feature(square(10), objectType="annotation")
ELLIPSE = [[50 + 40 * math.cos(turn), 30 + 20 * math.sin(turn)] for turn in np.linspace(0, 2 * math.pi, 101)]


@pytest.mark.parametrize(
    ("content", "areas"),
    [
        ({"type": "FeatureCollection", "features": [ONE, ONE]}, [100, 100]),
        ([ONE], [100]),
        (ONE, [100]),
        (square(10), [100]),
        (feature(square(10)) | {"properties": None}, [100]),
        (feature(square(10) | {"plane": {"c": -1, "z": 2, "t": 0}}), [100]),
        (feature({"type": "Polygon", "coordinates": [ELLIPSE], "isEllipse": True}), [math.pi * 800]),
        (feature({"type": "Polygon", "coordinates": [ring(0, 0, 10), ring(2, 2, 5)]}), [75]),
        (feature({"type": "MultiPolygon", "coordinates": [[ring(0, 0, 10), ring(2, 2, 5)], [ring(20, 0, 2)]]}), [79]),
        (feature({"type": "Polygon", "coordinates": [[[0, 0], [10, 10], [10, 0], [0, 10], [0, 0]]]}), [50]),
        ([ONE, feature({"type": "MultiPoint", "coordinates": [[1, 2]]}), feature(None)], [100]),
        ([ONE, feature(square(2), objectType="cell"), feature(square(3), objectType="tmaCore")], [100]),
        ([feature(square(10)), feature(square(2), object_type="detection")], [100]),
        ([ONE | {"id": "PathAnnotationObject"}, feature(square(2)) | {"id": "PathCellObject"}], [100]),
        ([feature(square(2), objectType="tile")], [4]),
        ([feature(square(n), objectType="tmaCore", isMissing=n == 5) for n in (3, 5)], [9]),
        ({"root": feature({}, objectType="root", childObjects=[feature(square(20), childObjects=[ONE])])}, [400, 100]),
    ],
)
def test_every_form_of_export(tmp_path, content, areas):
    found = read(tmp_path, content)
    assert [each.outline.area for each in found] == pytest.approx(areas, rel=1e-3)
    assert all(each.outline.is_valid for each in found)


def test_every_form_of_class(tmp_path):
    forms = ["Tumor", {"name": "Tumor", "color": [200, 0, 0]}, {"names": ["Tumor", "Positive"]}, None]
    found = read(tmp_path, [feature(square(1), classification=form) for form in forms])
    assert [each.label for each in found] == ["Tumor", "Tumor", "Tumor: Positive", None]


def packed(tmp_path, text):
    (tmp_path / "a.geojson.gz").write_bytes(gzip.compress(text.encode()))
    with ZipFile(tmp_path / "a.ZIP", "w", ZIP_DEFLATED) as archive:
        archive.writestr("a.geojson", text)
        archive.writestr("__MACOSX/._a.geojson", b"\0\5")
    return tmp_path / "a.geojson.gz", tmp_path / "a.ZIP"


def test_compressed_exports(tmp_path, monkeypatch):
    paths = packed(tmp_path, json.dumps(ONE) + " " * 5000)
    assert [read_annotations(path)[0].outline.area for path in paths] == [100, 100]
    monkeypatch.setattr(annotations, "MAX_BYTES", 2000)
    for path in paths:
        with pytest.raises(UsageError, match="holds more than"):
            read_annotations(path)
        path.write_bytes(path.read_bytes()[:40])
        with pytest.raises(UsageError, match="cannot be unpacked"):
            read_annotations(path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((text, "is not GeoJSON") for text in ("", "7", '"features"', "[[1]]", '{"type": "Blob"}', "[" * 9999)),
        (json.dumps(square(math.inf)), "finite"),
        (json.dumps(square(math.nan)), "is not GeoJSON"),
        ('{"features": []}', "outlines no area"),
        ('{"type": "LineString", "coordinates": [[0, 0], [5, 5]]}', "outlines no area"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_are_refused_in_one_line(tmp_path, text, cause):
    (path := tmp_path / "bad.geojson").write_text(text)
    with pytest.raises(UsageError, match=rf"^{path}: .*{cause}.*Export objects as GeoJSON\.$"):
        read_annotations(path)


def test_a_small_file_that_would_take_gigabytes_to_parse_is_refused(tmp_path):
    for text in ("[" + "[]," * 5_000_000 + "[]]", "<Annotations>" + "<a/>" * 5_000_000 + "</Annotations>"):
        with pytest.raises(UsageError, match="too many vertices"):
            read_annotations(packed(tmp_path, text)[0])


def vertices(tag, *points):
    return "".join(f'<{tag} Order="{order}" X="{x}" Y="{y}"/>' for order, x, y in points)


def test_asaps_xml(tmp_path):
    corners = vertices("Coordinate", (0, 100, 100), (2, "110,5", 110), (1, "110,5", 100), (3, 100, 110))
    kinds = (("Polygon", "tumour"), ("Rectangle", "None"), ("PointSet", "cells"))
    body = "".join(f'<Annotation Type="{a}" PartOfGroup="{b}">{corners}</Annotation>' for a, b in kinds)
    (path := tmp_path / "a.xml").write_text(f"<ASAP_Annotations>{body}</ASAP_Annotations>", encoding="utf-8-sig")
    found = read_annotations(path)
    assert [(each.outline.area, each.label) for each in found] == [(105, "tumour"), (105, None)]
    assert found[0].on_canvas
    assert annotations.in_slide_pixels(found[0].outline, Box(30, 40, 900, 900)).bounds == (70, 60, 80.5, 70)


def test_imagescopes_xml(tmp_path):
    def region(options, *points):
        return f"<Region {options}><Vertices>{vertices('Vertex', *((0, *each) for each in points))}</Vertices></Region>"

    regions = [
        region('Type="0" Text="in situ"', *ring(0, 0, 10)),
        region('Type="0" NegativeROA="1"', *ring(2, 2, 5)),
        region('Type="2"', (20, 20), (40, 30)),
        region('Type="4"', (0, 0), (9, 9)),
    ]
    text = f'<Annotations><Annotation Name="Tumor"><Regions>{"".join(regions)}</Regions></Annotation></Annotations>'
    (path := tmp_path / "a.xml").write_text(text, encoding="utf-16")
    found = read_annotations(path)
    assert [each.label for each in found] == ["in situ", "Tumor"]
    assert [each.outline.area for each in found] == pytest.approx([75, math.pi * 50], rel=0.01)


@pytest.mark.parametrize("text", ["", "<OME/>", '<!DOCTYPE a [<!ENTITY b "c">]><Annotations/>'])
def test_other_xml_is_refused(tmp_path, text):
    (path := tmp_path / "a.xml").write_text(text)
    with pytest.raises(UsageError, match="is not ASAP's or ImageScope's XML"):
        read_annotations(path)


def test_rasterise_keeps_holes_and_scales_each_axis():
    mask = rasterise(shapely.Polygon(ring(0, 0, 80), [ring(20, 20, 40)]), (200, 100), (20, 10))
    expected = np.zeros((20, 10), bool)
    expected[:16, :4], expected[4:12, 1:3] = True, False
    assert np.array_equal(mask, expected)
