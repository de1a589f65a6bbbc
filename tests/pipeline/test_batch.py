"""Many slides: names, reruns, failures, and two runs at once."""

import os
import shutil
import subprocess
import threading
from pathlib import Path

import psutil
import pytest

import wsi_engine
from tests.support.colour_model import write_colour_model
from tests.support.processes import COMMAND
from tests.support.results import run, table
from tests.support.synthetic import COLOURS, lesion_slide
from wsi_engine.summary import Summary


def written(summary):
    return Path(summary.output, "summary.json").stat().st_mtime_ns


def run_all(inputs, model, output, **options):
    return [result.summary for result in wsi_engine.run_many(inputs, model=model, output=output, **options)]


def test_a_bad_slide_fails_alone_and_other_files_are_listed_as_skipped(tmp_path, colour_model, slide):
    (tmp_path / "bad.svs").write_bytes(slide.read_bytes()[999:])
    for name in ("slide.txt", "._slide.svs", "other.vsi"):
        shutil.copy(slide if name != "slide.txt" else __file__, tmp_path / name)
    (tmp_path / "other.vsi").write_bytes(b"II*\0" + bytes(99))
    expected = {"slide.svs": "ok", "bad.svs": "failed", "other.vsi": "failed"}
    expected |= {"slide.txt": "skipped", "._slide.svs": "skipped"}
    for _ in range(2):  # the second time, the results lie in the folder that is searched
        run_all(tmp_path, colour_model, tmp_path / "out")
        assert {Path(row["slide"]).name: row["status"] for row in table(tmp_path / "out")} == expected
    assert sorted(path.name for path in (tmp_path / "out").iterdir() if (path / "summary.json").exists()) == [
        "bad",
        "other",
        "slide",
    ]


@pytest.mark.parametrize("together", [True, False])
def test_slides_of_like_names_keep_separate_results(tmp_path, colour_model, together):
    names = ["a/s.svs", "b/s.svs", "a/s.tiff", "a/s.1.svs", "a/s.2.svs", "a/slides.csv.svs", "a/x.zarr.svs", "a/...svs"]
    labels = {tmp_path / name: list(COLOURS)[index % 4] for index, name in enumerate(names)}
    for path, label in labels.items():
        path.parent.mkdir(exist_ok=True)
        lesion_slide(path, label)
    for inputs in [list(labels)] if together else labels:
        run_all(inputs, colour_model, tmp_path / "out")
    rows = table(tmp_path / "out")
    assert {Path(row["slide"]): row["label"] for row in rows} == labels
    assert all(Path(row["output"]).parent == tmp_path / "out" and ".zarr" not in row["output"] for row in rows)


@pytest.mark.parametrize(
    "name", ["=1+1.svs", "<b>{{x}} é#%.SVS", 'a,"b\nc.svs', os.fsdecode(b"caf\xe9.svs"), "n" * 250 + ".svs"], ids=ascii
)
def test_any_name_works(tmp_path, colour_model, slide, name):
    summary = run(slide.rename(tmp_path / name), colour_model, tmp_path / "out")
    assert (summary.label, Summary.read(Path(summary.output)).slide) == ("invasive", str(tmp_path / name))
    (row,) = table(tmp_path / "out")
    assert not any(cell.startswith(("=", "+", "-", "@")) for cell in row.values())


def test_a_rerun_redoes_only_what_has_changed(tmp_path, colour_model, slide):
    out = tmp_path / "out"
    last = written(run(slide, colour_model, out))

    def redone(model=colour_model, **options):
        nonlocal last
        before, last = last, written(run(slide, model, out, **options))
        return last != before

    assert not redone() and not redone(workers=1) and not redone(overlap=0)
    for options in ({"overlap": 0.5}, {"stain": "macenko"}, {"fusion": "max"}, {"mpp": 0.9}, {}):
        assert redone(**options)
    (out / "slide/tiles.csv").write_text("minx")
    assert redone()
    shutil.rmtree(out / "slide/heatmap.ome.zarr/0")
    assert redone()
    (out / "slide/summary.json").write_text("{")
    assert redone()
    lesion_slide(slide, "benign")
    assert redone() and table(out)[0]["label"] == "benign"
    assert redone(write_colour_model(tmp_path / "other", description="changed"))


