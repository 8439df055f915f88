"""Find runs in an MLflow store, and load their models."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import qlib
from mlflow import MlflowClient
from mlflow.entities import Run
from qlib.cli.run import sys_config
from qlib.workflow.recorder import MLflowRecorder

from qlib_film.analysis.run_result import RunResult
from qlib_film.defaults import RECORDER_URI
from qlib_film.errors import InputError, format_names, make_unknown_name_error
from qlib_film.market.calendar import get_day_range
from qlib_film.market.reader import QlibDataReader
from qlib_film.qlib_adapter import configure_logging, get_active_reader, import_contrib_models_quietly, load_artifact
from qlib_film.tracking.identity import (
    DATA_DIRECTORY_TAG,
    DATA_VERSION_TAG,
    VARIANT_TAG,
    VERSION_TAG,
    RunIdentity,
    restore_user_modules,
)
from qlib_film.tracking.store_uri import get_database_path, lock_store, resolve_uri

_MAX_RESULTS = 50_000


def get_variant(run: Run) -> str:
    """Return the options in which `run` differs from its workflow file; empty for the workflow's own run."""
    if VARIANT_TAG in run.data.tags or VERSION_TAG in run.data.tags:
        return run.data.tags.get(VARIANT_TAG, "")
    # Release 0.2.0 recorded a variant only in the run name, as "WORKFLOW OPTION=VALUE ...".
    head, separator, tail = run.info.run_name.partition("=")
    return head.rpartition(" ")[2] + separator + tail if separator and " " in head else ""


@dataclass(frozen=True)
class LoadedRun:
    """A run's fitted model and its dataset without data. Qlib is initialised on `reader`'s directory."""

    result: RunResult
    identity: RunIdentity
    config: dict[str, Any]
    model: Any
    dataset: Any
    reader: QlibDataReader


