"""Dask workers that have a GPU: telling them from the rest, and starting one for each GPU of this machine."""

import logging
import math
import os
from dataclasses import dataclass
from typing import Any, Self

import dask.config
from distributed import Nanny, Scheduler, Security, SpecCluster

from wsi_engine.backends import driver
from wsi_engine.errors import needs_extra
from wsi_engine.execution.threads import blocks_to_feed

LOCAL_GPUS = "gpus"
"""As `--scheduler`."""
GPU_SHARE = {"GPU": 1 / 8}
"""What scoring a block takes of a worker. With the whole GPU, no batch could span blocks, nor a copy overlap work."""


@dataclass(frozen=True)
class Workers:
    """A cluster at one moment: workers come and go."""

    threads: int = 0
    cpus: frozenset[str] = frozenset()
    gpus: frozenset[str] = frozenset()
    """The addresses of those started with the resource GPU."""

    @classmethod
    def of(cls, facts: dict[str, Any]) -> Self:
        gpus = frozenset(address for address, each in facts.items() if each["resources"].get("GPU", 0) > 0)
        return cls(sum(each["nthreads"] for each in facts.values()), frozenset(facts) - gpus, gpus)

    @property
    def readers(self) -> frozenset[str]:
        """Those that prepare blocks for the GPUs."""
        return self.cpus or self.gpus

    def can_finish_for(self, assigned: Self) -> bool:
        """Whether these can still do a block that was given to `assigned`. Dask would let it wait for ever."""
        return bool(self.gpus and assigned.readers & (self.cpus | self.gpus))


def start_gpu_workers(cores: int) -> SpecCluster:
    """Each worker sees one GPU, and reads for it with its share of the cores, so no pixels travel.

    A Dask scheduler runs any code it is sent, so this one listens on this machine only, and asks for a key that exists
    only for this run.
    """
    count = driver.count_gpus()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[:count] if visible else map(str, range(count))
    with needs_extra("gpu", f"--scheduler {LOCAL_GPUS}"):
        import cryptography  # noqa: F401 (Dask makes the key with it)
    security = Security.temporary()
    common = {"host": "127.0.0.1", "protocol": "tls", "security": security, "dashboard_address": "127.0.0.1:0"}
    options = {"nthreads": blocks_to_feed(math.ceil(cores / count)), "resources": {"GPU": 1}, "memory_limit": 0}
    options |= {"silence_logs": logging.ERROR}
    workers = {
        f"gpu-{name}": {"cls": Nanny, "options": common | options | {"env": {"CUDA_VISIBLE_DEVICES": name}}}
        for name in map(str.strip, names)
    }
    with dask.config.set({"distributed.scheduler.http.routes": [], "distributed.worker.http.routes": []}):
        scheduler = {"cls": Scheduler, "options": common | {"port": 0, "dashboard": False}}
        return SpecCluster(workers, scheduler, security=security, silence_logs=logging.ERROR)
