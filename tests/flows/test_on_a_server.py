"""The flows and the commands against one real server, which the last test restarts."""

import base64
import io
import multiprocessing
import os
import shutil
import signal
import threading
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from markdown_it import MarkdownIt
from PIL import Image

import wsi_engine
from tests.flows import scenarios
from tests.flows.servers import TIMEOUT_S, Process, Server, copy_slowly, eventually, scan_ready
from tests.support import results
from tests.support.processes import COMMAND
from tests.support.processes import wsi_engine as command
from tests.support.synthetic import corrupt_tile, lesion_slide, write_scenes
from wsi_engine.slide.sources import find_one
from wsi_engine.storage.output_folder import SlideFolder
from wsi_flows.liveness import marked_alive

ODD_NAME = "{{ 7*7 }} {x} <b>=1+1 $ref |é *a*.svs"
STAGES = ["survey", "plan", "tile", "infer", "fuse", "publish"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("prefect")) as server:
        server.api.wait()
        yield server


@pytest.fixture(scope="module")
def in_prefect(server):
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, scenarios.enter, (server.client_env,)) as pool:
        yield lambda *arguments, **parameters: pool.submit(*arguments, **parameters).result(TIMEOUT_S)


@pytest.fixture
def options(tmp_path, colour_model):
    return {"output": tmp_path / "out", "model": colour_model}


def tasks_of(server, run, count):
    """By stage. The server learns of tasks a little later, through events."""

    def ended():
        tasks = [task for task in server.api.of_run("task_runs", run) if task["end_time"]]
        return len(tasks) >= count and tasks

    return {task["name"].split()[0]: task for task in sorted(eventually(ended), key=lambda task: task["start_time"])}


def stores(output):
    return list(output.rglob("tiles.ome.zarr"))


def test_a_flow_gives_the_engines_result_through_six_tasks(server, in_prefect, tmp_path, options):
    slide = lesion_slide(tmp_path / ODD_NAME)
    result = in_prefect(scenarios.call, "slide", slide, overlap=0.25, **options)

    direct = results.run(slide, options["model"], tmp_path / "direct", overlap=0.25)
    assert results.outcome(result.summary) == results.outcome(direct)
    assert [row["label"] for row in results.table(options["output"])] == ["invasive"]
    assert not stores(options["output"])
    (run,) = server.api.runs(tmp_path)
    assert (run["name"], run["state_name"]) == (ODD_NAME, "Completed")
    assert [task["name"] for task in tasks_of(server, run, 6).values()] == [f"{each} {ODD_NAME}" for each in STAGES]

    artifacts = {each["type"]: each["data"] for each in server.api.of_run("artifacts", run)}
    cells = [token.children for token in MarkdownIt("js-default", {"html": True}).parse(artifacts["markdown"])]
    texts = [cell[0].content for cell in cells if cell and [token.type for token in cell] == ["text"]]
    assert {str(slide), "invasive (whole slide)"} <= set(texts)
    with Image.open(io.BytesIO(base64.b64decode(artifacts["image"].partition(",")[2]))) as picture:
        assert 100 < max(picture.size) <= 768


def test_a_flow_gives_a_result_for_each_scene(in_prefect, tmp_path, options):
    path = write_scenes(tmp_path / "a.ome.tif", "normal", "invasive")
    assert [each.label for each in in_prefect(scenarios.call, "slide", path, **options)] == ["normal", "invasive"]


def test_tiles_are_kept_when_asked_for_and_follow_the_slide(in_prefect, slide, options):
    in_prefect(scenarios.call, "slide", slide, **options)
    in_prefect(scenarios.call, "slide", slide, keep_tiles=True, **options)
    (store,) = stores(options["output"])
    lesion_slide(slide, "benign")
    assert in_prefect(scenarios.call, "slide", slide, keep_tiles=True, **options).label == "benign"
    assert in_prefect(scenarios.call, "slide", store, **options).label == "benign"
    assert stores(options["output"]) == [store]


@pytest.mark.parametrize("keep_tiles", [False, True])
def test_the_users_own_store_is_left_alone(in_prefect, slide, options, keep_tiles):
    store = wsi_engine.tile(slide, stain="reinhard", **options)
    before = {path: path.stat().st_mtime_ns for path in store.rglob("*")}
    assert in_prefect(scenarios.call, "slide", slide, keep_tiles=keep_tiles, **options).label == "invasive"
    assert {path: path.stat().st_mtime_ns for path in store.rglob("*")} == before
    assert stores(options["output"]) == [store]


def test_a_passing_fault_is_retried(server, in_prefect, slide, tmp_path, options):
    assert in_prefect(scenarios.with_full_disk, 2, slide, **options).label == "invasive"
    tasks = tasks_of(server, server.api.runs(tmp_path)[0], 6)
    assert [task["run_count"] for task in tasks.values()] == [1, 1, 3, 1, 1, 1]


