"""Round-robin scheduling of generators on a thread pool, which uses cores better than intra-op threads do here."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import torch
from threadpoolctl import threadpool_limits


def run_round_robin(jobs: Iterable[Iterator[None]], worker_count: int, threads_per_worker: int = 1) -> None:
    """Advance each job one step at a time, until all are exhausted or one raises.

    The job count need not be a multiple of `worker_count`. A job may move to another thread between steps.
    """
    waiting, stop, threads = deque(jobs), threading.Event(), torch.get_num_threads()
    # Freeing a block this large raises glibc's mmap threshold, which avoids page faults on each step's tensors.
    torch.empty(31 << 20, dtype=torch.uint8)

    def run_worker() -> None:
        torch.set_num_threads(threads_per_worker)
        torch.set_flush_denormal(True)
        while not stop.is_set():
            try:
                job = waiting.popleft()
            except IndexError:
                return
            if next(job, stop) is not stop:
                waiting.append(job)

    try:
        # The recurrent layers call SciPy's BLAS, whose own threads would compete with these.
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(worker_count) as pool:
            futures = [pool.submit(run_worker) for _ in range(worker_count)]
            try:
                wait(futures, return_when=FIRST_EXCEPTION)
            finally:
                stop.set()
        for future in futures:
            future.result()
    finally:
        torch.set_num_threads(threads)
