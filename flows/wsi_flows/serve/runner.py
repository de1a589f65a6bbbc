"""The process that serves the deployments: it registers them, and starts a process for each of their runs."""

import asyncio
import logging
import os
from typing import Any

from prefect.deployments.runner import RunnerDeployment
from prefect.events import DeploymentEventTrigger
from prefect.runner import Runner
from prefect.types.entrypoint import EntrypointType

from wsi_flows.names import DEPLOYMENT, SCAN_READY

_POLL_S = 1


class _Runner(Runner):
    def handle_sigterm(self, *_: Any, **__: Any) -> None:
        """Prefect would cancel the runs, as a user does. They get the signal too, and so end as Crashed."""
        os._exit(0)


async def _serve(parameters: dict[str, Any], limit: int) -> None:
    from wsi_flows.flows import cohort, slide

    # Were the deployments paused on stopping, another process that serves them would get no runs.
    runner = _Runner(name="wsi-engine", query_seconds=_POLL_S, limit=limit, pause_on_shutdown=False)
    trigger = DeploymentEventTrigger(
        name=SCAN_READY, expect={SCAN_READY}, parameters={"path": "{{ event.payload.path }}"}
    )
    for flow in (cohort, slide):
        await runner.aadd_deployment(
            RunnerDeployment.from_flow(
                flow,
                DEPLOYMENT,
                parameters=parameters,
                triggers=[trigger] if flow is slide else [],
                entrypoint_type=EntrypointType.MODULE_PATH,
            )
        )
    logging.getLogger("prefect.runner").setLevel(logging.WARNING)  # or it counts the waiting runs at every poll
    await runner.start()


def serve_deployments(parameters: dict[str, Any], limit: int) -> None:
    asyncio.run(_serve(parameters, limit))