def test_damage_that_passes_is_tried_again(in_prefect, slide, options):
    result, failed = in_prefect(scenarios.with_a_moments_dropout, slide, **options)
    assert failed and result.label == "invasive"


def test_a_fault_that_outlasts_the_retries_is_not_the_slides(server, in_prefect, slide, tmp_path, options):
    assert "No space left" in in_prefect(scenarios.with_full_disk, 9, slide, **options)
    assert server.api.runs(tmp_path)[0]["state_name"] == "Failed"
    assert results.table(options["output"])[0]["status"] == "failed"


def test_a_bad_slide_is_not_retried(server, in_prefect, tmp_path, options):
    (bad := tmp_path / os.fsdecode(b"bad\xff.svs")).write_bytes(b"no slide")
    assert in_prefect(scenarios.call, "slide", bad.as_uri(), **options).startswith("SlideError")
    (run,) = server.api.runs(tmp_path)
    assert run["state_name"] == "BadSlide" and "damaged" in run["state"]["message"]
    assert tasks_of(server, run, 1)["survey"]["run_count"] == 1
    assert results.table(options["output"])[0]["status"] == "failed"


def test_a_slide_that_changes_under_its_run_gets_no_label(server, in_prefect, slide, tmp_path, options):
    assert "changed while it was read" in in_prefect(scenarios.with_change_during_inference, slide, **options)
    (run,) = server.api.runs(tmp_path)
    assert run["state_name"] == "Failed" and tasks_of(server, run, 5)["fuse"]["run_count"] == 1
    assert results.table(options["output"])[0]["label"] == ""


def test_a_slide_that_changed_in_the_queue_is_not_read(server, in_prefect, slide, tmp_path, options):
    in_prefect(scenarios.call, "slide", slide, stamp="an earlier one", **options)
    assert server.api.runs(tmp_path)[0]["state_name"] == "Superseded"
    assert not options["output"].exists()


def test_wrong_parameters_are_refused(in_prefect, slide, options):
    assert "--overlap 2 is out of range" in in_prefect(scenarios.call, "slide", slide, overlap=2, **options)
    assert "ovrelap" in in_prefect(scenarios.call, "slide", slide, ovrelap=0.5, **options)


def test_a_signed_link_is_not_stored_with_its_run(server, in_prefect, tmp_path, options):
    link = f"https://slides.invalid{tmp_path}/a.svs"
    for name, given in (("slide", f"{link}?token=SECRET"), ("cohort", [f"{link}?token=SECRET"])):
        assert "--overlap" in in_prefect(scenarios.call, name, given, overlap=2, **options)  # so nothing is fetched
    runs = str(server.api.runs(tmp_path))
    assert runs.count(f"'{link}'") == 2 and "SECRET" not in runs


def test_inference_holds_a_gpu_slot_and_frees_one_that_the_server_lost(server, in_prefect, slide, options):
    result, taken = in_prefect(scenarios.on_a_gpu, slide, **options)
    limit = "/v2/concurrency_limits/wsi-gpu"
    assert (result.label, taken) == ("invasive", [1])
    assert (server.api.get(limit)["limit"], server.api.get(limit)["active_slots"]) == (1, 0)

    server.api.call(limit, {"active_slots": 1}, "PATCH")
    result, taken = in_prefect(scenarios.on_a_gpu, lesion_slide(slide, "benign"), wait_s=1, **options)
    assert (result.label, taken) == ("benign", [1])
    assert server.api.get(limit)["active_slots"] == 0


def test_in_a_cohort_a_bad_slide_fails_alone(server, in_prefect, tmp_path, options):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.svs").write_bytes(b"no slide")
    (folder / "notes.txt").write_text("hello")
    lesion_slide(folder / "b.svs", "benign")
    assert "1 of 3 slides failed" in in_prefect(scenarios.call, "cohort", [folder], **options)
    assert [row["status"] for row in results.table(options["output"])] == ["failed", "ok", "skipped"]

    lesion_slide(folder / "a.svs")
    again = in_prefect(scenarios.call, "cohort", [folder], **options)
    assert [result.label for result in again] == ["invasive", "benign", None]
    run = server.api.runs(tmp_path)[-1]
    assert tasks_of(server, run, 7)["publish"]["name"] == "publish a.svs"
    assert "wsi-cohort" in [each["key"] for each in server.api.of_run("artifacts", run)]


