"""Slides are read in a child process, so that one that crashes its decoder costs no other."""

import logging
import os
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest

import wsi_engine
from tests.support.processes import wait_until, with_site
from tests.support.processes import wsi_engine as command
from tests.support.results import outcome, run, table
from tests.support.synthetic import lesion_slide
from wsi_engine.execution.child import Child, DiedError

pytestmark = pytest.mark.usefixtures("isolated")

POISON = """
import os
from wsi_engine.slide.mosaic import Mosaic
read = Mosaic.read
Mosaic.read = lambda self, *rest: os.abort() if "poison" in self._reader.info.path.name else read(self, *rest)
"""


@pytest.fixture
def paths(tmp_path):
    return [lesion_slide(tmp_path / name) for name in ("a.svs", "poison.svs", "y.svs", "z.svs")]


def test_a_crash_costs_only_its_own_slide_on_the_first_run(tmp_path, colour_model, paths):
    done = command("run", *paths, "--model", colour_model, "-o", tmp_path / "out", env=with_site(tmp_path, POISON))
    rows = table(tmp_path / "out")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert [row["label"] or row["status"] for row in rows] == ["invasive", "failed", "invasive", "invasive"]
    assert "died (exit code -6)" in rows[1]["error"]


def test_the_same_holds_for_tiling(tmp_path, colour_model, paths):
    env = with_site(tmp_path, POISON)
    assert command("tile", *paths[1:3], "--model", colour_model, "-o", tmp_path / "out", env=env).returncode == 1
    assert [path.parents[1].name for path in tmp_path.glob("out/*/tiles.ome.zarr/manifest.json")] == ["y"]


def test_python_outlives_a_crash_and_follows_the_callers_folder(tmp_path, colour_model, paths, monkeypatch, caplog):
    monkeypatch.setenv("PYTHONPATH", with_site(tmp_path, POISON)["PYTHONPATH"])
    with pytest.raises(wsi_engine.SlideError, match="died"):
        wsi_engine.run(paths[1], model=colour_model, output=tmp_path / "out")
    caplog.set_level(logging.INFO, "wsi_engine")
    first, children = run(paths[0], colour_model, tmp_path / "out"), psutil.Process().children()
    assert "Backend: onnx" in caplog.text

    monkeypatch.chdir(tmp_path)
    second = wsi_engine.run("a.svs", model=colour_model, output="here")
    assert second.output == tmp_path / "here/a" and outcome(second.summary) == outcome(first)
    assert psutil.Process().children() == children  # the same one served both
    with pytest.raises(wsi_engine.UsageError, match="no such model"):
        wsi_engine.run("a.svs", model="absent")


def test_a_child_that_stalls_is_given_up():
    with Child() as child, pytest.raises(DiedError, match="no answer"):
        list(child.call(signal.pause, timeout_s=0.2))
    assert child.has_ended


def test_a_child_gives_what_its_function_yields_whatever_that_prints():
    with Child() as child:
        assert list(child.call(partial(map, print, "ab"))) == [None, None]
        with pytest.raises(DiedError, match="exit code 7"):
            list(child.call(partial(os._exit, 7)))


def test_a_child_does_not_outlive_a_killed_parent():
    script = """
import signal
from wsi_engine.execution.child import Child
Child().start(signal.pause)
print(flush=True)
signal.pause()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (child,) = psutil.Process(parent.pid).children()
        parent.kill()
    wait_until(lambda: not child.is_running() or child.status() == "zombie", 20)
