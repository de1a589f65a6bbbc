"""Whatever ends a run, the next one keeps its work and ends with the results of an unbroken run."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import wsi_engine
from tests.support.results import outcome, run, table
from tests.support.synthetic import lesion_slide
from wsi_engine.backends.onnx import OnnxBackend
from wsi_engine.outputs import writers
from wsi_engine.storage.checkpoint import Log
from wsi_engine.summary import Summary

# Loaded by every Python process that the test starts, the engine's own included.
FAULTS = """
import os, signal, threading, time
from wsi_engine.pipeline import run as stages
score, survey, blocks = stages.score, stages.survey_slide, []
stages.survey_slide = lambda reader, *rest: os.abort() if "poison" in reader.info.path.name else survey(reader, *rest)
def faulty(job, prepared):
    if job.path.name == "indigestible.svs":
        os.abort()
    with open(os.environ["SCORED"], "a") as file:
        print(len(prepared.block.tiles), file=file)
    blocks.append(prepared.block.index)
    if len(blocks) == int(os.environ.get("END_AT", -1)):
        time.sleep(0.2)
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))
        time.sleep(1)
    return score(job, prepared)
stages.score = faulty
"""


@pytest.fixture
def faulty(tmp_path, colour_model):
    """Run the command line with faults, and give its exit code and the tiles that it began to score."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(FAULTS)
    scored = tmp_path / "site/scored"

    def call(*arguments, command="run", **variables):
        scored.write_text("")
        env = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "SCORED": str(scored)} | variables
        done = wsi_engine(command, *arguments, "--model", colour_model, "-o", tmp_path / "out", env=env)
        assert "Traceback" not in done.stderr
        return done.returncode, sum(map(int, scored.read_text().split()))

    return call


@pytest.mark.parametrize(("sign", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)], ids=["kill", "ctrl-c"])
def test_a_rerun_scores_only_the_rest(tmp_path, colour_model, slide, faulty, sign, code):
    unbroken = run(slide, colour_model, tmp_path / "unbroken", overlap=0.5, stain="macenko")
    earlier = run(slide, colour_model, tmp_path / "out")
    before = outcome(earlier)
    options = (slide, "--overlap", 0.5, "--stain", "macenko")
    ended, first = faulty(*options, "--workers", 1, END_AT="16", SIGNAL=str(int(sign)))
    assert ended == code and unbroken.tiles / 2 < first < unbroken.tiles
    assert outcome(Summary.read(tmp_path / "out/slide")) == before
    ended, second = faulty(*options, "--workers", 3)
    assert ended == 0 and unbroken.tiles <= first + second <= unbroken.tiles + 16  # the block under way is redone
    assert outcome(Summary.read(tmp_path / "out/slide")) == outcome(unbroken)
    assert not list((tmp_path / "out/.wsi-engine/work").iterdir())


def test_a_slide_that_crashes_the_process_fails_alone_on_the_rerun(tmp_path, faulty):
    paths = [lesion_slide(tmp_path / name) for name in ("a.svs", "poison.svs", "z.svs")]
    assert faulty(*paths)[0] == -signal.SIGABRT
    for _ in range(2):
        assert faulty(*paths)[0] == 1
        assert [row["status"] for row in table(tmp_path / "out")] == ["ok", "failed", "ok"]
    assert "died" in table(tmp_path / "out")[1]["error"]


def test_the_same_holds_for_tiling(tmp_path, faulty):
    paths = [lesion_slide(tmp_path / name) for name in ("a.svs", "poison.svs", "z.svs")]
    assert faulty(*paths, command="tile")[0] == -signal.SIGABRT
    assert faulty(*paths, command="tile")[0] == 1
    assert sorted(path.parents[1].name for path in tmp_path.glob("out/*/tiles.ome.zarr/manifest.json")) == ["a", "z"]


def test_tiling_a_slide_does_not_clear_it_of_having_crashed_a_run(tmp_path, faulty):
    path = lesion_slide(tmp_path / "indigestible.svs")
    assert [faulty(path, command=command)[0] for command in ("run", "tile", "run")] == [-signal.SIGABRT, 0, 1]


def test_work_that_a_finished_run_did_not_live_to_remove_is_removed(tmp_path, colour_model, slide):
    script = f"""
import os, wsi_engine, wsi_engine.pipeline.guarded as guarded
guarded.remove = lambda _: os._exit(9)
wsi_engine.run({str(slide)!r}, model={str(colour_model)!r}, output={str(tmp_path / "out")!r})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert list((tmp_path / "out/.wsi-engine/work").iterdir())
    assert run(slide, colour_model, tmp_path / "out").status == "ok"
    assert not list((tmp_path / "out/.wsi-engine/work").iterdir())


@pytest.mark.parametrize("during", ["scoring", "writing"])
def test_a_full_disk_loses_neither_finished_blocks_nor_earlier_results(
    tmp_path, colour_model, slide, monkeypatch, during
):
    unbroken = run(slide, colour_model, tmp_path / "unbroken", overlap=0.5)
    before = outcome(run(slide, colour_model, tmp_path / "out"))
    append, appended = Log.append, []

    def fill_up(log, record):
        if len(appended) == 9:
            with log._path.open("ab") as file:
                file.write(b"\n0badf00d[9,[[0.1")
            raise OSError(errno.ENOSPC, "No space left on device")
        append(log, record)
        appended.append(len(record[1]))

    with monkeypatch.context() as patch:
        if during == "scoring":
            patch.setattr(Log, "append", fill_up)
        else:
            patch.setattr(writers, "write_tiles_csv", lambda *_: Path("/dev/full").write_text("x"))
        failed = run(slide, colour_model, tmp_path / "out", overlap=0.5)
    assert failed.status == "failed" and "No space left" in failed.error
    assert outcome(Summary.read(tmp_path / "out/slide")) == before

    predict, scored = OnnxBackend.predict, []
    monkeypatch.setattr(OnnxBackend, "predict", lambda self, tiles: scored.extend(tiles) or predict(self, tiles))
    assert outcome(run(slide, colour_model, tmp_path / "out", overlap=0.5)) == outcome(unbroken)
    assert len(scored) == (unbroken.tiles - sum(appended) if during == "scoring" else 0)


@pytest.mark.parametrize("renames", [1, 4, 9])
def test_a_death_between_two_renames_is_made_good(tmp_path, colour_model, slide, renames):
    expected = outcome(run(slide, colour_model, tmp_path / "unbroken", overlap=0.5))
    run(slide, colour_model, tmp_path / "out")
    script = f"""
import itertools, os, pathlib, wsi_engine
rename, count = pathlib.Path.rename, itertools.count()
pathlib.Path.rename = lambda *paths: os._exit(9) if next(count) == {renames} else rename(*paths)
wsi_engine.run({str(slide)!r}, model={str(colour_model)!r}, output={str(tmp_path / "out")!r}, overlap=0.5)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert not (tmp_path / "out/slide/summary.json").exists()
    assert outcome(run(slide, colour_model, tmp_path / "out", overlap=0.5)) == expected


def test_a_slide_that_changes_while_it_is_read_gets_no_label(tmp_path, colour_model, slide, monkeypatch):
    predict = OnnxBackend.predict
    monkeypatch.setattr(OnnxBackend, "predict", lambda self, tiles: os.utime(slide, (1, 1)) or predict(self, tiles))
    assert "changed while it was read" in run(slide, colour_model, tmp_path / "out").error
