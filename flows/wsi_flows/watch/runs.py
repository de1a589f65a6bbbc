"""The watcher's side of the Prefect server: starting runs, and learning how they end."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.client.schemas.objects import State
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed

from wsi_engine.common.text import printable
from wsi_engine.errors import TransientError, UsageError, explain
from wsi_flows import liveness
from wsi_flows.names import BAD_SLIDE, DEPLOYMENT, SLIDE_FLOW, SUPERSEDED
from wsi_flows.parameters import path_as_text
from wsi_flows.watch.watcher import Outcome

_PAGE = 100
_RUNNING_GRACE_S = 15
"""For a run to take its lock after it has turned Running, and to report its end after letting go."""
_PENDING_GRACE_S = 120
"""For a process or container to start."""


@contextmanager
def talking_to(client: SyncPrefectClient) -> Iterator[None]:
    """Turn the client's errors into ours."""
    server = f"The Prefect server at {client.api_url.copy_with(userinfo=b'')}"
    try:
        yield
    except ObjectNotFound as error:
        raise TransientError(
            f"{server} has no deployment {SLIDE_FLOW}/{DEPLOYMENT} yet. If this lasts, run `wsi-engine flows serve`."
        ) from error
    except httpx.HTTPError as error:
        if isinstance(error, httpx.HTTPStatusError) and error.response.status_code in (401, 403):
            raise UsageError(f"{server} refuses us. Set PREFECT_API_AUTH_STRING, or PREFECT_API_KEY.") from error
        raise TransientError(f"{server} does not answer ({explain(error)}).") from error


class PrefectRuns:
    def __init__(self, client: SyncPrefectClient, output: Path, parameters: dict[str, Any]) -> None:
        self._client = client
        self._output = output
        self._parameters = parameters
        self._silent_since: dict[UUID | None, float] = {}
        """By the id of a run's state."""

    def start(self, path: Path, stamp: str, idempotency_key: str) -> UUID:
        """Not by an event: the server confirms none, and Prefect drops them quietly when it is down."""
        with talking_to(self._client):
            return self._client.create_flow_run_from_deployment(
                self._client.read_deployment_by_name(f"{SLIDE_FLOW}/{DEPLOYMENT}").id,
                name=printable(path.name),
                parameters=self._parameters | {"path": path_as_text(path), "stamp": stamp},
                idempotency_key=idempotency_key,
            ).id

    def outcomes(self, run_ids: Sequence[UUID]) -> dict[UUID, Outcome]:
        # A run cannot report while the server is away, so a failed call starts every silence anew.
        earlier, self._silent_since = self._silent_since, {}
        found = dict.fromkeys(run_ids, Outcome("broken", "The server no longer knows the run."))
        with talking_to(self._client):
            for start in range(0, len(run_ids), _PAGE):
                page = FlowRunFilter(id=FlowRunFilterId(any_=list(run_ids[start : start + _PAGE])))
                for run in self._client.read_flow_runs(flow_run_filter=page, limit=_PAGE):
                    found[run.id] = self._judge(run.id, run.state, earlier) if run.state else Outcome("queued")
        return found

    def _judge(self, run_id: UUID, state: State[Any], earlier: dict[UUID | None, float]) -> Outcome:
        if state.is_scheduled():
            return Outcome("queued")
        if state.is_completed() or state.name == BAD_SLIDE:
            return Outcome("concluded")
        if state.is_paused() or (not state.is_final() and liveness.is_alive(self._output, str(run_id))):
            return Outcome("busy")
        if state.is_pending() or state.is_running():
            since = self._silent_since[state.id] = earlier.get(state.id, time.monotonic())
            if time.monotonic() - since < (_PENDING_GRACE_S if state.is_pending() else _RUNNING_GRACE_S):
                return Outcome("busy")
            state = Crashed(message=f"The run was left {state.name}, and its process is gone.")
            self._client.set_flow_run_state(run_id, state, force=True)
        liveness.forget(self._output, str(run_id))
        if (state.is_cancelled() or state.is_cancelling()) and state.name != SUPERSEDED:
            return Outcome("cancelled")
        return Outcome("broken", " ".join((state.message or str(state.name)).split()))
