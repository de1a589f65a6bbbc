import json
import shutil
import signal
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import openslide
import pytest
import simplejpeg
from shapely.geometry import shape

import wsi_engine
from tests.support.processes import COMMAND
from tests.support.results import table
from tests.support.synthetic import corrupt_tile, lesion_slide, write_scenes
from tests.support.viewing import ask, served
from wsi_engine.errors import UsageError
from wsi_engine.storage.output_folder import check_results

BOW_TIE = [[200, 200], [400, 400], [400, 200], [-50, 400]]


@pytest.fixture
def output(slide, colour_model, tmp_path):
    (tmp_path / "list.csv").write_text("path,group\nslide.svs,a")
    return wsi_engine.run_many(tmp_path / "list.csv", model=colour_model, output=tmp_path / "out")[0].output.parent


def decide(address, name="slide", **change):
    key = json.loads(ask(f"{address}{name}/decisions")[1])["key"]
    status, content = ask(f"{address}{name}/decisions", {"key": key} | change)
    return json.loads(content) if status == 200 else (status, content.decode())


def tile(address, name, place):
    status, content = ask(f"{address}{name}/tiles/{place}.jpg")
    return simplejpeg.decode_jpeg(content).astype(int) if status == 200 else status


def test_the_command_prints_an_address_and_stops_on_ctrl_c(output):
    def allow_ctrl_c():  # a shell's background jobs inherit it as ignored
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with subprocess.Popen(
        [*COMMAND, "view", output, "--no-browser"], stdout=subprocess.PIPE, text=True, preexec_fn=allow_ctrl_c
    ) as process:
        try:
            address = process.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:") and b"slide.svs" in ask(address)[1]
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    for folder, cause in ((output / "slide", "one slide's"), (output.parent, "other output"), (output / "x", "no res")):
        with pytest.raises(UsageError, match=cause):
            check_results(folder)


def test_serves_only_the_results_and_only_to_their_page(output):
    shutil.copytree(output / "slide", output.parent / "other")
    (output / "link").symlink_to(output.parent / "other")
    (output / "notes.txt").write_text("mine")
    with served(output) as (address, once):
        origin = address.rsplit("/", 2)[0]
        assert [ask(once)[0], ask(once)[0]] == [302, 403]
        assert ask(address, Host="localhost:1", Origin="http://localhost:1")[0] == 200
        refused = [ask(f"{origin}/"), ask(f"{origin}/guess/slide/report.html"), ask(address, Host="other.example")]
        refused += [ask(f"{address}slide/decisions", {"key": ""}, Origin=each) for each in ("null", "http://localhost")]
        assert {status for status, _ in refused} == {403}
        hidden = ["notes.txt", "../slide.svs", "..%2Fother/report.html", "link/report.html", "%00/report.html"]
        hidden += ["slide/.wsi-engine-slide", "slide/tiles/1/6/0.jpg", "slide/tiles/0/0/0.jpg"]
        assert {ask(address + path)[0] for path in hidden} == {404}


def test_tiles_are_the_slides_own_pixels_or_are_withheld(output, slide, colour_model, tmp_path):
    store = wsi_engine.tile(lesion_slide(tmp_path / "stored.svs", "benign"), model=colour_model, output=tmp_path / "t")
    cut = corrupt_tile(lesion_slide(tmp_path / "cut.svs"), 0, 600, 600)
    scenes = write_scenes(tmp_path / "two.ome.tif", "normal", "invasive")
    wsi_engine.run_many([store, cut, scenes], model=colour_model, output=output)
    with served(output) as (address, _):
        for name in ("slide", "stored"):
            with openslide.OpenSlide(tmp_path / f"{name}.svs") as opened:
                wanted = np.asarray(opened.read_region((512, 256), 0, (256, 256)))[..., :3]
            assert np.abs(tile(address, name, "1/2/1") - wanted).mean() < 2
        assert tile(address, "slide", "4/1/1").shape == (44, 119, 3)
        assert (tile(address, "cut", "1/2/2")[:200, :200].max(axis=2) < 60).mean() > 0.4
        first, second = sorted(path.name for path in output.glob("*scene*"))
        assert tile(address, first, "1/1/1")[50, 50, 0] > 200 > 130 > tile(address, second, "1/1/1")[50, 50, 0]

        for change, cause in ((lambda: lesion_slide(slide, "benign"), "has changed"), (slide.unlink, "slide.svs")):
            change()
            assert cause in json.loads(ask(f"{address}slide/slide")[1])["problem"]
            assert tile(address, "slide", "1/2/1") == 500
        # A slide that was not read whole is never cleared.
        assert decide(address, "cut", region=1, label="normal")["outcome"].startswith("After review: no label")


def test_decisions_outlast_a_rerun_but_not_their_slide(output, slide, colour_model):
    def reviewed():
        row = table(output)[0]
        return [row.get(name) for name in ("label", "reviewed_label", "decisions", "regions_undecided")]

    with served(output) as (address, _):
        assert "Reload" in decide(address, key="stale", region=1, label="normal")[1]
        wrong = [{"region": 1, "label": "x"}, {"region": 9}, {"outline": [[0, 0], [5, 5], [9, 9]]}, {"outline": [[0]]}]
        assert {decide(address, **{"label": "normal"} | change)[0] for change in wrong} == {400}
        decide(address, region=1, label="invasive")
        decide(address, region=1, label="normal")
        assert b"After review: normal, 1 of 1 regions decided" in ask(address)[1]
        drawn = decide(address, outline=BOW_TIE, label="benign")["findings"][-1]["decision"]
        decide(address, decision=drawn, label="in_situ")
    assert reviewed() == ["invasive", "in_situ", "2", "0"]
    cohort = wsi_engine.load_cohort(output)
    assert cohort.regions[["label", "decision", "reviewed_label"]].values.tolist() == [
        ["invasive", "dismissed", "normal"]
    ]
    assert cohort.patients[["label", "reviewed_label"]].values.tolist() == [["invasive", "in_situ"]]
    file = output / "slide/decisions.geojson"
    features = json.loads(saved := file.read_bytes())["features"]
    assert [each["properties"]["name"] for each in features] == ["dismissed", "added"]
    for feature in features:
        assert shape(feature["geometry"]).is_valid and shape(feature["geometry"]).bounds[0] >= 0
        assert feature["properties"]["objectType"] == "annotation" and feature["properties"]["classification"]["color"]

    wsi_engine.run(slide, model=colour_model, output=output, overlap=0.5)
    assert reviewed() == ["invasive", "in_situ", "2", "0"]
    wsi_engine.run(lesion_slide(slide, "benign"), model=colour_model, output=output)
    assert reviewed()[0] == "benign" and not reviewed()[1] and file.read_bytes() == saved

    file.write_bytes(saved[:50])
    with served(output) as (address, _):
        key = wsi_engine.load(file.parent).summary.key
        status, content = ask(f"{address}slide/decisions", {"key": key, "region": 1, "label": "normal"})
    assert status == 400 and b"cannot be read" in content and file.read_bytes() == saved[:50]


def test_a_result_of_release_0_1_takes_decisions(tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[1] / "released/version-1.zip") as archive:
        archive.extractall(tmp_path)
    with served(tmp_path / "results") as (address, _):
        assert decide(address, region=1, label="benign")["outcome"].startswith("After review: benign")
