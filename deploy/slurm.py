"""Analyse slides on a Slurm cluster: python deploy/slurm.py /shared/slides -o /shared/results --queue cpu --jobs 20

Needs `pip install dask-jobqueue cryptography`. The nodes must see this Python, the slides and the results at the same
paths. Run it again after any interruption: finished slides and blocks are kept.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from dask_jobqueue import SLURMCluster
from distributed import Client

import wsi_engine


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="+")
    parser.add_argument("-o", "--output", default="results")
    parser.add_argument("--model", default="breast")
    parser.add_argument("--queue", help="the Slurm partition")
    parser.add_argument("--interface", help="the network interface that all nodes share, such as ib0")
    parser.add_argument("--jobs", type=int, default=4)
    parser.add_argument("--cores", type=int, default=8, help="of each job")
    parser.add_argument("--gpu", action="store_true", help="give each job one GPU")
    given = parser.parse_args()

    with (
        tempfile.TemporaryDirectory(prefix=".wsi-slurm-", dir=Path.home()) as private,
        SLURMCluster(
            queue=given.queue,
            interface=given.interface,
            cores=given.cores,
            processes=1,
            memory=f"{2 + given.cores} GiB",
            walltime="04:00:00",
            job_extra_directives=["--gpus=1"] * given.gpu,
            job_script_prologue=["export OPENBLAS_NUM_THREADS=1 OPENCV_FOR_THREADS_NUM=1"],
            worker_extra_args=["--resources", "GPU=1"] * given.gpu,
            # Without TLS, anyone on the cluster's network could run code as you. The keys lie in your home folder.
            security=True,
            shared_temp_directory=private,
            scheduler_options={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):
        cluster.adapt(minimum_jobs=given.jobs, maximum_jobs=given.jobs)  # so that a job that ends is replaced
        results = wsi_engine.run_many(given.inputs, output=given.output, model=given.model, scheduler=client)
    print(dict(Counter(result.status for result in results)))
    return not all(result.summary.is_whole for result in results)


if __name__ == "__main__":
    raise SystemExit(main())
