"""The watcher's decisions, on real files, with a clock and a queue that the test moves by hand."""

import os
import shutil
import time
import uuid
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import wsi_engine
from tests.support import results
from tests.support.colour_model import write_colour_model
from tests.support.object_store import ObjectStore
from tests.support.synthetic import lesion_slide, overwrite, picture, write_scenes, write_tiff
from wsi_engine.common.remote import client
from wsi_engine.common.remote.path import as_path
from wsi_engine.errors import TransientError
from wsi_engine.options import Options
from wsi_engine.pipeline.engine import Engine
from wsi_engine.slide.opening import open_slide
from wsi_engine.slide.sources import find_one
from wsi_engine.storage.output_folder import SlideFolder, prepare_output
from wsi_flows.parameters import path_as_text, path_from_text
from wsi_flows.watch import arrivals, probe, watcher
from wsi_flows.watch.watcher import Outcome, Watcher

SETTLE_S, PATIENCE_S = 30, 600


class Queue:
    """Stands for the server: one run for each idempotency key."""

    def __init__(self):
        self.runs, self.paths, self.states, self.is_down = {}, [], {}, False

    def start(self, path, stamp, idempotency_key):
        if self.is_down:
            raise TransientError("The server is down.")
        if idempotency_key not in self.runs:
            self.runs[idempotency_key] = run_id = uuid.uuid4()
            self.paths.append(path)
            self.states[run_id] = Outcome("queued")
        return self.runs[idempotency_key]

    def outcomes(self, run_ids):
        return {run_id: self.states[run_id] for run_id in run_ids}

    def end_all(self, kind):
        self.states = {
            run_id: Outcome(kind, "why") if state.kind == "queued" else state for run_id, state in self.states.items()
        }


class Lab:
    def __init__(self, root, model, engines):
        self.scans, self.output, self.model = root / "scans", root / "out", model
        self.scans.mkdir()
        self.queue, self.now, self._engines = Queue(), 0.0, engines
        self.restart()

    def restart(self, **options):
        prepare_output(self.output)
        engine = self._engines.enter_context(Engine(Options(output=self.output, model=self.model, **options)))
        self.watcher = Watcher(self.scans, engine, self.queue, settle_s=SETTLE_S, patience_s=PATIENCE_S)

    def wait(self, seconds=SETTLE_S):
        """Gives the names of all that has been handed over so far."""
        self.watcher.step()
        self.now += seconds
        self.watcher.step()
        return [path.name for path in self.queue.paths]

    def work(self):
        """Do what the last run would."""
        source = find_one(self.queue.paths[-1])
        results.run(source.path, self.model, self.output)
        self.queue.end_all("concluded")

    def rows(self):
        self.watcher.close()
        return {Path(row["slide"]).name: row["status"] for row in results.table(self.output)}


@pytest.fixture
def lab(tmp_path, colour_model, monkeypatch):
    with ExitStack() as engines:
        lab = Lab(tmp_path, colour_model, engines)
        clock = SimpleNamespace(monotonic=lambda: lab.now, time=lambda: lab.now)
        monkeypatch.setattr(arrivals, "time", clock)
        monkeypatch.setattr(watcher, "time", clock)
        # The same examination, without a process for each.
        monkeypatch.setattr(watcher, "probe", lambda paths, mpp: {path: probe._examine(path, mpp) for path in paths})
        yield lab


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    return lesion_slide(tmp_path_factory.mktemp("slide") / "slide.svs").read_bytes()


def test_a_scan_is_handed_over_once_after_it_has_settled(lab, content):
    (lab.scans / "a.svs").write_bytes(content)
    os.utime(lab.scans / "a.svs", (1, 1))  # as a copy that keeps its times
    assert lab.wait(SETTLE_S - 1) == []
    assert lab.wait(1) == ["a.svs"]
    lab.restart()
    assert lab.wait() == ["a.svs"]
    lab.work()
    lab.wait()
    shutil.rmtree(lab.output / "a")  # as when results are moved to an archive
    lab.restart()
    assert lab.wait(PATIENCE_S) == ["a.svs"]


@pytest.mark.parametrize("preallocated", [False, True])
def test_a_paused_copy_that_opens_is_waited_for(lab, preallocated):
    path = write_tiff(lab.scans / "a.tiff", picture(600, 600, ("normal", (0, 0, 600, 600))))
    content = path.read_bytes()
    cut = len(content) - 500
    path.write_bytes(content[:cut] + bytes(500 * preallocated))
    open_slide(path).close()
    assert lab.wait(PATIENCE_S - 1) == []
    before = path.stat()
    time.sleep(0.02)  # a tick of the file system's clock
    overwrite(path, cut, content[cut:])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as shares that hold the time back
    assert lab.wait(SETTLE_S - 1) == []
    assert lab.wait(1) == ["a.tiff"]


