"""The GPU as a concurrency limit of the Prefect server."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from prefect import get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import GlobalConcurrencyLimitCreate, GlobalConcurrencyLimitUpdate
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.concurrency.sync import concurrency
from prefect.exceptions import ObjectAlreadyExists

from wsi_engine.backends import driver
from wsi_engine.options import Options

GPU_LIMIT = "wsi-gpu"
_HOLDER = "infer "
"""In the names of the tasks that run inside a slot. A tag would cost each of them a call to the server."""
_LEASE_S = 60
"""The server takes back the slot of a killed run after this long; it allows no less."""
_WAIT_S = 45


def _may_use_gpu(options: Options) -> bool:
    """A Dask cluster shares out its own GPUs. Asking the backend would load the model before its turn."""
    if options.backend == "onnx":
        return False
    if options.scheduler is not None:
        from wsi_engine.execution.gpu_workers import LOCAL_GPUS

        return bool(options.scheduler == LOCAL_GPUS)
    return driver.why_no_gpu() is None


@contextmanager
def gpu_slot(options: Options) -> Iterator[None]:
    """Wait for a slot, where these options may use a GPU. The limit is made with one slot if the server has none."""
    with ExitStack() as held:
        if _may_use_gpu(options):
            with get_client(sync_client=True) as client:
                with suppress(ObjectAlreadyExists):
                    client.create_global_concurrency_limit(GlobalConcurrencyLimitCreate(name=GPU_LIMIT, limit=1))
                _acquire(client, held)
        yield


def _acquire(client: SyncPrefectClient, held: ExitStack) -> None:
    """By default a server keeps leases in memory: a restart forgets them, and their slots stay taken for ever."""
    unused = 0
    while True:
        with suppress(TimeoutError):
            return held.enter_context(concurrency(GPU_LIMIT, timeout_seconds=_WAIT_S, lease_duration=_LEASE_S))
        unused = 0 if _has_holder(client) else unused + 1
        if unused >= 2:
            get_run_logger().warning("No run is using the slots of %s; freeing them.", GPU_LIMIT)
            client.update_global_concurrency_limit(GPU_LIMIT, GlobalConcurrencyLimitUpdate(active_slots=0))
            unused = 0


def _has_holder(client: SyncPrefectClient) -> bool:
    running = {"state": {"type": {"any_": ["RUNNING"]}}}
    return bool(
        client.read_flow_runs(
            flow_run_filter=FlowRunFilter.model_validate(running),
            task_run_filter=TaskRunFilter.model_validate(running | {"name": {"like_": _HOLDER}}),
            limit=1,
        )
    )
