"""Threads for compiled code, which runs without the GIL."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from threadpoolctl import threadpool_limits

MAX_THREADS = 8


@contextmanager
def thread_pool() -> Iterator[ThreadPoolExecutor]:
    """Yield a thread for each core. On an error or a signal, work that has not begun is dropped."""
    # OpenMP's limit is each thread's own. With one, sums have one order.
    pool = ThreadPoolExecutor(
        min(os.cpu_count() or 1, MAX_THREADS), initializer=threadpool_limits, initargs=(1, "openmp")
    )
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
