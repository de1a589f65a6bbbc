"""Where work runs: threads, Dask clusters and child processes."""
