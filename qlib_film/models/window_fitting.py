"""Fit walk-forward windows as cached jobs: in this process, in others, or on a Dask cluster."""

import pickle
import tempfile
import uuid
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import joblib
from qlib.data.dataset import DatasetH
from qlib.model.base import Model

from qlib_film.console import log_info
from qlib_film.errors import InputError
from qlib_film.executors import Executor, Job
from qlib_film.handlers.base import PanelHandler
from qlib_film.handlers.cloning import clone_dataset, copy_without_data
from qlib_film.market.calendar import get_day_range
from qlib_film.market.reader import QlibDataReader
from qlib_film.models.members import make_model
from qlib_film.models.refitting import TrainingLength, fit_model, list_networks
from qlib_film.models.window_dates import Segments
from qlib_film.qlib_adapter import (
    get_active_reader,
    get_active_recorder,
    get_custom_operators,
    get_init_options,
    init_without_recorder,
)
from qlib_film.tracking.cache import get_cache_directory, get_checkpoint_directory, use_checkpoint_directory
from qlib_film.tracking.fingerprint import compute_digest
from qlib_film.tracking.sources import find_user_modules

FittedWindow = tuple[Model, DatasetH]
"""A fitted model, and its dataset with fitted statistics but no data."""


@dataclass(frozen=True)
class WindowTask:
    """One fit. `cache_path` is the file for its result, and `checkpoint_directory` holds its epoch checkpoints."""

    model_config: dict[str, Any]
    segments: Segments
    length: TrainingLength = None
    warm_start: Model | None = None
    cache_path: Path | None = None
    checkpoint_directory: Path | None = None

    def __str__(self) -> str:
        return ", ".join(f"{name} {start:%F} to {end:%F}" for name, (start, end) in self.segments.items())

    def compute_data_version(self, reader: QlibDataReader) -> str:
        """Return a digest of the data that this fit can see."""
        last_date = max(end for _, end in self.segments.values())
        return reader.compute_history_fingerprint(max(get_day_range(reader.days, None, last_date).stop - 1, 0))

    def fit(self, dataset: DatasetH) -> FittedWindow:
        model, window_dataset = make_model(self.model_config), clone_dataset(dataset, self.segments)
        with use_checkpoint_directory(self.checkpoint_directory):
            fit_model(model, window_dataset, self.length, self.warm_start)
        fitted = model, copy_without_data(window_dataset)
        if self.cache_path:
            # Qlib's own handlers read the files without the reader's check.
            get_active_reader().require_unchanged(allow_append=True)
            temporary_path = self.cache_path.with_suffix(f".{uuid.uuid4().hex}.tmp")
            temporary_path.write_bytes(pickle.dumps(fitted))
            temporary_path.replace(self.cache_path)
        return fitted

    def load_result(self) -> FittedWindow | None:
        if not self.cache_path or not self.cache_path.is_file():
            return None
        self.cache_path.touch()
        return pickle.loads(self.cache_path.read_bytes())


def _fit_in_worker(task: WindowTask, dataset_path: Path, init_options: dict[str, Any], data_version: str) -> None:
    init_without_recorder(init_options)
    if task.compute_data_version(reader := get_active_reader()) != data_version:
        raise InputError(f"The data in {reader.root} differs from the version that the run began with.")
    task.fit(joblib.load(dataset_path, mmap_mode="c"))


def _dump_dataset(dataset: DatasetH, path: Path) -> None:
    """Save a dataset with its panel, which workers then memory-map. Qlib's own handlers load for each window."""
    dataset.config(dump_all=isinstance(dataset.handler, PanelHandler), recursive=True)
    try:
        joblib.dump(dataset, path)
    finally:
        dataset.config(dump_all=False, recursive=True)


