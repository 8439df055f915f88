import pickle
import shutil
import sys
from pathlib import Path

import pytest
from mlflow import MlflowClient

from qlib_film.executors import Executor, JobResult

SMALL_WORKFLOW = """
sys: {rel_path: [.]}
task:
  model:
    class: LGBModel
    module_path: qlib.contrib.model.gbdt
    kwargs: {num_boost_round: 5, num_leaves: 4, feature_fraction: 0.5}
  dataset:
    class: PanelDataset
    module_path: qlib_film.handlers
    kwargs:
      handler:
        class: FilmHandler
        module_path: qlib_film.handlers
        kwargs: {start_time: 2015-09-01, end_time: 2016-06-30, window: 2, sampling: 5, horizon: 5}
      segments: {train: [2015-09-01, 2016-02-29], valid: [2016-03-01, 2016-04-30], test: [2016-05-01, 2016-06-30]}
  ranking: {cost: 0.003}
  record:
    - {class: SignalRecord, module_path: qlib.workflow.record_temp, kwargs: {model: <MODEL>, dataset: <DATASET>}}
    - {class: RankingRecord, module_path: qlib_film.evaluation, kwargs: <ranking>}
"""


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    MlflowClient(f"sqlite:///{path}")
    return path


@pytest.fixture(autouse=True)
def copy_empty_store(isolate_home, empty_store):
    """Creating MLflow's tables takes longer than most tests."""
    shutil.copy(empty_store, "mlflow.db")


@pytest.fixture
def write_workflow(market_directory, monkeypatch):
    """A function that writes a small LightGBM workflow, with each (old, new) text replaced."""
    monkeypatch.setenv("QLIB_DATA", str(market_directory))

    def write(name, *replacements):
        text = SMALL_WORKFLOW
        for old, new in replacements:
            assert old in text
            text = text.replace(old, new)
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
        return name

    return write


@pytest.fixture
def inline_jobs(monkeypatch):
    """Run jobs in this process and skip the HTML report. The value lists the arguments of each job."""
    calls = []

    def run_jobs(executor, jobs):
        for index, job in enumerate(jobs):
            function, arguments = pickle.loads(job.pickled_call)
            calls.append(arguments)
            # The jobs inside this one run serially.
            arguments = [Executor() if isinstance(argument, Executor) else argument for argument in arguments]
            with arguments[0].use_import_paths():
                value = function(*arguments)
            yield index, JobResult(value)

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(Executor, "run_jobs", run_jobs)
    monkeypatch.setattr("qlib_film.experiments.compare.render_report", lambda *arguments: "")
    return calls
