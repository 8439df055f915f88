"""Run workflows, reuse finished runs, and report on them together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from qlib_film.analysis.run_result import RunResult, group_comparable_runs
from qlib_film.console import log_info
from qlib_film.defaults import RECORDER_URI
from qlib_film.executors import Executor, Job
from qlib_film.experiments import DEFAULT_FOLDS, DEFAULT_TRIALS
from qlib_film.experiments.job import RunOutcome, check_task, open_workflow, run_workflow
from qlib_film.experiments.reuse import find_equal_run, find_trained_run, find_unversioned_run
from qlib_film.experiments.run_store import RunStore
from qlib_film.experiments.search import Search, parse_search_space
from qlib_film.experiments.variants import FitOverrides, expand_grid, get_base_model_config
from qlib_film.experiments.workflows import Workflow
from qlib_film.market.reader import QlibDataReader
from qlib_film.report.comparison import render_report
from qlib_film.report.spreadsheet import write_csv
from qlib_film.tracking.fingerprint import TASK_TAG, TRAINING_TAG, compute_run_tags

_PRINTED_COLUMNS = ["Valid Rank IC", "IC", "Rank IC", "Rank ICIR", "Net Excess IR", "status"]


@dataclass
class Comparison:
    output_directory: Path
    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    failures: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = []
        for group, rows in self.table.groupby("group", sort=False):
            printed = rows.set_index("workflow").filter(_PRINTED_COLUMNS).rename_axis(None)
            lines += [str(group), printed.round(4).to_string(na_rep="")]
        lines += [f"Failed: {name}: {reason}" for name, reason in self.failures.items()]
        paths = [self.output_directory / name for name in ("results.csv", "report.html")]
        return "\n".join(lines + [f"Wrote {path}" for path in paths if path.exists()])


@dataclass
class _PlannedRun:
    workflow: Workflow
    training_key: str
    is_walk_forward: bool
    trained_run_id: str | None
    outcome: RunOutcome | None
    error: str | None = None


def _plan_runs(workflows: list[Workflow], store: RunStore) -> list[_PlannedRun]:
    """Validate every workflow, and find the finished runs that it can reuse."""
    data_versions: dict[QlibDataReader, str] = {}
    finished, plan = store.list_finished_runs(), []
    for workflow in workflows:
        with open_workflow(workflow, store) as reader:
            check_task(workflow.task)
            if reader not in data_versions:
                data_versions[reader] = reader.compute_fingerprint()
            tags, model = compute_run_tags(workflow.task, data_versions[reader]), workflow.task["model"]
            equal = find_equal_run(store, finished, workflow, tags[TASK_TAG])
            trained = find_trained_run(finished, tags[TRAINING_TAG])
            trained = trained or find_unversioned_run(store, finished, workflow, reader)
            plan.append(
                _PlannedRun(
                    workflow,
                    training_key=tags[TRAINING_TAG],
                    is_walk_forward=get_base_model_config(model) is not model,
                    trained_run_id=trained.info.run_id if trained else None,
                    outcome=RunOutcome(equal.info.run_id, "reused") if equal else None,
                )
            )
    return plan


def _execute_plan(plan: list[_PlannedRun], store: RunStore, executor: Executor, log_directory: Path) -> None:
    """Run one job for each distinct model, and then the jobs that differ from one of those only in their records."""
    pending = {number: run for number, run in enumerate(plan, 1) if not run.outcome}
    log_info(f"{len(plan) - len(pending)} reused, {len(pending)} to run; logs are in {log_directory}")
    for name in {run.workflow.experiment for run in pending.values()}:
        # Created here so that every job stores its artifacts under this working directory.
        if not store.client.get_experiment_by_name(name):
            store.client.create_experiment(name)
    first_numbers = {run.training_key: number for number, run in reversed(pending.items())}
    deferred = {n for n, run in pending.items() if not run.trained_run_id and first_numbers[run.training_key] != n}
    finished_count = 0
    for numbers in (sorted(pending.keys() - deferred), sorted(deferred)):
        # A walk-forward run on its own distributes its windows instead.
        distribute_windows = len(numbers) == 1 and pending[numbers[0]].is_walk_forward
        run_executor, window_executor = (Executor(), executor) if distribute_windows else (executor, Executor())
        jobs = []
        for number in numbers:
            run = pending[number]
            trained = pending[first_numbers[run.training_key]].outcome
            trained_run_id = trained.run_id if trained else run.trained_run_id
            arguments = run.workflow, store.uri, run.training_key, trained_run_id, window_executor
            log_path = log_directory / f"{number}-{run.workflow.file_stem}.log"
            jobs.append(Job.create(run_workflow, *arguments, log_path=log_path))
        for index, result in run_executor.run_jobs(jobs):
            run, finished_count = pending[numbers[index]], finished_count + 1
            run.outcome, run.error = result.value, result.error and f"{result.error} (see {jobs[index].log_path})"
            status = f"failed: {result.error}" if result.error else "finished"
            log_info(f"[{finished_count}/{len(pending)}] {run.workflow.name}: {status}")


def _write_results(comparison: Comparison, results: list[RunResult], statuses: dict[str, str]) -> None:
    rows = [
        {"workflow": run.name, "group": group, "status": statuses[run.name], **run.row, "run_id": run.recorder.id}
        for group, runs in group_comparable_runs(results).items()
        for run in runs
    ]
    rows += [{"workflow": name, "status": "failed", "error": reason} for name, reason in comparison.failures.items()]
    table = pd.DataFrame(rows)
    comparison.table = table.reindex(columns=list(dict.fromkeys(["workflow", "group", *table])))
    write_csv(comparison.table, comparison.output_directory / "results.csv")
    page = comparison.output_directory / "report.html"
    if results:
        page.write_text(render_report(results, list(comparison.failures)), encoding="utf-8")
    else:
        page.unlink(missing_ok=True)


def compare(
    workflows: Sequence[Path | str],
    out: Path | str,
    *,
    seeds: Sequence[int | str] | None = None,
    grid: Sequence[str] = (),
    rolling: int | None = None,
    sliding: bool = False,
    train_to_start: bool = False,
    search: Sequence[str] = (),
    trials: int = DEFAULT_TRIALS,
    folds: int = DEFAULT_FOLDS,
    jobs: int = 1,
    cluster: str | None = None,
    recorder: str = RECORDER_URI,
) -> Comparison:
    """Run `workflows` and write their results to the directory `out`; docs/compare.md explains the options."""
    overrides, space = FitOverrides(seeds, rolling, sliding, train_to_start), parse_search_space(search)
    expanded = expand_grid([Path(path).expanduser() for path in workflows], grid)
    store, executor = RunStore(recorder, create=True), Executor(jobs, cluster)
    comparison = Comparison(Path(out).expanduser().resolve())
    planned = []
    if space:
        searches = [Search(workflow, overrides, space, folds, store) for workflow in expanded]
        planned = [search.run_trials(trials, executor, comparison.output_directory) for search in searches]
    else:
        for workflow in expanded:
            with workflow.use_import_paths():
                planned.append(overrides.apply(workflow))
    plan = _plan_runs(planned, store)
    (comparison.output_directory / "logs").mkdir(parents=True, exist_ok=True)
    _execute_plan(plan, store, executor, comparison.output_directory / "logs")

    results, statuses = [], {}
    for run in plan:
        name = run.workflow.name
        if not run.outcome:
            comparison.failures[name] = str(run.error)
            continue
        result = store.make_result(store.client.get_run(run.outcome.run_id), name)
        if "label.pkl" in result.recorder.list_artifacts():
            results.append(result)
            statuses[name] = run.outcome.status
        else:
            comparison.failures[name] = "it records no scores and labels; add SignalRecord"
    _write_results(comparison, results, statuses)
    return comparison
