"""What `flows serve` and `flows watch` keep running until they are stopped."""

import logging
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import get_current_settings, temporary_settings

from wsi_engine.common.remote.path import RemotePath
from wsi_engine.errors import TransientError, UsageError
from wsi_engine.options import Options
from wsi_engine.pipeline import Engine, prepare_outputs
from wsi_engine.slide.files import is_folder
from wsi_flows.names import COHORT_FLOW, DEPLOYMENT, SLIDE_FLOW
from wsi_flows.parameters import as_parameters
from wsi_flows.serve.local_server import local_server
from wsi_flows.serve.runner import serve_deployments
from wsi_flows.serve.supervised import Supervised
from wsi_flows.watch.runs import PrefectRuns, talking_to
from wsi_flows.watch.watcher import Watcher

_log = logging.getLogger(__name__)
_ROUND_S = 1.0
_REMOTE_ROUND_S = 5.0
"""Object stores charge for each listing."""
_REQUEST_S = 20


@dataclass(frozen=True)
class Serving:
    options: Options
    keep_tiles: bool
    limit: int
    port: int


class _Service:
    """A client of the server, and the processes that we run beside it."""

    def __init__(self, stack: ExitStack, serving: Serving, *, serve: bool) -> None:
        # It finds wrong options now, rather than in every run. Only the runs need to reach the cluster.
        self.engine = stack.enter_context(Engine(replace(serving.options, scheduler=None)))
        self.parameters = as_parameters(serving.options, keep_tiles=serving.keep_tiles)
        prepare_outputs(serving.options)
        self._stack, self._limit = stack, serving.limit
        self._server: Supervised | None = None
        self._runner: Supervised | None = None
        self._runner_log: Path | None = None
        self._env: dict[str, str] = {}
        self._is_reachable = True
        settings = get_current_settings()
        # We try again in the next round; Prefect's own retries would only hold up the folder's listing.
        stack.enter_context(temporary_settings({"client.max_retries": 0}))
        if settings.api.url:
            client = get_client({"timeout": _REQUEST_S}, sync_client=True)
        else:
            server = stack.enter_context(local_server(settings.home, serving.port))
            self._server, self._env = server.child, server.env
            self._runner_log = None if serve else server.home / "runs.log"
            direct = {"timeout": _REQUEST_S, "trust_env": False}
            url, auth = server.env["PREFECT_API_URL"], server.env["PREFECT_API_AUTH_STRING"]
            client = SyncPrefectClient(url, auth_string=auth, httpx_settings=direct)
        self.client = stack.enter_context(client)
        self._serves = serve or self._server is not None

    def keep_up(self) -> None:
        if self._server:
            self._server.keep_up()
        if not self._serves or (self._runner and not self._runner.has_ended) or not self._can_reach_server():
            return
        if self._runner:
            self._runner.keep_up()
        else:
            serve = partial(serve_deployments, self.parameters, self._limit)
            self._runner = self._stack.enter_context(Supervised("runner", serve, self._env, self._runner_log))

    def begin(self) -> None:
        """Wait until the deployments are registered, where we serve them."""
        self._can_reach_server()
        while self._serves:
            self.keep_up()
            with suppress(TransientError), talking_to(self.client):
                self.client.read_deployment_by_name(f"{SLIDE_FLOW}/{DEPLOYMENT}")
                _log.info("Serving %s/%s and %s/%s.", SLIDE_FLOW, DEPLOYMENT, COHORT_FLOW, DEPLOYMENT)
                return
            time.sleep(_ROUND_S)

    def _can_reach_server(self) -> bool:
        """Raises UsageError if it refuses us."""
        was_reachable, self._is_reachable = self._is_reachable, True
        try:
            with talking_to(self.client):
                self.client.hello()
        except TransientError as error:
            self._is_reachable = False
            if was_reachable:
                _log.warning("%s Waiting for it.", error)
        return self._is_reachable


@contextmanager
def _until_stopped() -> Iterator[ExitStack]:
    """Ctrl-C, SIGTERM and a closed terminal end what is on the stack, last first; a second signal ends us at once."""
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` asks us to outlive the terminal
        signals.append(signal.SIGHUP)

    def stop(*_: object) -> NoReturn:
        for each in signals:
            signal.signal(each, signal.SIG_DFL)
        sys.exit(0)

    for each in signals:
        signal.signal(each, stop)
    with ExitStack() as stack:
        yield stack


def serve(serving: Serving) -> None:
    with _until_stopped() as stack:
        service = _Service(stack, serving, serve=True)
        service.begin()
        while True:
            service.keep_up()
            time.sleep(_ROUND_S)


def watch(folder: Path, serving: Serving, *, settle_s: float, patience_s: float) -> None:
    is_remote = isinstance(folder, RemotePath)
    if isinstance(folder, RemotePath) and (folder.address.query or folder.address.login):
        raise UsageError(f"{folder}: Prefect would store this link's secret with each run. Watch it without one.")
    if folder.is_file() if is_remote else not is_folder(folder):  # an empty prefix does not exist
        raise UsageError(f"{folder}: is not a folder. Give the folder that new scans arrive in.")
    with ExitStack() as last, _until_stopped() as stack:
        service = _Service(stack, serving, serve=False)
        service.begin()
        output = serving.options.output_dir
        runs = PrefectRuns(service.client, output, service.parameters)
        watcher = Watcher(folder, service.engine, runs, settle_s=settle_s, patience_s=patience_s)
        last.callback(watcher.close)
        _log.info("Watching %s. Results go to %s. Stop with Ctrl-C.", folder, output)
        while True:
            service.keep_up()
            watcher.step()
            time.sleep(max(_REMOTE_ROUND_S if is_remote else _ROUND_S, 2 * watcher.listing_s))
