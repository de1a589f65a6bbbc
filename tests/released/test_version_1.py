"""What release 0.1.0 stored opens whole. `version-1.zip` holds a slide, and what that release wrote for it.

The slide is `lesion_slide`'s picture at 4 um/px, and the model folder is `write_colour_model`'s with 64 px tiles at
that scale. The result and the tile store are of `wsi-engine run` and `wsi-engine tile` with `--stain macenko`.
"""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import wsi_engine
from tests.support.processes import wsi_engine as command
from tests.support.results import run, table, tiles
from tests.support.synthetic import lesion_slide
from wsi_engine.pipeline import survey


@pytest.fixture
def old(tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("version-1.zip")) as archive:
        archive.extractall(tmp_path / "old")
    return tmp_path / "old"


def test_a_result_loads_with_every_field_and_file(old):
    result, written = (
        wsi_engine.load(old / "results/slide"),
        json.loads((old / "results/slide/summary.json").read_text()),
    )

    def holds(new, earlier):
        if isinstance(earlier, dict):
            return all(holds(new[name], value) for name, value in earlier.items())
        if isinstance(earlier, list):
            return all(holds(*pair) for pair in zip(new, earlier, strict=True))
        return new == earlier

    del written["output"]
    assert holds(json.loads(result.summary.to_json()), written)
    assert result.label == result.regions[0].label == "invasive" and result.regions[0].outline.area > 0
    assert len(result.tiles) == written["tiles"] and result.heatmap.shape == (5, 6, 4)
    assert result.plot().width >= 900 and "invasive" in result._repr_html_()


def test_a_result_stays_in_the_listings_of_its_folder(old, colour_model):
    run(lesion_slide(old / "new.svs", "benign"), colour_model, old / "results")
    assert {Path(row["slide"]).name: row["label"] for row in table(old / "results")} == {
        "slide.svs": "invasive",
        "new.svs": "benign",
    }


@pytest.mark.parametrize("name", ["slide.svs", "stores/slide/tiles.ome.zarr"])
def test_a_model_folder_gives_the_same_tiles_from_the_slide_and_its_tile_store(old, name, monkeypatch):
    # That slide is painted in smooth, dark colours, which quality control takes for pen.
    monkeypatch.setattr(survey, "set_artefacts_aside", lambda _overview, _mpp, tissue, *_, **__: tissue)
    earlier = wsi_engine.load(old / "results/slide").summary
    summary = run(old / name, old / "model", old / "again", stain="macenko")
    assert (summary.label, summary.model.sha256) == (earlier.label, earlier.model.sha256)
    assert np.abs(tiles(summary) - tiles(earlier)).max() < 1e-4


def test_a_tile_store_is_described(old):
    assert json.loads(command("info", old / "stores/slide/tiles.ome.zarr", "--json").stdout)["stain"] == "macenko"