@pytest.mark.parametrize("state", ["PENDING", "RUNNING"])
def test_a_run_without_a_process_is_declared_crashed(server, in_prefect, tmp_path, state):
    flow = server.api.call("/flows/", {"name": "abandoned"})
    run_id = server.api.call("/flow_runs/", {"flow_id": flow["id"], "state": {"type": state}})["id"]
    assert in_prefect(scenarios.judge, run_id, tmp_path, grace_s=1000) == "busy"
    with marked_alive(tmp_path, run_id):
        assert in_prefect(scenarios.judge, run_id, tmp_path, grace_s=0) == "busy"
    assert in_prefect(scenarios.judge, run_id, tmp_path, grace_s=0) == "broken"
    assert server.api.get(f"/flow_runs/{run_id}")["state_name"] == "Crashed"
    assert in_prefect(scenarios.judge, str(uuid.uuid4()), tmp_path, grace_s=0) == "broken"


def test_a_wrong_password_is_a_wrong_call(server, tmp_path, options):
    env = server.client_env | {"PREFECT_API_AUTH_STRING": "tester:wrong"}
    done = command("flows", "watch", tmp_path, "-o", options["output"], "--model", options["model"], env=env)
    assert done.returncode == 2 and "PREFECT_API_AUTH_STRING" in done.stderr


def test_each_scan_ends_with_one_result_through_restarts(server, tmp_path, colour_model):
    """Slow copies, one corrupt, into a folder that holds the results; the watcher, a run and the server are killed."""
    (scans := tmp_path / "scans").mkdir()
    output, api = scans / "results", server.api
    common = ["-o", output, "--model", colour_model, "--backend", "onnx"]
    content = {
        label: lesion_slide(tmp_path / "x.svs", label).read_bytes() for label in ("benign", "in_situ", "invasive")
    }
    content["corrupt"] = corrupt_tile(lesion_slide(tmp_path / "x.svs"), 0, 600, 500).read_bytes()
    watch = [*COMMAND, "flows", "watch", scans, "--settle", 1, *common]
    with (
        Process([*COMMAND, "flows", "serve", *common], server.client_env, tmp_path / "serve.log") as serve,
        Process(watch, server.client_env, tmp_path / "watch.log") as watcher,
        ThreadPoolExecutor() as copies,
    ):
        # The writer pauses for longer than the settling time, and the watcher is killed meanwhile.
        most = len(content["benign"]) * 9 // 10
        copy_slowly(content["benign"][:most], scans / ODD_NAME)
        watcher.wait_for("Waiting up to")
        watcher.stop(signal.SIGKILL)
        copy_slowly(content["benign"][most:], scans / ODD_NAME)

        # This one's run is held at the slide's lock, so that it is surely Running when it and the server are killed.
        copy_slowly(content["in_situ"], held := scans / "held.svs")
        with SlideFolder(output, find_one(held)).locked(threading.Event()):
            watcher.start()
            watcher.wait_for(": benign (whole slide)")
            stuck = eventually(lambda: [run for run in api.runs(held) if run["state_name"] == "Running"])[0]
            slow = copies.submit(copy_slowly, content["corrupt"], scans / "corrupt.svs", pause_s=0.5)
            server.stop(signal.SIGKILL)
            for process in psutil.Process(serve.popen.pid).children(recursive=True):
                process.kill()
        copy_slowly(content["invasive"], scans / "while down.svs")
        watcher.wait_for("no scan is lost")
        slow.result()
        server.start()
        watcher.wait_for(": in situ (whole slide)")
        watcher.wait_for(": invasive (whole slide)")
        watcher.wait_for("was not read whole")

        # An event starts a run too, with the deployment's defaults.
        announced = shutil.copy(scans / "while down.svs", tmp_path / ODD_NAME)
        api.call("/events", [scan_ready(announced)])
        eventually(lambda: [run for run in api.runs(tmp_path / "{{") if run["state_name"] == "Completed"])
        family = psutil.Process(serve.popen.pid).children(recursive=True)
        assert (serve.stop(), watcher.stop(signal.SIGINT)) == (0, 0)
        assert family and not [each for each in family if each.is_running() and each.status() != "zombie"]

    assert {Path(row["slide"]): (row["status"], row["label"]) for row in results.table(output)} == {
        scans / ODD_NAME: ("ok", "benign"),
        held: ("ok", "in_situ"),
        scans / "corrupt.svs": ("incomplete", ""),
        scans / "while down.svs": ("ok", "invasive"),
        announced: ("ok", "invasive"),
    }
    assert len(list(output.glob("*/summary.json"))) == 5 and not stores(output)
    assert api.runs(held)[0]["id"] == stuck["id"]
    states = {}
    for run in api.runs(tmp_path):
        states.setdefault(Path(run["parameters"]["path"]), []).append(run["state_name"])
    assert states == {
        scans / ODD_NAME: ["Completed"],
        held: ["Crashed", "Completed"],
        scans / "corrupt.svs": ["BadSlide"],
        scans / "while down.svs": ["Completed"],
        announced: ["Completed"],
    }
