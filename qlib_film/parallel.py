"""Threads for array work, which releases the interpreter lock."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# More threads than this only wait for the interpreter lock.
MAX_THREADS = 4


def get_thread_count(limit: int | None = None) -> int:
    """Return how many CPUs this process may use, at most `limit`. OMP_NUM_THREADS lowers it, as it does for torch."""
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    setting = os.environ.get("OMP_NUM_THREADS", "")
    return max(min(cpu_count, int(setting) if setting.isdecimal() else cpu_count, limit or cpu_count), 1)


def thread_map(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield the results in order. The first exception cancels the calls that have not started."""
    pool = ThreadPoolExecutor(get_thread_count(MAX_THREADS))
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)
