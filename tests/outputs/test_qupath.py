"""The import script in real Groovy, with stand-ins for QuPath."""

import json
import shutil
import subprocess
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest

import wsi_engine
from tests.support.by_hand import FEATURES, VALUES, analyse, write
from tests.support.synthetic import corrupt_tile, lesion_slide, write_scenes
from wsi_engine.common.names import QUPATH_SCRIPT

QUOTED = 'it\'s ${1+1} "x".1.svs'


@pytest.fixture(scope="module")
def root(tmp_path_factory, colour_model):
    root = tmp_path_factory.mktemp("qupath")
    slides = {"a/s.svs": "invasive", "b/s.svs": "benign", QUOTED: "in_situ", "cut.svs": "benign"}
    for name, label in slides.items():
        (root / "slides" / name).parent.mkdir(parents=True, exist_ok=True)
        lesion_slide(root / "slides" / name, label)
    corrupt_tile(root / "slides/cut.svs", 0, 200, 200)
    lesion_slide(root / "slides/unscaled.svs", mpp=None)
    write_scenes(root / "slides/two.ome.tif", "invasive", "benign")
    store = wsi_engine.tile(lesion_slide(root / "stored.svs"), model=colour_model, output=root / "stores")
    wsi_engine.run_many([root / "slides", store], model=colour_model, output=root / "results")
    for card in (VALUES, FEATURES):
        (root / f"{card.output}.svs").touch()
        analysis = analyse(card, np.ones((2, 3, card.channels)), name=f"{card.output}.svs")
        write(analysis, root / "results" / card.output)
    return root


def test_a_run_leaves_the_script_as_shipped(root):
    assert (root / "results" / QUPATH_SCRIPT).read_text() == (files("wsi_engine.outputs") / QUPATH_SCRIPT).read_text()


@pytest.mark.skipif(not shutil.which("groovy"), reason="needs Groovy on PATH")
def test_each_image_gets_its_own_result_once(root):
    (root / "other").mkdir()
    lesion_slide(root / "other" / QUOTED, "normal")
    (root / "slides/a").rename(root / "a")
    (root / "slides/b").rename(root / "b")
    shutil.copy(root / "a/s.svs", root / "s.svs")
    steps = {
        "moved": {"image": "a/s.svs"},
        "again": {"image": "a/s.svs"},
        "edited": {"image": "a/s.svs", "reclassify": "mine"},
        "exported": {"image": "a/s.svs", "export": True},
        "namesake": {"image": "b/s.svs"},
        "untouched": {"image": "b/s.svs", "export": True},
        "ambiguous": {"image": "s.svs"},
        "cropped": {"image": f"slides/{QUOTED}", "width": 1400},
        "quoted": {"image": f"slides/{QUOTED}"},
        "stranger": {"image": f"other/{QUOTED}"},
        "incomplete": {"image": "slides/cut.svs"},
        "failed": {"image": "slides/unscaled.svs"},
        "stored": {"image": "stored.svs"},
        "values": {"image": "values.svs", "width": 600, "height": 400},
        "scene": {"image": "slides/two.ome.tif", "width": 704, "height": 512},
        "features": {"image": "features.svs"},
    }
    (root / "steps.json").write_text(
        json.dumps([step | {"image": str(root / step["image"])} for step in steps.values()])
    )
    stand_in = Path(__file__).with_name("qupath_stand_in.groovy")
    done = subprocess.run(
        ["groovy", stand_in, root / "results" / QUPATH_SCRIPT, root / "steps.json"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    seen = dict(zip(steps, map(json.loads, done.stdout.splitlines()), strict=True))

    assert seen["moved"]["entry"] == "invasive (slide)" and seen["moved"]["regions"] == ["invasive"]
    assert seen["again"] == seen["moved"] and seen["moved"]["tiles"] >= 63
    assert seen["edited"]["regions"] == ["mine", "invasive"]
    assert [json.loads(file.read_text()) for file in root.glob("results/*/from-qupath.geojson")] == [["mine"]]
    assert "exported 1 annotations" in seen["exported"]["said"] and "nothing exported" in seen["untouched"]["said"]
    assert [seen[name]["regions"] for name in ("namesake", "quoted", "stored")] == [
        ["benign"],
        ["in_situ"],
        ["invasive"],
    ]
    assert seen["scene"]["entry"] == "benign (scene)"
    assert seen["incomplete"]["entry"] == "incomplete, no label (slide), needs review"
    assert (seen["values"]["entry"], seen["values"]["tiles"]) == ("values only, no label (slide)", 6)
    assert "gives features" in seen["features"]["said"]
    refused = {"ambiguous": "several results", "cropped": "1400 x 1200", "stranger": "no result", "failed": "no scale"}
    for name, cause in refused.items():
        assert cause in seen[name]["said"] and not seen[name]["tiles"]
