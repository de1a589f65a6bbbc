"""Settings for a process that is ours to tune: the command line's, or a Dask worker's. Never a caller's own."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    """Call it before NumPy and OpenCV are imported."""
    # Our threads fill every core, so the libraries' own would only contend.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    # Searching the imported modules for garbage, again and again and once more at the end, is a fifth of a short run.
    gc.set_threshold(30_000)
    atexit.register(_skip_last_collection)
    _reuse_freed_memory()


@cache
def tune_worker() -> None:
    import cv2

    cv2.setNumThreads(1)
    _reuse_freed_memory()


def _skip_last_collection() -> None:
    """The GPU libraries need theirs: without it they report leaks."""
    if not sys.modules.keys() & {"torch", "tensorrt"}:
        gc.freeze()


def _reuse_freed_memory() -> None:
    """Dask has glibc return each freed tile to the system at once, and the next then pays a page fault every 4 KB."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
