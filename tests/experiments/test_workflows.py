"""Every shipped workflow trains and scores, and each kind of workflow also runs its backtest and report."""

import shutil
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from qlib.model.trainer import task_train
from qlib.utils import init_instance_by_config

from qlib_film.analysis.run_result import RunResult
from qlib_film.data.convert import convert
from qlib_film.experiments.recording import record_run, save_model
from qlib_film.experiments.workflows import load_workflow
from qlib_film.handlers.cloning import clone_dataset
from qlib_film.market.calendar import get_day_range
from qlib_film.models.rolling import fit_latest_window
from qlib_film.production.predict import predict
from qlib_film.templates import copy_workflows
from qlib_film.tracking.validation import check_records
from tests.helpers import ROOT, activate_directory, change_future

WORKFLOWS = sorted((ROOT / "workflows").rglob("*.yaml"))
# Each of the others shares its records and its kind of model with one of these.
FULLY_RECORDED = ("film_tcn_csi_all", "flagship_csi_all", "enhanced_csi300", "rsap_dfm_csi300", "tra_csi300")
SMALL_OPTIONS = {"n_epochs": 1, "max_steps": 20, "seeds": [1], "num_boost_round": 5, "batch_size": 64, "lambda_l1": 0}
SMALL_OPTIONS |= {"min_data_in_leaf": 20, "min_child_weight": 20, "max_depth": 2}
CUTOFF = "2019-12-13"


def shrink_options(options):
    options |= {name: value for name, value in SMALL_OPTIONS.items() if name in options}
    for config in [*options.get("members", {}).values(), options.get("model")]:
        if isinstance(config, dict):
            shrink_options(config["kwargs"])


def load_small_task(path):
    task = load_workflow(path).task
    dataset = task["dataset"]["kwargs"]
    shrink_options(task["model"]["kwargs"])
    shrink_options(dataset)
    handler = dataset["handler"]["kwargs"]
    months = (10, 11, 12) if handler.get("sampling", 1) == 1 and handler.get("horizon", 1) < 5 else (3, 7, 10)
    starts = [date(2019, month, 1) for month in months]
    dataset["segments"] = {
        "train": [starts[0], date(2019, months[1] - 1, 28)],
        "valid": [starts[1], date(2019, months[2] - 1, 28)],
        "test": [starts[2], date(2019, 12, 31)],
    }
    handler |= {"start_time": starts[0], "end_time": date(2019, 12, 31)}
    if "fit_end_time" in handler:
        # Qlib's own handler is slow.
        handler["instruments"] = [f"SH6000{number:02}" for number in range(12)]
        handler["fit_start_time"], handler["fit_end_time"] = dataset["segments"]["train"]
    return task


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.stem)
def test_a_shipped_workflow_runs(reader, path):
    task = load_small_task(path)
    check_records(task)
    if path.stem not in FULLY_RECORDED:
        task["record"] = [record for record in task["record"] if record["class"] in ("SignalRecord", "RankingRecord")]
    run = RunResult(path.stem, task_train(task, path.stem))
    assert len(run.daily) >= 3 and "Paper Long-Short Sharpe" in run.recorder.list_metrics()
    if path.stem in FULLY_RECORDED:
        assert run.account["turnover"].sum() > 0 and "report.html" in run.recorder.list_artifacts()
    if path.stem == "rsap_dfm_csi300":
        stocks, days = run.load("factors/stocks.pkl")[1], run.load("factors/days.pkl")[1]
        factors = days.filter(regex=r"factor\d").reindex(stocks.index, level="datetime").to_numpy()
        expected = stocks["alpha"] + (stocks.filter(like="beta").to_numpy() * factors).sum(axis=1)
        assert run.scores.to_list() == pytest.approx(expected.to_list(), abs=1e-5) and (stocks["std"] > 0).all()


def test_a_task_may_hold_a_dataset_instance(reader):
    task = load_small_task(ROOT / "workflows/factorvae_csi300.yaml")
    task["dataset"] = init_instance_by_config(task["dataset"])
    check_records(task)
    assert "report.html" in task_train(task, "instance").list_artifacts()


@pytest.fixture(scope="module")
def changed_directory(market, tmp_path_factory):
    root = tmp_path_factory.mktemp("changed")
    change_future(market, CUTOFF, "changed").write(root / "files")
    convert(root / "files", root / "qlib")
    return root / "qlib"


@pytest.mark.parametrize("name", ["flagship_csi_all", "flagship_csi300", "enhanced_csi500"])
def test_fit_and_refit_ignore_later_data_and_predict_agrees(market_directory, changed_directory, name):
    def compute_scores(directory):
        reader, task = activate_directory(directory), load_small_task(ROOT / f"workflows/{name}.yaml")
        # A cached window would hide any dependence on the later data.
        shutil.rmtree(".qlib_film", ignore_errors=True)
        with record_run("look_ahead", name, {"task": task}, {}) as recorder:
            model, dataset = (init_instance_by_config(task[part]) for part in ("model", "dataset"))
            save_model(recorder, model.fit(dataset), dataset)
            refitted = fit_latest_window(model, task["model"], dataset, get_day_range(reader.days, None, CUTOFF)[-1])
        daily = clone_dataset(dataset, {"test": ("2019-12-02", "2019-12-31")}, sampling=1)
        return model.predict(dataset), model.predict(daily), refitted.predict(daily).loc[CUTOFF]

    (_, changed, changed_refit), (recorded, scores, refit) = map(compute_scores, (changed_directory, market_directory))
    assert changed.loc[:CUTOFF].equals(scores.loc[:CUTOFF]) and not changed.equals(scores)
    assert changed_refit.equals(refit) and not refit.equals(scores.loc[CUTOFF])
    last_day = recorded.index[-1][0]
    ranking = predict("look_ahead", date=last_day).ranking.set_index("instrument")["score"]
    assert ranking.to_dict() == pytest.approx(recorded.loc[last_day].to_dict(), abs=1e-3)


def test_qlib_data_replaces_only_a_missing_data_directory(monkeypatch):
    monkeypatch.setenv("QLIB_DATA", "fallback")
    Path("w.yaml").write_text("qlib_init: {provider_uri: own}\ntask: {model: {}, dataset: {}}")
    assert load_workflow(Path("w.yaml")).config["qlib_init"]["provider_uri"] == str(Path("fallback").resolve())
    Path("own").mkdir()
    assert load_workflow(Path("w.yaml")).config["qlib_init"]["provider_uri"] == str(Path("own").resolve())


def test_copying_workflows_keeps_edited_files():
    edited = Path("workflows/lightgbm_csi_all.yaml")
    assert edited in copy_workflows(Path())[0]
    edited.write_text("edited")
    assert copy_workflows(Path()) == ([], [edited]) and edited.read_text() == "edited"


def test_adarnn_selects_exact_scores_over_biased_noise():
    model = init_instance_by_config(load_workflow(ROOT / "workflows/benchmarks/adarnn_csi300.yaml").task["model"])
    index = pd.MultiIndex.from_product([range(5), range(50)], names=["datetime", "instrument"])
    labels, noise = np.random.default_rng(0).normal(size=(2, len(index)))
    exact, biased = (
        model.calc_all_metrics(pd.DataFrame({"label": labels, "score": scores}, index))[model.metric]
        for scores in (labels, noise + 1)
    )
    assert exact > biased
