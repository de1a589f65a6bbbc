"""What one block's task costs a Dask scheduler and its client together: `python -m benchmarks.task_cost SLIDE`.

The tasks carry a real block, and do nothing with it.
"""

import operator
import sys
import time

from distributed import Client, LocalCluster, wait

from benchmarks.planned import blocks_of, planned
from wsi_engine.options import Options

TASKS = 1000

if __name__ == "__main__":
    with planned(sys.argv[1], Options(model="multiscale-cnn")) as (slide, plan):
        block = blocks_of(slide, plan)[0]
    settings = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**settings) as cluster, Client(cluster) as client:
        started = time.process_time()
        for first in range(0, TASKS, 50):
            futures = [client.submit(operator.not_, block, key=f"block-{n}") for n in range(first, first + 50)]
            wait(futures)
            for future in futures:
                future.result()
        task_ms = (time.process_time() - started) / TASKS * 1000
        print(f"{task_ms:.1f} ms of CPU a task of {len(block.parts[0].boxes)} tiles")
