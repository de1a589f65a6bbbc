"""Calls of the flows, for the process in which the tests let Prefect run."""

import errno
import os
from unittest import mock

from tests.flows.servers import eventually


def enter(env):
    os.environ.clear()
    os.environ.update(env)


def call(name, *arguments, **parameters):
    """The flow's value, or the error that it raises."""
    from wsi_flows import flows, tasks

    tasks._RETRY_DELAYS_S = [0.0] * 3
    try:
        return getattr(flows, name)(*arguments, **parameters)
    except Exception as error:  # noqa: BLE001 (the test looks at it)
        return f"{type(error).__name__}: {error}"


def with_full_disk(times, *arguments, **parameters):
    """The disk refuses the first writes of the tile store's manifest."""
    from wsi_engine.storage import tile_store

    effects = [OSError(errno.ENOSPC, "No space left on device")] * times + [mock.DEFAULT]
    with mock.patch.object(tile_store, "finish_store", wraps=tile_store.finish_store, side_effect=effects):
        return call("slide", *arguments, **parameters)


def with_change_during_inference(path, **parameters):
    from wsi_engine.pipeline import run

    def infer(*arguments, real=run.infer):
        os.utime(path, (1, 1))
        return real(*arguments)

    with mock.patch.object(run, "infer", infer):
        return call("slide", path, **parameters)


def with_a_moments_dropout(*arguments, **parameters):
    """One read fails as a damaged tile's does, which is how a share that drops out looks to a reader."""
    from wsi_engine.slide.base import TileError
    from wsi_engine.slide.mosaic import Mosaic

    failed = []

    def tile(mosaic, level, *place, real=Mosaic._tile):
        if not failed and level.stored == 0:
            failed.append(place)
            with mock.patch.object(mosaic, "_reader", mock.Mock(**{"read_tile.side_effect": TileError})):
                return real(mosaic, level, *place)
        return real(mosaic, level, *place)

    with mock.patch.object(Mosaic, "_tile", tile):
        return call("slide", *arguments, **parameters), failed


def on_a_gpu(*arguments, wait_s=45, **parameters):
    """As on a machine that has one. Also gives the slots that were taken while the tiles were scored."""
    from prefect import get_client

    from wsi_engine.pipeline import run
    from wsi_flows import gpu

    taken = []

    def infer(*arguments, real=run.infer):
        with get_client(sync_client=True) as client:
            eventually(lambda: gpu._has_holder(client))  # or a waiting run would free this one's slot
            taken.append(client.read_global_concurrency_limit_by_name(gpu.GPU_LIMIT).active_slots)
        return real(*arguments)

    with (
        mock.patch.object(gpu, "_may_use_gpu", return_value=True),
        mock.patch.object(gpu, "_WAIT_S", wait_s),
        mock.patch.object(run, "infer", infer),
    ):
        return call("slide", *arguments, **parameters), taken


def judge(run_id, output, *, grace_s):
    """What the watcher makes of a run."""
    from uuid import UUID

    from prefect import get_client

    from wsi_flows.watch import runs

    with (
        get_client(sync_client=True) as client,
        mock.patch.multiple(runs, _RUNNING_GRACE_S=grace_s, _PENDING_GRACE_S=grace_s),
    ):
        return runs.PrefectRuns(client, output, {}).outcomes([UUID(run_id)])[UUID(run_id)].kind
