"""Validate one workflow, and run it in a job's process."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from qlib.cli.run import sys_config
from qlib.utils import auto_filter_kwargs, fill_placeholder, init_instance_by_config
from qlib.workflow.recorder import Recorder

from qlib_film.errors import InputError
from qlib_film.executors import Executor, use_default_executor
from qlib_film.experiments.recording import record_run, save_model
from qlib_film.experiments.reuse import load_trained_model
from qlib_film.experiments.run_store import RunStore
from qlib_film.experiments.workflows import Workflow
from qlib_film.market.reader import QlibDataReader
from qlib_film.models.members import make_model
from qlib_film.qlib_adapter import get_active_reader
from qlib_film.tracking.fingerprint import TRAINING_TAG
from qlib_film.tracking.identity import VARIANT_TAG
from qlib_film.tracking.validation import check_dataset, check_records


class RunOutcome(NamedTuple):
    run_id: str
    status: str


@contextmanager
def open_workflow(workflow: Workflow, store: RunStore) -> Iterator[QlibDataReader]:
    """Apply a workflow's `sys` and `qlib_init` sections, and prefix validation errors with its name."""
    try:
        with workflow.use_import_paths():
            store.init_qlib(workflow.config, logging_level=logging.ERROR)
            yield get_active_reader()
    except (ValueError, TypeError, NotImplementedError) as error:
        raise InputError(f"{workflow.name}: {error}") from None


def check_task(task: dict[str, Any]) -> None:
    """Raise for every error that can be found without training."""
    make_model(task["model"])
    check_dataset(task["dataset"])
    check_records(task)


def _generate_records(task: dict[str, Any], recorder: Recorder, model: Any, dataset: Any) -> None:
    records = fill_placeholder(copy.deepcopy(task), {"<MODEL>": model, "<DATASET>": dataset}).get("record", [])
    for record in [records] if isinstance(records, dict) else records:
        init_instance_by_config(
            record,
            recorder=recorder,
            default_module="qlib.workflow.record_temp",
            try_kwargs={"model": model, "dataset": dataset},
        ).generate()


def run_workflow(
    workflow: Workflow, store_uri: str, training_key: str, trained_run_id: str | None, window_executor: Executor
) -> RunOutcome:
    """Record one run. It takes its model from `trained_run_id` if possible, and otherwise trains one."""
    store, task = RunStore(store_uri), workflow.task
    sys_config(workflow.config, workflow.path)
    store.init_qlib(workflow.config)
    tags = {VARIANT_TAG: workflow.variant} if workflow.variant else {}
    with record_run(workflow.experiment, workflow.run_name, workflow.config, tags) as recorder:
        if recorder.list_tags().get(TRAINING_TAG) != training_key:
            raise InputError("The data or the user's code changed while compare was running. Run it again.")
        model = init_instance_by_config(copy.deepcopy(task["model"]))
        dataset = init_instance_by_config(copy.deepcopy(task["dataset"]))
        trained = load_trained_model(store, trained_run_id, dataset) if trained_run_id else None
        if trained is None:
            with use_default_executor(window_executor):
                auto_filter_kwargs(model.fit, warning=False)(dataset, reweighter=task.get("reweighter"))
        model = model if trained is None else trained
        save_model(recorder, model, dataset)
        _generate_records(task, recorder, model, dataset)
    return RunOutcome(recorder.id, "trained" if trained is None else "model reused")