class WindowFitter:
    """Fits windows of one model config and dataset. During a run, it stores each fit and reuses stored ones.

    Without `use_cache`, stored fits last only until the run finishes.
    """

    def __init__(self, model_config: dict[str, Any], dataset: DatasetH, reader: QlibDataReader, use_cache: bool):
        self.model_config, self.dataset, self.reader = model_config, dataset, reader
        self.checkpoint_directory = self.cache_directory = get_checkpoint_directory()
        handler = dataset.handler
        components = [dataset, handler, handler.infer_processors, handler.learn_processors, get_custom_operators()]
        modules = find_user_modules([model_config, components])
        # A class in a script or notebook has no module file whose changes could be detected.
        if self.checkpoint_directory and use_cache and "__main__" not in str([model_config, type(handler)]):
            self.cache_directory = get_cache_directory(get_active_recorder()) / "windows"
            self.cache_directory.mkdir(exist_ok=True)
        self.recipe_key = compute_digest(model_config, _strip_dates(dataset), modules, version("qlib_film"))

    def make_task(self, segments: Segments, length: TrainingLength, warm_start: Model | None = None) -> WindowTask:
        task = WindowTask(self.model_config, segments, length, warm_start)
        if not self.checkpoint_directory or not self.cache_directory:
            return task
        day_ranges = {name: get_day_range(self.reader.days, *dates) for name, dates in segments.items()}
        weights = [network.weights for network in list_networks(warm_start)] if warm_start else None
        key = compute_digest(self.recipe_key, day_ranges, length, weights, task.compute_data_version(self.reader))
        return replace(
            task, cache_path=self.cache_directory / f"{key}.pkl", checkpoint_directory=self.checkpoint_directory / key
        )

    def fit_window(self, task: WindowTask, title: str) -> FittedWindow:
        cached = task.load_result()
        log_info(f"{title}: {task}{' (cached)' if cached else ''}")
        return cached or task.fit(self.dataset)

    def fit_windows(self, tasks: list[WindowTask], executor: Executor) -> list[FittedWindow]:
        """Fit independent windows, with `executor` if it is parallel and more than one is not cached."""
        titles = [f"Window {number} of {len(tasks)}" for number in range(1, len(tasks) + 1)]
        pending = [index for index, task in enumerate(tasks) if not (task.cache_path and task.cache_path.is_file())]
        fitted = self._fit_in_parallel(tasks, pending, titles, executor) if len(pending) > 1 else {}
        return [fitted.get(index) or self.fit_window(task, titles[index]) for index, task in enumerate(tasks)]

    def _fit_in_parallel(
        self, tasks: list[WindowTask], pending: list[int], titles: list[str], executor: Executor
    ) -> dict[int, Any]:
        if not executor.is_parallel:
            return {}
        # Workers on other machines see the working directory, but not this machine's temporary directory.
        with tempfile.TemporaryDirectory(dir=self.checkpoint_directory or Path.cwd()) as name:
            dataset_path, jobs, submitted = Path(name, "dataset.joblib"), [], []
            _dump_dataset(self.dataset, dataset_path)
            for index in pending:
                task = replace(tasks[index], cache_path=tasks[index].cache_path or Path(name, f"{index}.pkl"))
                arguments = task, dataset_path, get_init_options(), task.compute_data_version(self.reader)
                jobs.append(Job.create(_fit_in_worker, *arguments, log_path=Path(name, f"{index}.log")))
                submitted.append(task)
            errors = []
            for position, result in executor.run_jobs(jobs):
                log_info(f"{titles[pending[position]]}: {submitted[position]}{' (failed)' if result.error else ''}")
                if result.error:
                    errors.append(f"{titles[pending[position]]} failed: {result.error}")
                    if (log_path := jobs[position].log_path).is_file():
                        log_info(log_path.read_text(errors="replace"))
            if errors:
                raise InputError(errors[0])
            return {index: task.load_result() for index, task in zip(pending, submitted, strict=True)}


def _strip_dates(dataset: DatasetH) -> DatasetH:
    """Return a copy of `dataset` without the dates and statistics that each window replaces."""
    template = copy_without_data(dataset)
    template.segments = {}
    template.handler.config(start_time=None, end_time=None)
    if isinstance(template.handler, PanelHandler):
        template.handler.fit_on(None, None)
    return template
