import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support.processes import COMMAND, wsi_engine

CONTRACT = {"format_version", "slide", "output", "status", "error", "label", "scope", "carcinoma", "needs_review"}
CONTRACT |= {"probabilities", "votes", "quality", "area_mm2", "regions", "tiles", "mpp"}
CONTRACT |= {"model", "settings", "versions", "seconds"}


def test_a_run_prints_a_short_result_and_writes_every_file(tmp_path, colour_model, slide):
    done = wsi_engine("run", "slide.svs", "--model", colour_model, cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.startswith("slide.svs: invasive (whole slide)\n")
    assert "research" in done.stderr
    names = {"summary.json", "heatmap.ome.zarr", "tiles.csv", "tiles.geojson", "regions.geojson", "overlay.jpg"}
    names |= {"quality.geojson"}
    assert {path.name for path in (tmp_path / "results/slide").iterdir()} >= names | {"report.html"}
    assert {path.name for path in (tmp_path / "results").iterdir()} >= {"slides.csv", "index.html"}


def test_json_is_a_line_a_slide_and_a_failure_is_exit_1(tmp_path, colour_model, slide):
    done = wsi_engine("run", "gone.svs", slide, "--model", colour_model, "--json", cwd=tmp_path)
    failed, ok = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, failed["status"], failed["label"], ok["label"]) == (1, "failed", None, "invasive")
    assert set(failed) >= CONTRACT and ok == json.loads((tmp_path / "results/slide/summary.json").read_text())
    assert (ok["slide"], ok["output"]) == (str(slide), str(tmp_path / "results/slide"))
    assert f"{tmp_path}/gone.svs: no such file. Check the path." in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("flags", [("--overlap", 1), ("--model", "nothing"), ("--stain", "x"), ("-o", "slide.svs")])
def test_a_wrong_call_is_exit_2(tmp_path, colour_model, slide, flags):
    done = wsi_engine("run", slide, "--model", colour_model, *flags, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "") and "Traceback" not in done.stderr and str(flags[1]) in done.stderr


def test_a_terminal_shows_a_progress_bar(tmp_path, colour_model, slide):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "run", slide, "--model", colour_model, "--overlap", "0.8", "-o", tmp_path / "out"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):
            while part := terminal.read(4096):
                shown += part
    assert b"slide.svs" in shown and "━".encode() in shown


def test_info_gives_the_size_scale_and_levels(slide):
    facts = json.loads(wsi_engine("info", slide, "--json").stdout)
    assert (facts["size_px"], facts["mpp"], len(facts["levels"])) == ([1500, 1200], [1, 1], 2)
    assert "1500 x 1200" in wsi_engine("info", slide).stdout


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [(["--help"], {"numpy", "pydantic"}), (["run", "slide.svs"], {"distributed", "wsi_training", "wsi_flows"})],
)
def test_a_command_imports_only_what_it_needs(tmp_path, slide, arguments, unwanted):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "wsi_engine", *arguments],
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "typer" in imported
    assert not imported & {"torch", "prefect", "onnx", *unwanted}


def test_info_fails_on_a_damaged_slide_also_with_json(tmp_path, slide):
    cut = tmp_path / slide.name
    cut.write_bytes(slide.read_bytes()[:-2000])
    done = wsi_engine("info", cut, "--json")
    assert json.loads(done.stdout)["damage"] and done.returncode == 1
