"""Qlib's MLflow experiment manager, with run identities, batched logging and safe concurrent creation of the store."""

import subprocess
import time
from collections import deque
from typing import Any

from mlflow.entities import Metric, Param
from qlib.workflow.exp import MLflowExperiment
from qlib.workflow.expm import MLflowExpManager
from qlib.workflow.recorder import MLflowRecorder, Recorder

from qlib_film.errors import InputError
from qlib_film.qlib_adapter import (
    configure_logging,
    get_active_reader,
    get_active_recorder,
    has_daily_data,
    import_contrib_models_quietly,
)
from qlib_film.tracking.cache import clean_cache
from qlib_film.tracking.fingerprint import TASK_TAG
from qlib_film.tracking.store_uri import lock_store
from qlib_film.tracking.validation import check_active_task


class _Recorder(MLflowRecorder):
    """Logs in batches: Qlib commits one transaction for each parameter and each boosting round."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._pending_metrics: deque[Metric] = deque()

    def _log_uncommitted_code(self) -> None:
        """Skip this outside a git repository, where Qlib would print git's help text."""
        if subprocess.run("git rev-parse --git-dir", shell=True, capture_output=True).returncode == 0:
            super()._log_uncommitted_code()

    def log_params(self, **values: Any) -> None:
        self.client.log_batch(self.id, params=[Param(name, str(value)) for name, value in values.items()])

    def log_metrics(self, step: int | None = None, **values: Any) -> None:
        timestamp = int(1000 * time.time())
        self._pending_metrics.extend(Metric(name, float(value), timestamp, step or 0) for name, value in values.items())
        if self.async_log:
            self.async_log(self._flush_metrics)
        else:
            self._flush_metrics()

    def _flush_metrics(self) -> None:
        if count := len(self._pending_metrics):
            self.client.log_batch(self.id, metrics=[self._pending_metrics.popleft() for _ in range(count)])

    def save_objects(self, local_path: Any = None, artifact_path: str | None = None, **objects: Any) -> None:
        """Qlib saves the task before it constructs the model and loads any data."""
        super().save_objects(local_path, artifact_path, **objects)
        task = objects.get("task")
        if isinstance(task, dict) and {"model", "dataset"} <= task.keys() and self == get_active_recorder():
            import_contrib_models_quietly(task["model"])
            if has_daily_data():
                check_active_task()


class _Experiment(MLflowExperiment):
    def create_recorder(self, recorder_name: str | None = None) -> MLflowRecorder:
        return _Recorder(self.id, self._uri, recorder_name or self._default_rec_name)


class ExpManager(MLflowExpManager):
    def __init__(self, uri: str, default_exp_name: str | None) -> None:
        super().__init__(uri, default_exp_name)
        configure_logging()

    def _get_or_create_exp(self, *arguments: Any, **options: Any) -> tuple[MLflowExperiment, bool]:
        with lock_store(self.uri):
            experiment, is_new = super()._get_or_create_exp(*arguments, **options)
        return _Experiment(experiment.id, experiment.name, self.uri), is_new

    def end_exp(self, recorder_status: str = Recorder.STATUS_S, **options: Any) -> None:
        """Fail a run whose data changed while it ran, and delete the checkpoints of one that saved its model."""
        recorder = get_active_recorder()
        if recorder and recorder_status == Recorder.STATUS_FI and TASK_TAG in recorder.list_tags():
            try:
                get_active_reader().require_unchanged(allow_append=True)
            except InputError:
                super().end_exp(Recorder.STATUS_FA, **options)
                raise
            if "params.pkl" in recorder.list_artifacts():
                clean_cache(recorder)
        super().end_exp(recorder_status, **options)