def test_a_file_that_stays_damaged_gets_its_verdict_and_a_replaced_one_is_new(lab, content):
    (lab.scans / "a.svs").write_bytes(content[:100])
    assert lab.wait(PATIENCE_S) == ["a.svs"]
    lab.work()
    assert lab.wait(10**6) == ["a.svs"] and lab.rows() == {"a.svs": "failed"}
    (lab.scans / "a.svs").write_bytes(content)
    assert lab.wait() == ["a.svs"] * 2
    lab.work()
    assert lab.rows() == {"a.svs": "ok"}


def test_new_permissions_start_no_second_run_and_redo_no_result(lab, content):
    (path := lab.scans / "a.svs").write_bytes(content)
    lab.wait()
    time.sleep(0.02)
    path.chmod(0o400)
    assert lab.wait() == ["a.svs"]
    lab.work()
    assert lab.wait() == ["a.svs"]


def test_other_files_are_listed_and_temporary_ones_and_results_are_not(lab, content):
    lab.output = lab.scans
    lab.restart()
    for name in ("a.svs", "b.svs.part", ".c.svs.Xy12", ".snapshot/d.svs"):
        (lab.scans / name).parent.mkdir(exist_ok=True)
        (lab.scans / name).write_bytes(content)
    (lab.scans / "other.pdf").write_text("a report")
    lab.wait()
    lab.work()
    assert lab.wait(PATIENCE_S) == ["a.svs"]
    assert lab.rows() == {"a.svs": "ok", "other.pdf": "skipped"}


def test_two_watchers_share_one_run(lab, content):
    (lab.scans / "a.svs").write_bytes(content)
    first = lab.watcher
    lab.restart()
    lab.queue.is_down = True
    first.step()
    lab.wait()
    first.step()
    lab.queue.is_down = False
    first.step()
    assert lab.wait() == ["a.svs"]


def test_a_share_that_goes_away_costs_nothing_and_is_mentioned_once(lab, content, caplog):
    (lab.scans / "a.svs").write_bytes(content)
    lab.wait()
    lab.work()
    away = lab.scans.rename(lab.scans.with_name("away"))
    (away / "b.svs").write_bytes(content)
    assert lab.wait() == ["a.svs"] and caplog.text.count("Waiting") == 1
    lab.scans.mkdir()  # its empty mount point
    lab.wait()
    away.replace(lab.scans)
    assert lab.wait() == ["a.svs", "b.svs"]


def test_a_scan_that_leaves_without_a_result_is_named_and_runs_when_it_is_back(lab, content, caplog):
    for name in ("done.svs", "queued.svs"):
        (lab.scans / name).write_bytes(content)
        lab.wait()
        if name == "done.svs":
            lab.work()
    (lab.scans / "notes.txt").write_text("no slide")
    lab.wait()
    away = lab.scans.rename(lab.scans.with_name("away"))
    lab.scans.mkdir()
    lab.wait()
    assert [line for line in caplog.messages if "left the folder" in line] == [
        f"{lab.scans / 'queued.svs'}: left the folder before it had a result. Put it back to have it analysed."
    ]
    lab.queue.end_all("broken")
    away.replace(lab.scans)
    lab.wait()
    assert lab.wait() == ["done.svs", "queued.svs", "queued.svs"]


def test_broken_runs_are_tried_again_ever_more_slowly_and_never_end_in_silence(lab, content):
    (lab.scans / "a.svs").write_bytes(content)
    lab.wait()
    for runs, delay_s in enumerate(watcher._RETRY_DELAYS_S, 1):
        lab.queue.end_all("broken")
        assert len(lab.wait(delay_s - 1)) == runs
        assert lab.rows() == ({"a.svs": "failed"} if runs >= 3 else {})
        assert len(lab.wait(1)) == runs + 1
    lab.queue.end_all("broken")
    assert len(lab.wait(10**6)) == 8
    lab.watcher.close()
    assert "8 runs ended without a result (why)" in results.table(lab.output)[0]["error"]


def test_a_run_that_broke_after_publishing_is_not_repeated(lab, content):
    (lab.scans / "a.svs").write_bytes(content)
    lab.wait()
    lab.queue.end_all("broken")
    lab.work()
    assert lab.wait(10**6) == ["a.svs"]


def test_a_result_that_went_elsewhere_does_not_count(lab, content, caplog):
    (lab.scans / "a.svs").write_bytes(content)
    lab.wait()
    lab.queue.end_all("concluded")
    assert lab.wait() == ["a.svs"] * 2 and "do the workers share that folder" in caplog.text


def test_a_cancelled_run_is_respected_and_listed(lab, content):
    (lab.scans / "a.svs").write_bytes(content)
    lab.wait()
    lab.queue.end_all("cancelled")
    assert lab.wait(10**6) == ["a.svs"] and lab.rows() == {"a.svs": "failed"}


def test_other_settings_and_a_new_output_folder_need_new_runs(lab, content):
    (lab.scans / "a.svs").write_bytes(content)
    for runs, fusion in enumerate(("majority", "max", "majority"), 1):
        lab.restart(fusion=fusion)
        assert len(lab.wait()) == runs
    shutil.rmtree(lab.output)
    lab.restart()
    assert len(lab.wait()) == 4


