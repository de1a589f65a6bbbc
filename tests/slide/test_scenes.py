"""A file with several scenes gives a result for each, and none is dropped or left stale."""

import json

import pytest

import wsi_engine
from tests.support import processes
from tests.support.results import table
from tests.support.synthetic import write_scenes
from wsi_engine.options import Options
from wsi_engine.pipeline import Engine, Slide, each_scene, stored_scenes
from wsi_engine.slide.sources import find_one


@pytest.fixture
def options(tmp_path, colour_model):
    return {"model": colour_model, "output": tmp_path / "out"}


def test_each_scene_has_a_folder_and_a_row_and_run_gives_the_most_severe(tmp_path, options):
    path = write_scenes(tmp_path / "a.ome.tif", "normal", "invasive", "benign")
    assert (wsi_engine.run(path, **options).label, wsi_engine.run(path, **options).summary.scene) == ("invasive", 2)
    results = wsi_engine.run_many(path, **options)
    assert [(each.output.name, each.label, each.scope) for each in results] == [
        ("a.ome-scene1", "normal", "scene"),
        ("a.ome-scene2", "invasive", "scene"),
        ("a.ome-scene3", "benign", "scene"),
    ]
    assert [row["scene"] for row in table(options["output"])] == ["1", "2", "3"]
    assert "a.ome.tif, scene 2 of 3" in (options["output"] / "index.html").read_text()


def test_a_label_does_not_outlive_its_scene(tmp_path, options):
    for labels in (["normal"], ["benign", "normal", "normal"], ["invasive", "benign"], ["in_situ"]):
        wsi_engine.run(write_scenes(tmp_path / "a.ome.tif", *labels), **options)
        assert [row["label"] for row in table(options["output"])] == labels


@pytest.mark.parametrize("labels", [["normal"], ["normal", "benign"]])
def test_a_finished_file_is_not_opened_again(tmp_path, options, monkeypatch, labels):
    wsi_engine.run(path := write_scenes(tmp_path / "a.ome.tif", *labels), **options)
    monkeypatch.setattr("wsi_engine.pipeline.scenes.count_scenes", lambda _: pytest.fail("it was opened"))
    with Engine(Options(**options)) as engine:
        slide = Slide(engine, find_one(path))
        assert each_scene(lambda scene: [scene.jobs[0].finished().label], slide) == labels
        assert [scene.jobs[0].finished().label for scene in stored_scenes(slide)] == labels


def test_each_scene_gets_a_tile_store_that_knows_its_scope(tmp_path, options):
    stores = wsi_engine.tile(write_scenes(tmp_path / "a.ome.tif", "normal", "invasive"), **options)
    results = wsi_engine.run_many(stores, **options | {"output": tmp_path / "scored"})
    assert [(each.label, each.scope) for each in results] == [("normal", "scene"), ("invasive", "scene")]


def test_an_empty_scene_hides_no_label_and_one_that_fails_hides_only_a_reassuring_one(tmp_path, options):
    assert wsi_engine.run(write_scenes(tmp_path / "a.ome.tif", None, "normal"), **options).label == "normal"
    assert wsi_engine.run(write_scenes(tmp_path / "a.ome.tif", "in_situ", "grey"), **options).label == "in_situ"
    with pytest.raises(wsi_engine.SlideError, match="scene 2: is not brightfield"):
        wsi_engine.run(write_scenes(tmp_path / "a.ome.tif", "normal", "grey"), **options)
    wsi_engine.run(write_scenes(tmp_path / "a.ome.tif", "normal"), **options)
    assert [row["status"] for row in table(options["output"])] == ["ok"]


def test_the_command_line_gives_a_line_of_json_for_each_scene(tmp_path, options):
    path = write_scenes(tmp_path / "a.ome.tif", "normal", "invasive")
    done = processes.wsi_engine("run", path, "--json", "--model", options["model"], "-o", options["output"])
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(line["scene"], line["label"]) for line in lines] == [(1, "normal"), (2, "invasive")]
    lines = [json.loads(line) for line in processes.wsi_engine("info", path, "--json").stdout.splitlines()]
    assert [line["size_px"] for line in lines] == [[640, 512], [704, 512]]
