"""Whatever ends a run, the next one keeps its work and ends with the results of an unbroken run."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import with_site, wsi_engine
from tests.support.results import outcome, run
from wsi_engine.backends.onnx import OnnxBackend
from wsi_engine.outputs import writers
from wsi_engine.storage.checkpoint import Checkpoint
from wsi_engine.summary import Summary

FAULTS = """
import os, time
from wsi_engine.execution import threads
from wsi_engine.storage import checkpoint
checkpoint._SAVE_EVERY_S = 0
finish, blocks = threads.finish, []
def faulty(block, prepared):
    with open(os.environ["SCORED"], "a") as file:
        print(len(block.parts[0].boxes), file=file)
    blocks.append(block.index)
    if len(blocks) == int(os.environ.get("END_AT", -1)):
        os.kill(os.getppid(), int(os.environ["SIGNAL"]))
        time.sleep(60)
    return finish(block, prepared)
threads.finish = faulty
"""


@pytest.fixture
def faulty(tmp_path, colour_model):
    """Run the command line with faults, and give its exit code and the tiles that it began to score."""
    scored = tmp_path / "scored"

    def call(*arguments, **variables):
        scored.write_text("")
        env = with_site(tmp_path, FAULTS, SCORED=str(scored), **variables)
        done = wsi_engine("run", *arguments, "--model", colour_model, "-o", tmp_path / "out", env=env)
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


def test_work_that_a_finished_run_did_not_live_to_remove_is_removed(tmp_path, colour_model, slide):
    script = f"""
import os, wsi_engine, wsi_engine.pipeline as pipeline
pipeline.batch._for_a_child = lambda _: None
pipeline.Job.clean_up = lambda _: os._exit(9)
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
    save, saved = Checkpoint.save, []

    def fill_up(checkpoint):
        if len(saved) == 9:
            raise OSError(errno.ENOSPC, "No space left on device")
        saved.extend(len(tiles) for tiles, *_ in checkpoint._unsaved)
        save(checkpoint)

    with monkeypatch.context() as patch:
        if during == "scoring":
            patch.setattr(Checkpoint, "save", fill_up)
            patch.setattr("wsi_engine.storage.checkpoint._SAVE_EVERY_S", 0)
        else:
            patch.setattr(writers, "write_tiles_csv", lambda *_: Path("/dev/full").write_text("x"))
        failed = run(slide, colour_model, tmp_path / "out", overlap=0.5)
    assert failed.status == "failed" and "No space left" in failed.error
    assert outcome(Summary.read(tmp_path / "out/slide")) == before

    predict, scored = OnnxBackend.predict, []
    monkeypatch.setattr(OnnxBackend, "predict", lambda self, tiles: scored.extend(tiles) or predict(self, tiles))
    assert outcome(run(slide, colour_model, tmp_path / "out", overlap=0.5)) == outcome(unbroken)
    assert len(scored) == (unbroken.tiles - sum(saved) if during == "scoring" else 0)


@pytest.mark.parametrize("renames", [1, 4, 9])
def test_a_death_between_two_renames_is_made_good(tmp_path, colour_model, slide, renames):
    expected = outcome(run(slide, colour_model, tmp_path / "unbroken", overlap=0.5))
    run(slide, colour_model, tmp_path / "out")
    script = f"""
import itertools, os, pathlib, wsi_engine.pipeline
wsi_engine.pipeline.batch._for_a_child = lambda _: None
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
