"""Run jobs, each in its own process, on this machine or on a Dask cluster."""

import multiprocessing
import os
import pickle
import queue
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from qlib_film.errors import InputError
from qlib_film.parallel import get_thread_count

_CONNECT_TIMEOUT_SECONDS = 20
# The fork server imports these once for all jobs. None of them initialises CUDA on import.
_PRELOADED_MODULES = [
    "lightgbm",
    "xgboost",
    "torch",
    "numba",
    "qlib.cli.run",
    "mlflow.store.tracking.sqlalchemy_store",
]
_worker_lock = threading.Lock()


@dataclass(frozen=True)
class Job:
    """A call that runs with the submitter's working directory and `sys.path`, and writes its output to `log_path`."""

    pickled_call: bytes
    log_path: Path
    working_directory: Path = field(default_factory=Path.cwd)
    import_paths: list[str] = field(default_factory=lambda: list(sys.path))

    @classmethod
    def create(cls, function: Callable[..., Any], *arguments: Any, log_path: Path) -> "Job":
        return cls(pickle.dumps((function, arguments)), log_path.resolve())


class JobResult(NamedTuple):
    value: Any = None
    error: str | None = None


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _limit_resources(slot: int, process_count: int) -> None:
    """Give this process its share of the cores, and one GPU if there are several."""
    import lightgbm  # noqa: F401 - on macOS it must be loaded before torch
    import torch
    from threadpoolctl import threadpool_limits

    if process_count > 1 and "OMP_NUM_THREADS" not in os.environ:
        thread_count = max(get_thread_count() // process_count, 1)
        os.environ["OMP_NUM_THREADS"] = str(thread_count)
        threadpool_limits(thread_count)
        torch.set_num_threads(thread_count)
    if (gpu_count := torch.cuda.device_count()) > 1:
        visible, index = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","), slot % gpu_count
        os.environ["CUDA_VISIBLE_DEVICES"] = visible[index] if len(visible) >= gpu_count else str(index)


def _execute_job(job: Job, environment: dict[str, str], slot: int, process_count: int) -> JobResult:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(job.working_directory)
    sys.path.extend(entry for entry in job.import_paths if entry not in sys.path)
    with job.log_path.open("wb") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        _limit_resources(slot, process_count)
        function, arguments = pickle.loads(job.pickled_call)
        return JobResult(function(*arguments))
    except Exception as error:
        traceback.print_exc()
        return JobResult(error=str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}")


def _run_in_process(job: Job, slot: int, process_count: int) -> JobResult:
    """A pool of one process keeps a crash and its memory from the `process_count` - 1 other jobs on this machine."""
    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(_PRELOADED_MODULES)
    with ProcessPoolExecutor(1, context) as pool:
        try:
            return pool.submit(_execute_job, job, dict(os.environ), slot, process_count).result()
        except BrokenProcessPool:
            return JobResult(error="the process was terminated, perhaps for lack of memory")


def _run_on_worker(job: Job, hosts: dict[str, str]) -> JobResult:
    """Run one job at a time, whatever the worker's thread count. The worker's index on its host selects its GPU."""
    from distributed import get_worker

    worker = get_worker()
    addresses = sorted({worker.address, *(address for address, host in hosts.items() if host == worker.ip)})
    # A daemonic process may have no children, as they could outlive it. Ours exit with their parent.
    multiprocessing.current_process().daemon = False
    with _worker_lock:
        return _run_in_process(job, addresses.index(worker.address), len(addresses))


@dataclass(frozen=True)
class Executor:
    """Runs `process_count` jobs at a time locally or, with the address of a Dask scheduler, one on each worker."""

    process_count: int = 1
    cluster: str | None = None

    @property
    def is_parallel(self) -> bool:
        return self.process_count > 1 or self.cluster is not None

    def count_slots(self) -> int:
        """Return how many jobs can run at a time."""
        if not self.cluster:
            return self.process_count
        with self._connect() as (_, hosts):
            return len(hosts)

    def run_jobs(self, jobs: Sequence[Job]) -> Iterator[tuple[int, JobResult]]:
        """Yield each job's index and result, in order of completion."""
        return self._run_on_cluster(jobs) if self.cluster and jobs else self._run_locally(jobs)

    def _run_locally(self, jobs: Sequence[Job]) -> Iterator[tuple[int, JobResult]]:
        process_count = max(min(self.process_count, len(jobs)), 1)
        free_slots: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(process_count):
            free_slots.put(slot)

        def run_job(index: int) -> tuple[int, JobResult]:
            slot = free_slots.get()
            try:
                return index, _run_in_process(jobs[index], slot, process_count)
            finally:
                free_slots.put(slot)

        pool = ThreadPoolExecutor(process_count)
        try:
            for future in as_completed([pool.submit(run_job, index) for index in range(len(jobs))]):
                yield future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    @contextmanager
    def _connect(self) -> Iterator[tuple[Any, dict[str, str]]]:
        """Yield a Dask client, and each worker's host by address."""
        try:
            import distributed
        except ImportError:
            raise InputError('A cluster needs Dask. Install the extra: pip install ".[dask]"') from None
        try:
            client = distributed.Client(self.cluster, timeout=_CONNECT_TIMEOUT_SECONDS)
            client.wait_for_workers(1, timeout=_CONNECT_TIMEOUT_SECONDS)
        except (OSError, ValueError, distributed.TimeoutError) as error:
            raise InputError(f"No Dask scheduler with workers at {self.cluster}: {error}") from None
        with client:
            workers = client.scheduler_info(n_workers=-1)["workers"]
            yield client, {address: worker["host"] for address, worker in workers.items()}

    def _run_on_cluster(self, jobs: Sequence[Job]) -> Iterator[tuple[int, JobResult]]:
        """Dask reschedules the job of a lost worker."""
        with self._connect() as (client, hosts):
            from distributed import as_completed as iterate_completed

            indices = {client.submit(_run_on_worker, job, hosts, pure=False): index for index, job in enumerate(jobs)}
            for future in iterate_completed(indices, raise_errors=False):
                failed = future.status != "finished"
                yield indices[future], JobResult(error=repr(future.exception())) if failed else future.result()


_default_executor: ContextVar[Executor | None] = ContextVar("default_executor", default=None)


def get_default_executor() -> Executor:
    return _default_executor.get() or Executor()


@contextmanager
def use_default_executor(executor: Executor) -> Iterator[None]:
    """Set the executor for walk-forward windows whose model config names none."""
    token = _default_executor.set(executor)
    try:
        yield
    finally:
        _default_executor.reset(token)
