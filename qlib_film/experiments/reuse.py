"""Find finished runs whose results or trained model a workflow can reuse."""

from typing import Any

import numpy as np
from mlflow.entities import Run

from qlib_film.analysis.run_result import RunResult
from qlib_film.experiments.run_store import RunStore, get_variant
from qlib_film.experiments.workflows import Workflow
from qlib_film.market.reader import CALENDAR_FILE, QlibDataReader
from qlib_film.models.members import predict_scores
from qlib_film.tracking.fingerprint import (
    TASK_TAG,
    TRAINING_TAG,
    compute_digest,
    find_training_modules,
    get_training_config,
)
from qlib_film.tracking.identity import VERSION_TAG

_QRUN_RUN_NAME = "mlflow_recorder"
_SCORE_TOLERANCE = 1e-5


def _list_experiment_runs(store: RunStore, runs: list[Run], workflow: Workflow) -> list[Run]:
    experiment = store.client.get_experiment_by_name(workflow.experiment)
    return [run for run in runs if experiment and run.info.experiment_id == experiment.experiment_id]


def find_equal_run(store: RunStore, runs: list[Run], workflow: Workflow, task_key: str) -> Run | None:
    """Return a run with the same task, code and data among `runs`, which are ordered newest first.

    For a workflow itself only its newest own run qualifies, since that is the run that its name refers to.
    """
    if not workflow.variant:
        own_runs = [run for run in _list_experiment_runs(store, runs, workflow) if not get_variant(run)]
        stem = workflow.name.partition(" ")[0]
        runs = [run for run in own_runs if run.info.run_name.partition(" ")[0] in (stem, _QRUN_RUN_NAME)][:1]
    return next((run for run in runs if run.data.tags.get(TASK_TAG) == task_key), None)


def find_trained_run(runs: list[Run], training_key: str) -> Run | None:
    return next((run for run in runs if run.data.tags.get(TRAINING_TAG) == training_key), None)


def find_unversioned_run(store: RunStore, runs: list[Run], workflow: Workflow, reader: QlibDataReader) -> Run | None:
    """Return a run of release 0.2.0 that trained this model, on data that was not converted again since.

    Those runs record no data version and no source code, so `load_trained_model` also verifies their scores.
    """
    converted_at = 1000 * (reader.root / CALENDAR_FILE).stat().st_mtime
    candidates = [run for run in runs if VERSION_TAG not in run.data.tags and run.info.start_time > converted_at]
    if not candidates or find_training_modules(workflow.task):
        return None
    expected = compute_digest(get_training_config(workflow.task))
    for run in _list_experiment_runs(store, candidates, workflow):
        result = store.make_result(run, "")
        if (
            compute_digest(get_training_config(result.task)) == expected
            and result.data_path
            and result.data_path.resolve() == reader.root.resolve()
            # That release regressed the labels on the industry's number, which the scores cannot reveal.
            and "industry" not in result.handler_config.get("kwargs", {}).get("learn_neutralise", [])
            and {"params.pkl", "pred.pkl"} <= set(result.recorder.list_artifacts())
        ):
            return run
    return None


def _reproduces_scores(result: RunResult, model: Any, dataset: Any) -> bool:
    recorded, scores = result.load("pred.pkl").iloc[:, 0], predict_scores(model, dataset, "test")
    return scores.index.equals(recorded.index) and np.allclose(scores, recorded, atol=_SCORE_TOLERANCE, equal_nan=True)


def load_trained_model(store: RunStore, run_id: str, dataset: Any) -> Any:
    """Return a run's model, or None if it has none, or has no data version and now scores `dataset` differently."""
    run = store.client.get_run(run_id)
    result = store.make_result(run, "")
    model = result.load("params.pkl")
    is_usable = model is not None and (VERSION_TAG in run.data.tags or _reproduces_scores(result, model, dataset))
    return model if is_usable else None
