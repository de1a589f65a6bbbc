import json

import simplejpeg

import wsi_engine
from tests.support.synthetic import COLOURS, lesion_slide
from tests.support.viewing import ask, served


def test_the_viewer_reads_a_remote_slide(server, colour_model, tmp_path):
    lesion_slide(server.folder / "a.svs")
    wsi_engine.run("s3://bucket/a.svs", model=colour_model, output=tmp_path / "out")
    with served(tmp_path / "out") as (address, _):
        assert "problem" not in json.loads(ask(f"{address}a/slide")[1])
        tile = simplejpeg.decode_jpeg(ask(f"{address}a/tiles/1/2/2.jpg")[1])
    assert abs(tile.mean(axis=(0, 1)) - COLOURS["invasive"]).max() < 10
