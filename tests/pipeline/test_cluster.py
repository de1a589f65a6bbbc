"""A real scheduler, with workers in processes of their own."""

import os
import socket

import pytest
from distributed import Client, LocalCluster, WorkerPlugin

import wsi_engine
from tests.support.processes import wsi_engine as command
from tests.support.results import outcome, run
from tests.support.synthetic import lesion_slide
from wsi_engine.execution import cluster
from wsi_engine.summary import Summary


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options, silence_logs=50) as workers, Client(workers, set_as_default=False) as client:
        yield client


def test_a_cluster_gives_exactly_the_local_result(tmp_path, colour_model, slide, client):
    options = {"overlap": 0.5, "stain": "macenko"}
    expected = outcome(run(slide, colour_model, tmp_path / "local", **options))
    assert outcome(run(slide, colour_model, tmp_path / "client", scheduler=client, **options)) == expected
    flags = ("--model", colour_model, "--overlap", 0.5, "--stain", "macenko", "--scheduler", client.scheduler.address)
    assert command("tile", slide, "-o", tmp_path / "stores", *flags).returncode == 0
    assert command("run", tmp_path / "stores", "-o", tmp_path / "address", *flags).returncode == 0
    assert outcome(Summary.read(tmp_path / "address/slide")) == expected


@pytest.mark.parametrize("kind", [{"security": True, "protocol": "tls://", "host": "127.0.0.1"}, {"processes": False}])
def test_a_client_that_an_address_cannot_stand_for_is_used(tmp_path, colour_model, slide, kind, isolated):
    expected = outcome(run(slide, colour_model, tmp_path / "local"))
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with LocalCluster(**options, **kind) as workers, Client(workers, set_as_default=False) as client:
        assert outcome(run(slide, colour_model, tmp_path / "out", scheduler=client)) == expected
        assert workers.scheduler.n_tasks


def test_the_model_is_loaded_once_a_worker_and_work_in_flight_is_bounded(tmp_path, colour_model, client, monkeypatch):
    def loads():
        from wsi_engine.backends import choice

        return choice._open.cache_info().misses

    submit, futures, flying = cluster.Cluster._submit, [], []

    def watch(*arguments, **options):
        futures.append(submit(*arguments, **options))
        flying.append(sum(future.status == "pending" for future in futures))
        return futures[-1]

    monkeypatch.setattr(cluster.Cluster, "_submit", watch)
    for name in ("a.svs", "b.svs"):
        assert run(lesion_slide(tmp_path / name), colour_model, tmp_path / "out", scheduler=client).label == "invasive"
    assert list(client.run(loads).values()) == [1, 1]
    assert len(futures) > 30 and max(flying) <= 4


def test_a_slide_that_workers_cannot_see_gives_a_clear_error(tmp_path, colour_model, slide, client):
    with slide.open("rb") as file:
        # The same path names another file in each process, as a local disk's does on each machine.
        descriptor = os.dup2(file.fileno(), 777)
    (tmp_path / "local.svs").symlink_to(f"/proc/self/fd/{descriptor}")
    try:
        summary = run(tmp_path / "local.svs", colour_model, tmp_path / "out", scheduler=client)
    finally:
        os.close(descriptor)
    assert summary.status == "failed" and "shared storage" in summary.error


def test_a_lost_worker_loses_nothing(tmp_path, colour_model, slide, client):
    class DieOnce(WorkerPlugin):
        def transition(self, key, start, finish, **_):
            if finish == "memory" and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)

    client.register_plugin(DieOnce())
    found = run(slide, colour_model, tmp_path / "cluster", scheduler=client, overlap=0.5)
    assert (tmp_path / "died").exists()
    assert outcome(found) == outcome(run(slide, colour_model, tmp_path / "local", overlap=0.5))


def test_a_lost_scheduler_displaces_no_earlier_result(tmp_path, colour_model, slide):
    run(slide, colour_model, tmp_path / "out")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with LocalCluster(n_workers=0, **options) as gone, Client(gone, set_as_default=False, timeout=1) as orphan:
        gone.close()
        assert "scheduler was lost" in run(slide, colour_model, tmp_path / "out", scheduler=orphan, overlap=0.5).error
    assert Summary.read(tmp_path / "out/slide").label == "invasive"


def test_an_address_without_a_scheduler_is_a_wrong_call(tmp_path, colour_model, slide, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_S", 1)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(wsi_engine.UsageError, match="no Dask scheduler"),
    ):
        run(slide, colour_model, tmp_path / "out", scheduler=f"tcp://127.0.0.1:{silent.getsockname()[1]}")