def test_a_new_scan_does_not_queue_behind_thousands_of_old_ones(lab, content):
    (first := lab.scans / "0000.svs").write_bytes(content)
    for number in range(1, 2000):
        os.link(first, lab.scans / f"{number:04}.svs")
    results.run(first, lab.model, lab.output)
    assert lab.wait() == ["0001.svs", "0002.svs"]
    (lab.scans / "new.svs").write_bytes(content)
    assert lab.wait()[2:] == ["new.svs"]
    lab.queue.end_all("busy")
    assert lab.wait()[3:] == ["0003.svs", "0004.svs"]


def test_a_dicom_series_that_arrives_file_by_file_ends_with_one_result(lab, data, tmp_path):
    lab.model = write_colour_model(tmp_path / "model", mpp=0.5)
    lab.restart()
    finest, *others = find_one(data / "slides/dicom-cmu1").files()
    (series := lab.scans / "case").mkdir()
    for file in others:
        shutil.copy(file, series)
    assert lab.wait(PATIENCE_S - 1) == []
    assert len(lab.wait(1)) == 1
    lab.work()
    shutil.copy(finest, series)
    assert lab.wait()[1:] == [finest.name]
    lab.work()
    assert lab.rows() == {finest.name: "ok"} and list(lab.output.glob("[!.]*/")) == [lab.output / "case"]


def test_a_mirax_slide_is_one_scan_and_waits_for_its_data(lab, data):
    index = data / "slides/mirax-incomplete/Mirax2-Fluorescence-2.mrxs"
    shutil.copytree(index.with_suffix(""), lab.scans / index.stem, copy_function=shutil.copyfile)
    (lab.scans / index.stem).chmod(0o755)
    assert lab.wait(PATIENCE_S) == [] and set(lab.rows().values()) == {"skipped"}
    (settings := lab.scans / index.stem / "Slidedat.ini").write_bytes(
        settings.read_bytes().replace(b"SLIDE_TYPE_FLUORESCENCE", b"SLIDE_TYPE_BRIGHTFIELD")
    )
    shutil.copy(index, lab.scans)
    assert lab.wait(PATIENCE_S - 1) == []
    assert lab.wait(1) == [index.name]
    lab.work()
    assert list(lab.rows()) == [index.name]


def test_the_probe_survives_a_reader_that_stalls(slide, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("hello")
    found = probe.probe([slide, tmp_path / "notes.txt", tmp_path / "absent.svs"], 1.0)
    assert [finding.kind for finding in found.values()] == ["whole", "no slide", "unfinished"]
    monkeypatch.setattr(probe, "_TIMEOUT_S", 0.001)
    assert {path: each.kind for path, each in probe.probe([slide, tmp_path], 1.0).items()} == {slide: "unfinished"}


def test_a_run_that_was_stopped_just_after_publishing_is_listed_and_leaves_no_work(lab, content):
    (lab.scans / "a.svs").write_bytes(content)
    lab.wait()
    source = find_one(lab.queue.paths[-1])
    results.run(source.path, lab.model, lab.output)
    (lab.output / "slides.csv").unlink()
    work = SlideFolder(lab.output, source).work
    (work / "run" / "tiles.ome.zarr").mkdir(parents=True)
    assert lab.rows() == {"a.svs": "ok"}
    lab.restart()
    lab.queue.end_all("broken")
    assert lab.wait() == ["a.svs"]
    assert not work.exists()


def test_a_file_with_several_scenes_is_one_scan_and_an_unsupported_one_is_not_waited_for(lab, caplog):
    write_scenes(lab.scans / "a.ome.tif", "normal", "invasive")
    assert lab.wait() == ["a.ome.tif"]
    wsi_engine.run(lab.scans / "a.ome.tif", model=lab.model, output=lab.output)
    lab.queue.end_all("concluded")
    (lab.scans / "b.vsi").write_bytes(b"II*\0")
    assert lab.wait() == ["a.ome.tif", "b.vsi"] and "broke off" not in caplog.text
    assert [row["label"] for row in results.table(lab.output)] == ["normal", "invasive"]


def test_a_prefix_is_watched_by_its_listing_and_through_an_outage(lab, monkeypatch, caplog):
    monkeypatch.setattr(client, "_WAITS_S", ())
    folder, lab.scans = lab.scans, as_path("s3://bucket/scans")
    with ObjectStore(folder.parent) as server, mock.patch.dict(os.environ, server.environment(), clear=True):
        lab.restart()
        assert lab.wait() == []
        lesion_slide(folder / "a.svs")
        assert lab.wait() == ["a.svs"]
        source = find_one(path_from_text(path_as_text(lab.queue.paths[0])))
        assert source.stamp() == lab.watcher._scans[source.path].arrival.stamp
        lab.work()
        server.fault = lambda *_: 503
        assert lab.wait() == ["a.svs"] and "HTTP 503" in caplog.text
        server.fault = lambda *_: None
        server.requests.clear()
        assert lab.wait() == ["a.svs"] and lab.rows() == {"a.svs": "ok"}
        assert "scans/a.svs" not in {request.key for request in server.requests}
        lesion_slide(folder / "a.svs", "benign")
        assert lab.wait() == ["a.svs", "a.svs"]
