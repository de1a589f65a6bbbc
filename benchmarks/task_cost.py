"""What one block's task costs a Dask scheduler and its client together: `python -m benchmarks.task_cost SLIDE`.

The tasks carry a real job and block, and do nothing with them.
"""

import operator
import sys
import time

from distributed import Client, LocalCluster, wait

from wsi_engine.options import Options
from wsi_engine.pipeline.engine import Engine
from wsi_engine.pipeline.run import Stages
from wsi_engine.slide.sources import find_one

TASKS = 1000

if __name__ == "__main__":
    with Engine(Options(model="multiscale-cnn")) as engine, Stages(engine, find_one(sys.argv[1])) as stages:
        plan = stages.plan()
        job, block = stages.job(plan), plan.block(0)
    settings = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**settings) as cluster, Client(cluster) as client:
        started = time.process_time()
        for first in range(0, TASKS, 50):
            futures = [client.submit(operator.is_, job, block, key=f"block-{n}") for n in range(first, first + 50)]
            wait(futures)
            for future in futures:
                future.result()
        print(f"{(time.process_time() - started) / TASKS * 1000:.1f} ms of CPU a task of {len(block.tiles)} tiles")
