"""A rerun loses nothing, and leaves nothing stale."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import shapely

import wsi_engine
from tests.support.colour_model import write_colour_model
from tests.support.processes import wsi_engine as command
from tests.support.results import outcome, run, table
from tests.support.synthetic import lesion_slide, picture, write_tiff
from wsi_engine.slide import fingerprint


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_a_result_of_another_scope_model_or_setting_is_kept_and_comes_back(tmp_path, out, colour_model, slide, caplog):
    roi, first = tmp_path / "roi.geojson", run(slide, colour_model, out)
    expected, kept = outcome(first), []
    for box in ((130, 130, 400, 400), (500, 380, 900, 770)):  # under one name, as when it is exported again
        roi.write_text(json.dumps(shapely.geometry.mapping(shapely.box(*box))))
        kept.append(run(slide, colour_model, out, roi=roi))
    kept.append(run(slide, write_colour_model(tmp_path / "other", name="other"), out))
    assert (again := run(slide, colour_model, out)).seconds == first.seconds and outcome(again) == expected

    places = list((out / "slide/previous").iterdir())
    assert {wsi_engine.load(place).summary.key for place in places} == {summary.key for summary in kept}
    assert all(len(wsi_engine.load(place).tiles) and str(place) in caplog.text for place in places)
    assert [row["scope"] for row in table(out)] == ["slide"]


@pytest.mark.parametrize("name", ["regions.geojson", "summary.json", "heatmap.ome.zarr/.zattrs"])
@pytest.mark.parametrize("then", ["touch", "another setting"])
def test_an_edit_of_the_same_length_is_kept(out, colour_model, slide, name, then):
    path = Path(run(slide, colour_model, out).output, name)
    before = path.stat()
    path.write_text(edited := path.read_text().replace("invasive", "INVASIVE"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    if then == "another setting":
        run(slide, colour_model, out, overlap=0.5)
    os.utime(slide, (1, 1))
    assert run(slide, colour_model, out).label == "invasive" and "INVASIVE" not in path.read_text()
    assert edited in [each.read_text() for each in out.rglob(f"*{path.name}")]


def test_an_edited_table_is_kept_and_an_untouched_one_is_not(tmp_path, out, colour_model, slide, caplog):
    for _ in range(2):
        run(slide, colour_model, out)
    assert not (out / "changed").exists()
    (out / "slides.csv").write_text(edited := (out / "slides.csv").read_text().replace("\n", ",my notes\n"))
    run(lesion_slide(tmp_path / "changed.svs"), colour_model, out)
    (kept,) = (out / "changed").iterdir()
    assert kept.read_text() == edited and str(kept) in caplog.text and len(table(out)) == 2


def test_a_replaced_slide_loses_its_label_even_on_a_full_disk(out, colour_model, slide):
    assert run(lesion_slide(slide, "normal"), colour_model, out).label == "normal"
    lesion_slide(slide, "invasive")

    def fill_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    assert command("run", slide, "--model", colour_model, "-o", out, preexec_fn=fill_disk).returncode == 1
    in_sight = [path.name for folder in (out, out / "slide") for path in folder.glob("[!.]*") if path.is_file()]
    assert in_sight == []
    assert run(slide, colour_model, out).label == "invasive" and not (out / "slide/previous").exists()


def test_a_label_is_withdrawn_where_no_folder_can_be_made(out, colour_model, slide, monkeypatch):
    run(lesion_slide(slide, "normal"), colour_model, out)
    (out / "slide/regions.geojson").write_text("mine")
    lesion_slide(slide, "invasive")
    mkdir = os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda path, *_: mkdir(path) if Path(path).exists() else mkdir("/dev/full/x"))
    assert run(slide, colour_model, out).status == "failed"
    assert [path.read_text() for path in (out / "slide").glob("[!.]*")] == ["mine"] and table(out) == []


@pytest.mark.parametrize("budget", [32 << 20, 1 << 20])
def test_a_file_of_the_same_size_and_time_is_analysed_again(tmp_path, out, colour_model, budget, monkeypatch):
    monkeypatch.setattr(fingerprint, "_BUDGET_BYTES", budget)

    def write(label):
        pixels = picture(1200, 1000, ("normal", (0, 0, 1200, 1000)), (label, (512, 384, 896, 768)))
        os.utime(path := write_tiff(tmp_path / "a.tif", pixels, compression=None), (9, 9))
        return path

    first = run(write("normal"), colour_model, out)
    (tmp_path / "a.tif").chmod(0o600)
    assert run(tmp_path / "a.tif", colour_model, out).seconds == first.seconds
    run(tmp_path / "a.tif", colour_model, out, overlap=0.5)
    assert (first.label, run(write("invasive"), colour_model, out).label) == ("normal", "invasive")
    assert [path.name.endswith("-of-replaced-file") for path in (out / "a/previous").iterdir()] == [True]


def test_a_default_scale_fills_only_gaps_and_a_contradiction_needs_review(tmp_path, out, colour_model):
    (scans := tmp_path / "scans").mkdir()
    lesion_slide(scans / "bare.svs", mpp=None), lesion_slide(scans / "stated.svs")
    bare, stated = wsi_engine.run_many(scans, model=colour_model, output=out)
    assert "--default-mpp" in bare.error and not stated.needs_review
    for scale in (0.5, 0.9):
        bare, again = (
            each.summary for each in wsi_engine.run_many(scans, model=colour_model, output=out, default_mpp=scale)
        )
        assert (bare.mpp, bare.geometry.mpp_source, again) == (scale, "default", stated.summary)
    assert run(scans / "bare.svs", colour_model, out).status == "failed"

    assert not run(scans / "stated.svs", colour_model, out, mpp=1.05).needs_review
    wrong = run(scans / "stated.svs", colour_model, out, mpp=2)
    assert wrong.needs_review and any("2 um/px" in text and "implies 1." in text for text in wrong.quality.findings)


def test_a_users_folder_is_never_taken_and_a_slide_among_results_is_run(tmp_path, colour_model):
    (scans := tmp_path / "scans").mkdir()
    (scans / "case1").mkdir()
    first = run(lesion_slide(scans / "case1.svs"), colour_model, scans)
    assert list((scans / "case1").iterdir()) == []
    later = [lesion_slide(folder / f"later-{folder.name}.svs") for folder in (scans / "case1", Path(first.output))]
    found = wsi_engine.run_many(scans, model=colour_model, output=scans)
    assert {each.slide: each.label for each in found} == dict.fromkeys([scans / "case1.svs", *later], "invasive")


@pytest.mark.parametrize("new_name", ["archive/slide.svs", "renamed.svs"])
def test_a_moved_slide_is_listed_once_and_a_copy_twice(tmp_path, out, colour_model, slide, new_name):
    run(slide, colour_model, out)
    (tmp_path / "archive").mkdir()
    moved = run(slide.rename(tmp_path / new_name), colour_model, out)
    assert [row["slide"] for row in table(out)] == [moved.slide] and Path(moved.output).name == Path(new_name).stem
    run(shutil.copy(moved.slide, tmp_path / "copy.svs"), colour_model, out)
    assert len(table(out)) == 2


def test_a_total_row_is_no_slide(tmp_path, out, colour_model, slide):
    (tmp_path / "list.csv").write_text("path,count\nslide.svs,1\nTOTAL:,1\n")
    assert run(tmp_path / "list.csv", colour_model, out).label == "invasive"


def test_the_report_that_is_mailed_names_no_folder(tmp_path, data, out, colour_model):
    folder = shutil.copytree(data / "slides/dicom-cmu1", tmp_path / "DOE_JANE_1961")
    store = wsi_engine.tile(folder, model=colour_model, output=tmp_path / "stores")
    for source in (folder, store):
        summary = run(source, colour_model, out)
        assert summary.status == "ok" and "DOE_JANE" not in Path(summary.output, "report.html").read_text()