class RunStore:
    """The finished runs of one MLflow store."""

    def __init__(self, uri: str, create: bool = False) -> None:
        self.uri, database = resolve_uri(uri), get_database_path(uri)
        if not create and database and not database.is_file():
            raise InputError(f"No recorder at {self.uri}. Run this where you ran qrun, or name it with --recorder.")
        configure_logging()
        if create:
            with lock_store(self.uri):
                MlflowClient(self.uri)
        self.client = MlflowClient(self.uri)

    def init_qlib(self, config: dict[str, Any], **overrides: Any) -> None:
        """Initialise Qlib with a workflow's `qlib_init`, but on this store."""
        arguments = {"uri": self.uri, "default_exp_name": "qlib_film"}
        manager = {"class": "ExpManager", "module_path": "qlib_film.recorder", "kwargs": arguments}
        qlib.init(**config.get("qlib_init", {}) | {"exp_manager": manager} | overrides)
        # Importing Qlib's records resets the level of its workflow logger, but not that of the handlers.
        for handler in logging.getLogger("qlib").handlers if "logging_level" in overrides else ():
            handler.setLevel(overrides["logging_level"])

    def _get_experiment_names(self) -> dict[str, str]:
        return {found.experiment_id: found.name for found in self.client.search_experiments(max_results=_MAX_RESULTS)}

    def list_finished_runs(self, condition: str = "") -> list[Run]:
        """Return the finished runs that match an MLflow filter, newest first."""
        query = " AND ".join(filter(None, ["attributes.status = 'FINISHED'", condition]))
        return list(self.client.search_runs(list(self._get_experiment_names()), query, max_results=_MAX_RESULTS))

    def make_result(self, run: Run, name: str) -> RunResult:
        directory = run.data.tags.get(DATA_DIRECTORY_TAG)
        recorder = MLflowRecorder(run.info.experiment_id, self.uri, mlflow_run=run)
        return RunResult(name, recorder, Path(directory) if directory else None)

    def find(self, names: list[str]) -> list[RunResult]:
        """Find runs by id, run name or experiment. Without `names`, find one for each experiment, newest first.

        A run name means its newest run, and an experiment means its newest run that is not a variant.
        """
        experiments, runs = self._get_experiment_names(), self.list_finished_runs()
        if not runs:
            raise InputError(f"{self.uri} holds no finished run. Run a workflow first.")
        by_name: dict[str, Run] = {}
        variant_names: dict[str, list[str]] = {}
        for run in runs:
            experiment = experiments[run.info.experiment_id]
            if get_variant(run):
                variant_names.setdefault(experiment, []).append(run.info.run_name)
            else:
                by_name.setdefault(experiment, run)
        # An experiment with only variants is represented by the newest one, under that variant's name.
        defaults = [*by_name, *(found[0] for name, found in variant_names.items() if name not in by_name)]
        for run in runs:
            by_name.setdefault(run.info.run_name, run)
        by_id = {run.info.run_id: run for run in runs}
        names = list(dict.fromkeys(names or defaults))
        for name in set(names) - by_name.keys() - by_id.keys():
            if name in variant_names:
                raise InputError(
                    f"Experiment {name} has only variants of its workflow. Run the workflow itself, or name one of "
                    f"these: {format_names(map(repr, dict.fromkeys(variant_names[name])))}."
                )
            raise make_unknown_name_error("finished run", name, by_name)
        titles = {name: name for name in names}
        for name in by_id.keys() & titles.keys():
            run = by_id[name]
            titles[name] = run.info.run_name if get_variant(run) else experiments[run.info.experiment_id]
        title_counts = Counter(titles.values())
        found = [(by_id.get(name) or by_name[name], title) for name, title in titles.items()]
        return [
            self.make_result(run, title + f" {run.info.run_id[:6]}" * (title_counts[title] > 1)) for run, title in found
        ]

    def get_identity(self, result: RunResult, model: Any = None) -> RunIdentity:
        """With a walk-forward `model`, the training dates are those of its last window."""
        run, dataset = self.client.get_run(result.recorder.id), result.task.get("dataset")
        segments = dataset.get("kwargs", {}).get("segments") if isinstance(dataset, dict) else None
        segments = getattr(model, "latest_segments", None) or segments or getattr(dataset, "segments", {})
        dates = segments.get("train")
        if dates and result.reader and (days := get_day_range(result.reader.days, *dates)):
            dates = result.reader.days[[days[0], days[-1]]]
        return RunIdentity(
            run_id=run.info.run_id,
            experiment=self.client.get_experiment(run.info.experiment_id).name,
            variant=get_variant(run),
            training_dates=None if dates is None else (str(dates[0])[:10], str(dates[1])[:10]),
            data_directory=result.data_path,
            data_version=run.data.tags.get(DATA_VERSION_TAG),
        )

    def load_run(self, result: RunResult, data_directory: Path | str | None = None) -> LoadedRun:
        """Initialise Qlib on the run's data directory, or on `data_directory`, and load the model and dataset.

        Raises InputError if the source of a user's class has changed since the run was trained.
        """
        recorder = result.recorder
        if not {"params.pkl", "dataset"} <= set(recorder.list_artifacts()):
            raise InputError(f"Run {result.name} saved no model and dataset. Name a run that qrun or compare made.")
        restore_user_modules(recorder)
        config = result.config
        if not (data_directory := data_directory or result.data_path):
            raise InputError(f"Run {result.name} does not record its Qlib data directory. Name it with --data.")
        for workflow_path in self._list_workflow_paths(recorder):
            sys_config(config, workflow_path)
        self.init_qlib(config, provider_uri=str(data_directory), logging_level=logging.ERROR)
        reader = get_active_reader()
        import_contrib_models_quietly(result.task.get("model"))
        model, dataset = (load_artifact(recorder, name) for name in ("params.pkl", "dataset"))
        return LoadedRun(result, self.get_identity(result, model), config, model, dataset, reader)

    def _list_workflow_paths(self, recorder: MLflowRecorder) -> list[Path]:
        """Return candidates for the workflow file, against which Qlib resolves `sys.rel_path`."""
        database = get_database_path(self.uri)
        project = database.parent if database else Path.cwd()
        command = recorder.list_params().get("cmd-sys.argv", "")
        named = [word for word in command.split() if word.endswith((".yaml", ".yml"))]
        return [project / path for path in [*named, "workflows/workflow.yaml", "workflow.yaml"]]


def report(runs: list[str], out: Path | str, *, recorder: str = RECORDER_URI) -> Path:
    from qlib_film.report.comparison import render_report

    path = Path(out).expanduser()
    path = path if path.suffix.lower() in (".html", ".htm") else path / "report.html"
    results = RunStore(recorder).find(runs)
    if not runs and not (results := [run for run in results if "label.pkl" in run.recorder.list_artifacts()]):
        raise InputError(f"No run in {recorder} has scores and labels. Add SignalRecord to the workflow.")
    page = render_report(results)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8")
    return path.resolve()
