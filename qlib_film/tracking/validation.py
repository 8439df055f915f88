"""Validate a task before training. Qlib constructs the records only afterwards."""

import copy
from typing import Any

from qlib.utils import fill_placeholder

from qlib_film.errors import InputError, make_unknown_name_error
from qlib_film.market.calendar import get_day_range
from qlib_film.qlib_adapter import (
    check_arguments,
    configure_logging,
    get_active_reader,
    get_active_recorder,
    import_gym_quietly,
    load_artifact,
    reopen_active_reader,
    resolve_config,
)
from qlib_film.tracking.fingerprint import TASK_TAG
from qlib_film.tracking.identity import record_identity


def check_benchmark(benchmark: str) -> None:
    reader = get_active_reader()
    if not reader.has_field("close", [benchmark]):
        raise make_unknown_name_error(f"benchmark in {reader.root}:", benchmark, reader.list_benchmarks())


def check_records(task: dict[str, Any]) -> None:
    """A record class may add its own checks as a `preflight(task, **options)` class method."""
    import_gym_quietly()
    task = fill_placeholder(copy.deepcopy(task), {"<MODEL>": None, "<DATASET>": None, "<PRED>": None})
    records = task.get("record", [])
    for record in [records] if isinstance(records, dict) else records:
        cls, arguments = resolve_config(record, "qlib.workflow.record_temp")
        check_arguments(cls, arguments)
        if hasattr(cls, "preflight"):
            cls.preflight(task, **arguments)
        elif isinstance(benchmark := (arguments.get("config") or {}).get("backtest", {}).get("benchmark"), str):
            check_benchmark(benchmark)


def check_dataset(config: Any) -> None:
    """Validate a dataset config as far as is possible without loading prices."""
    _, arguments = resolve_config(config)
    if isinstance(arguments.get("handler"), dict):
        handler, options = resolve_config(arguments["handler"])
        if hasattr(handler, "options_type"):
            handler(**options).check()
        elif isinstance(options.get("instruments"), str):
            get_active_reader().read_pool(options["instruments"])
    for dates in arguments.get("segments", {}).values():
        if isinstance(dates, list | tuple) and len(dates) == 2 and not get_day_range(get_active_reader().days, *dates):
            raise InputError(f"The data has no day from {dates[0]} to {dates[1]}. Change the segments.")


def check_active_task() -> None:
    """Validate the active run's records and record its identity, once. Outside a run with a task, do nothing."""
    recorder = get_active_recorder()
    if recorder and TASK_TAG not in recorder.list_tags() and "task" in recorder.list_artifacts():
        configure_logging()
        reopen_active_reader()
        task = load_artifact(recorder, "task")
        check_records(task)
        record_identity(recorder, task)