def test_a_run_replaces_only_what_it_wrote(tmp_path, colour_model, slide):
    out = tmp_path / "out"
    (out / "slide").mkdir(parents=True)
    (out / "slide/overlay.jpg").write_text("mine")
    folder = Path(run(slide, colour_model, out).output)
    (folder / "notes.txt").write_text("mine too")
    assert run(slide, colour_model, out, overlap=0.5).output == str(folder)
    assert ((out / "slide/overlay.jpg").read_text(), (folder / "notes.txt").read_text()) == ("mine", "mine too")
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/slides.csv").write_text(f"path\n{slide}\n")
    with pytest.raises(wsi_engine.UsageError, match="would replace it"):
        run(tmp_path / "lists/slides.csv", colour_model, tmp_path / "lists")


def test_a_slide_that_now_fails_loses_its_label_but_not_its_earlier_outputs(tmp_path, colour_model, slide):
    folder = Path(run(slide, colour_model, tmp_path / "out").output)
    earlier, seconds = (folder / "tiles.csv").read_bytes(), Summary.read(folder).seconds
    for _ in range(2):
        assert run(slide, colour_model, tmp_path / "out", mpp=9).status == Summary.read(folder).status == "failed"
        (kept,) = (folder / "previous").iterdir()
        assert (kept / "tiles.csv").read_bytes() == earlier and not (folder / "tiles.csv").exists()
        assert Summary.read(kept).label == "invasive"
    assert run(slide, colour_model, tmp_path / "out").seconds == seconds  # brought back, not computed again
    assert (folder / "tiles.csv").read_bytes() == earlier and not (folder / "previous").exists()


def test_an_output_that_someone_edited_is_put_aside_not_lost(tmp_path, colour_model, slide):
    folder = Path(run(slide, colour_model, tmp_path / "out").output)
    (folder / "regions.geojson").write_text("my corrections")
    run(slide, colour_model, tmp_path / "out")
    assert [path.read_text() for path in (folder / "changed").iterdir()] == ["my corrections"]
    assert "invasive" in (folder / "regions.geojson").read_text()


def test_two_runs_into_one_folder_do_each_slide_once(tmp_path, colour_model):
    (tmp_path / "in").mkdir()
    for index in range(8):
        lesion_slide(tmp_path / f"in/{index}.svs", list(COLOURS)[index % 4])
    command = [*COMMAND, "run", tmp_path / "in", "--model", colour_model, "-o", tmp_path / "out", "--json"]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (each.communicate()[0] for each in runs)
    assert [each.returncode for each in runs] == [0, 0]
    assert first == second  # down to the seconds that each slide took
    assert [row["label"] for row in table(tmp_path / "out")] == list(COLOURS) * 2


def test_files_and_threads_do_not_pile_up(tmp_path, colour_model, slide):
    run(slide, colour_model, tmp_path / "warm")
    files, threads = psutil.Process().num_fds(), set(threading.enumerate())
    paths = [lesion_slide(tmp_path / f"{kind}.svs", compression=kind) for kind in ("jpeg", "lzw", "webp")]
    (tmp_path / "cut.svs").write_bytes(slide.read_bytes()[:-3000])
    run_all([*paths, tmp_path / "cut.svs"], colour_model, tmp_path / "out")
    assert psutil.Process().num_fds() <= files
    # Zarr's event loop keeps one pool for the process. It has a limit, and grows to it whenever writes happen to meet.
    new = [thread.name for thread in set(threading.enumerate()) - threads]
    assert [name for name in new if not name.startswith("asyncio_")] == []
