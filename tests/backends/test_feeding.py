"""Who prepares and who scores. Workers here only claim a GPU, so they score with ONNX Runtime."""

import logging
import os
import threading

import psutil
import pytest
from distributed import Client, LocalCluster, Worker, get_worker

from tests.support.processes import wait_until
from tests.support.results import outcome, run, tiles
from wsi_engine.backends import Choice, driver, open_backend
from wsi_engine.errors import BackendError
from wsi_engine.execution import blocks, cluster, threads
from wsi_engine.options import Options
from wsi_engine.pipeline import Slide, analyse, engine
from wsi_engine.slide.sources import find_one


def test_the_cores_go_on_preparing_while_blocks_wait_for_the_gpu(colour_model, slide, tmp_path, monkeypatch):
    waiting, preparers, full = [], set(), threading.Event()

    class Stalled:
        """Answers only once more blocks wait for it than there are cores."""

        name, on_gpu = "onnx", True

        def predict(self, tiles):
            waiting.append(tiles)
            if len(waiting) == threads.blocks_to_feed(2):
                full.set()
            assert full.wait(30)
            return real.predict(tiles)

    def prepare(*arguments):
        preparers.add(threading.get_ident())
        return blocks.prepare(*arguments)

    expected = run(slide, colour_model, tmp_path / "cpu", backend="onnx")
    real = open_backend(str(colour_model), expected.model.sha256, "onnx").backend
    for module in (engine, blocks):
        monkeypatch.setattr(module, "open_backend", lambda *_: Choice(Stalled(), ""))
    monkeypatch.setattr(threads, "prepare", prepare)
    assert outcome(run(slide, colour_model, tmp_path / "fed", workers=2)) == outcome(expected)
    assert len(preparers) <= 2


class Team:
    """Workers in this process, which note what they do."""

    def __init__(self, workers, client):
        self.workers, self.client, self.did = workers, client, set()
        self.before_preparing = self.before_scoring = lambda: None

    def add(self, name):
        options = {"nthreads": 4, "resources": {"GPU": 1}} if name.startswith("gpu") else {"nthreads": 1}
        spec = self.workers.new_spec["options"] | options | {"name": name}
        self.workers.worker_spec[name] = {"cls": Worker, "options": spec}
        self.workers.sync(self.workers._correct_state)
        self.client.wait_for_workers(len(self.workers.worker_spec))


@pytest.fixture
def team(no_gpu, monkeypatch):
    def read(block):
        team.did.add((get_worker().name, "prepare"))
        team.before_preparing()
        return blocks.prepare(block)

    def load(model, sha256, name):
        team.did.add((get_worker().name, name))
        team.before_scoring()
        return open_backend(model, sha256, "onnx")

    def on_workers(ours, real):
        return lambda *arguments: (ours if "Dask" in threading.current_thread().name else real)(*arguments)

    monkeypatch.setattr(cluster, "prepare", read)
    monkeypatch.setattr(blocks, "open_backend", on_workers(load, open_backend))
    monkeypatch.setattr(cluster, "_POLL_S", 0.1)
    monkeypatch.setattr(cluster, "_LINGER_S", 0)
    options = {"n_workers": 0, "processes": False, "host": "127.0.0.1", "protocol": "tcp", "silence_logs": 50}
    with (
        LocalCluster(**options, dashboard_address="127.0.0.1:0") as workers,
        Client(workers, set_as_default=False) as client,
    ):
        yield (team := Team(workers, client))


@pytest.mark.parametrize(
    ("names", "backend", "expected"),
    [
        (["cpu", "gpu"], "auto", {("cpu", "prepare"), ("gpu", "auto")}),
        (["gpu"], "tensorrt", {("gpu", "prepare"), ("gpu", "tensorrt")}),
        (["cpu"], "auto", {("cpu", "prepare"), ("cpu", "onnx")}),
    ],
)
def test_cpu_workers_prepare_and_gpu_workers_score(names, backend, expected, team, colour_model, slide, tmp_path):
    for name in names:
        team.add(name)
    found = run(slide, colour_model, tmp_path / "cluster", scheduler=team.client, backend=backend)
    assert team.did == expected
    assert (tiles(found) == tiles(run(slide, colour_model, tmp_path / "local"))).all()


def test_a_gpu_worker_scores_several_blocks_at_once(team, colour_model, slide, tmp_path):
    inside, together = [], threading.Event()

    def meet():
        inside.append(None)
        if len(inside) == 3:
            together.set()
        assert together.wait(30)

    team.before_scoring = meet
    team.add("cpu")
    team.add("gpu")
    assert run(slide, colour_model, tmp_path / "out", scheduler=team.client).status == "ok"


def test_blocks_are_not_left_waiting_for_a_worker_that_has_gone(team, colour_model, slide, tmp_path):
    gone = threading.Event()

    def leave():
        wait_until(lambda: team.did)
        address = team.workers.workers["cpu"].address
        team.workers.sync(team.workers.scheduler.remove_worker, address, stimulus_id="test", close=False)
        gone.set()

    team.before_preparing = lambda: gone.wait(30)
    team.add("cpu")
    team.add("gpu")
    threading.Thread(target=leave).start()
    assert run(slide, colour_model, tmp_path / "out", scheduler=team.client).label == "invasive"
    assert ("gpu", "prepare") in team.did


def test_a_gpu_backend_on_a_cluster_without_gpus_is_a_wrong_call(team, colour_model, slide, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_S", 0.2)
    team.add("cpu")
    with pytest.raises(BackendError, match="--resources GPU=1"):
        run(slide, colour_model, tmp_path / "out", scheduler=team.client, backend="tensorrt")
    assert not team.did


def test_each_local_gpu_gets_a_worker_that_only_this_run_can_reach(no_gpu, colour_model, slide, monkeypatch, caplog):
    monkeypatch.setattr(driver, "count_gpus", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-aaaa,GPU-bbbb")
    caplog.set_level(logging.INFO, "wsi_engine")

    def listening(process):
        return {each.laddr for each in process.net_connections() if each.status == "LISTEN"}

    before = listening(psutil.Process())
    with engine.Engine(Options(model=colour_model, scheduler="gpus", output=slide.parent / "out")) as running:
        client = running.scheduler._client
        found = client.run(lambda: (os.environ["CUDA_VISIBLE_DEVICES"], os.getpid()))
        assert sorted(name for name, _ in found.values()) == ["GPU-aaaa", "GPU-bbbb"]
        assert all(address.startswith("tls://") for address in (*found, client.scheduler.address))
        workers = [psutil.Process(pid) for _, pid in found.values()]
        addresses = set().union(*map(listening, (psutil.Process(), *workers))) - before
        assert {address.ip for address in addresses} == {"127.0.0.1"}
        with Slide(running, find_one(slide)) as opened:
            assert analyse(opened, opened.jobs)[0].summary.label == "invasive"
        wait_until(lambda: "Backend: onnx (on the CPU, since" in caplog.text)
    assert not psutil.wait_procs(workers, timeout=30)[1]
