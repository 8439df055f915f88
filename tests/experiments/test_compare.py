"""compare: reuse, variants, validation before training, failures, and execution in other processes."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import psutil
import pytest

from qlib_film.errors import InputError
from qlib_film.executors import Executor
from qlib_film.experiments.compare import compare
from qlib_film.experiments.run_store import RunStore, report
from qlib_film.templates import copy_workflows

FILM, TREES = "workflows/film_tcn_csi_all.yaml", "workflows/lightgbm_csi_all.yaml"
# Laid out as Qlib's examples are: anchors, its default data directory, no recorder, and its own records.
QLIB_STYLE = """
qlib_init: {provider_uri: "~/.qlib/qlib_data/cn_data", region: cn, kernels: 1}
market: &market [SH600000, SH600001, SH600002]
task:
  model: {class: LinearModel, module_path: qlib.contrib.model.linear, kwargs: {estimator: ridge, alpha: 5}}
  dataset:
    class: DatasetH
    module_path: qlib.data.dataset
    kwargs:
      handler:
        class: Alpha360
        module_path: qlib.contrib.data.handler
        kwargs: {start_time: 2019-10-01, end_time: 2020-02-01, instruments: *market,
                 fit_start_time: 2019-10-01, fit_end_time: 2019-11-30, infer_processors: [{class: Fillna}]}
      segments: {train: [2019-10-01, 2019-11-30], valid: [2019-12-01, 2019-12-31], test: [2020-01-01, 2020-02-01]}
  record:
    - {class: SignalRecord, module_path: qlib.workflow.record_temp, kwargs: {model: <MODEL>, dataset: <DATASET>}}
    - {class: SigAnaRecord, module_path: qlib.workflow.record_temp}
    - {class: PortAnaRecord, module_path: qlib.workflow.record_temp}
"""
USER_MODELS = """
import multiprocessing, os, pathlib, signal, time
from qlib.model.base import Model

class FirstFeature(Model):
    def __init__(self, **options):
        pass

    def fit(self, dataset):
        pass

    def predict(self, dataset, segment="test"):
        return +dataset.prepare(segment, "feature").iloc[:, 0]

class Failing(FirstFeature):
    def fit(self, dataset):
        raise RuntimeError("no convergence")

class Killed(FirstFeature):
    def fit(self, dataset):
        os.kill(os.getpid(), signal.SIGKILL)

class BlockingOnce(FirstFeature):
    def fit(self, dataset):
        if not pathlib.Path("started").exists():
            pathlib.Path("pids").write_text(f"{multiprocessing.parent_process().pid} {os.getpid()}")
            pathlib.Path("pids").rename("started")
            time.sleep(300)
"""


@pytest.fixture
def write_user_workflow(write_workflow):
    def write(name, class_name, source=USER_MODELS):
        write_workflow(name, ("LGBModel", class_name), ("qlib.contrib.model.gbdt", "user_models"))
        Path(name).with_name("user_models.py").write_text(source)
        return name

    return write


def get_statuses(comparison):
    return dict(comparison.table[["workflow", "status"]].values)


def find_run(name):
    return RunStore("mlflow.db").find([name])[0]


def test_runs_are_reused_until_their_config_or_data_changes(write_workflow, inline_jobs, market_directory, monkeypatch):
    shutil.copytree(market_directory, "qlib")
    monkeypatch.setenv("QLIB_DATA", "qlib")
    path = write_workflow("w.yaml")
    first = compare([path], "out", grid=["ranking.cost=0.003,0"]).table.set_index("status")
    trained, free = first.loc["trained"], first.loc["model reused"]
    assert free["IC"] == trained["IC"] and free["Paper Long-Short Sharpe"] > trained["Paper Long-Short Sharpe"]
    again = compare([path], "out").table.iloc[0]
    assert again["status"] == "reused" and again["run_id"] == trained["run_id"] and len(inline_jobs) == 2
    Path("qlib/instruments/own.txt").write_text("SH600000\t2016-01-04\t2016-06-30\n")
    assert get_statuses(compare([path], "out")) == {"w": "trained"}


def test_a_workflow_name_refers_to_the_file_as_it_is(write_workflow, inline_jobs):
    own_id = compare([write_workflow("w.yaml")], "out").table["run_id"][0]
    compare(["w.yaml"], "out", grid=["num_leaves=2"])
    compare(["w.yaml"], "out", seeds=[7])
    assert find_run("w").recorder.id == own_id
    assert find_run("w seeds=7").task["model"]["kwargs"]["seed"] == 7
    for leaves in (2, 4):
        comparison = compare([write_workflow("w.yaml", ("num_leaves: 4", f"num_leaves: {leaves}"))], "out")
        assert get_statuses(comparison) == {"w": "model reused"}
        assert find_run("w").task["model"]["kwargs"]["num_leaves"] == leaves


def test_each_workflow_trains_with_the_current_code_beside_it(write_user_workflow, inline_jobs):
    negated = USER_MODELS.replace("+dataset", "-dataset")
    paths = [write_user_workflow("a/w.yaml", "FirstFeature"), write_user_workflow("b/w.yaml", "FirstFeature", negated)]
    before = compare(paths, "out").table.set_index("workflow")["IC"]
    assert before["a/w"] == pytest.approx(-before["b/w"]) != 0
    Path("a/user_models.py").write_text(USER_MODELS.replace("+dataset", "-2 * dataset"))
    after = compare(paths, "out").table.set_index("workflow")
    assert after["status"].to_dict() == {"a/w": "trained", "b/w": "reused"}
    assert after.loc["a/w", "IC"] == pytest.approx(-before["a/w"])


def test_a_grid_takes_any_lightgbm_option_and_is_ordered_by_validation(write_workflow, inline_jobs):
    table = compare([write_workflow("w.yaml")], "out", grid=["min_child_samples=5,20,40,60,100,150"]).table
    assert table["Valid Rank IC"].is_monotonic_decreasing and not table["Rank IC"].is_monotonic_decreasing


def test_qlib_models_take_seeds_and_rolling(write_workflow, inline_jobs):
    table = compare([write_workflow("w.yaml")], "out", seeds=[1, 2], rolling=1, train_to_start=True, jobs=3).table
    model = find_run("w seeds=1,2 rolling=1 train_to_start").load("params.pkl")
    assert [list(blend.members) for blend, _ in model.fits.values()] == [["1", "2"]] * 3
    assert [member.params["seed"] for member in model.fits[max(model.fits)][0].members.values()] == [1, 2]
    assert table["status"].to_list() == ["trained"] and inline_jobs[0][-1] == Executor(3)


def test_a_released_project_keeps_its_scores_and_is_backtested_again(release_project, inline_jobs):
    released = {name: find_run(name) for name in ("blend", "rolling")}
    paths = [f"workflows/{name}.yaml" for name in released]
    scores_path = Path(released["rolling"].recorder.artifact_uri, "pred.pkl")
    scores_path.write_bytes(pickle.dumps(-pickle.loads(scores_path.read_bytes())))
    for path in paths:
        Path(path).write_text(Path(path).read_text() + "  record: " + str(released["blend"].task["record"][:4]))
    comparison = compare(paths, "out")
    assert get_statuses(comparison) == {"blend": "model reused", "rolling": "trained"}
    assert find_run("blend").recorder.id != released["blend"].recorder.id
    pd.testing.assert_series_equal(find_run("blend").scores, released["blend"].scores, atol=1e-5)
    assert comparison.table["Net Excess IR"].notna().all() and "Net Excess IR" not in released["blend"].row


@pytest.mark.parametrize(
    ("paths", "grid", "message"),
    [
        ([FILM, "workflows/film_tnc_csi_all.yaml"], [], f"Did you mean '{FILM}'"),
        ([FILM], ["hiden=8"], "Did you mean 'hidden'"),
        ([TREES], ["num_leafs=8"], "Did you mean 'num_lea"),
        (["workflows/xgboost_csi_all.yaml"], ["lambda=1", "gama=1"], "Did you mean 'gamma'"),
        ([FILM], ["handler.instruments=csi300,csi30"], "Unknown pool"),
        ([FILM], ["backtest.benchmark=SH000985"], "Unknown benchmark"),
        ([FILM], ["strategy.top_k=5"], "Did you mean 'topk'"),
        ([FILM], ["segments.test=[2030-01-01, 2031-01-01]"], "no .*day"),
        ([FILM], [f"{name}={','.join(map(str, range(200)))}" for name in ("lr", "hidden")], "40,000 runs"),
        (["handlers/csi_all.yaml"], [], "is no workflow"),
    ],
)
def test_invalid_input_fails_before_any_training(write_workflow, paths, grid, message):
    copy_workflows(Path())
    with pytest.raises(InputError, match=message):
        compare(paths, "out", grid=grid)
    assert not Path("out").exists()


def test_mixed_runs_failures_and_the_page_in_a_browser(write_workflow, write_user_workflow):
    hostile = "=<img src=x onerror=alert(1)>"
    Path("qlib_style.yaml").write_text(QLIB_STYLE)
    names = {"small": "FirstFeature", "failing": "Failing", "killed": "Killed"}
    paths = [write_user_workflow(f"{name}.yaml", class_name) for name, class_name in names.items()]
    comparison = compare([*paths, write_workflow(f"{hostile}.yaml"), "qlib_style.yaml"], "out", jobs=2)
    expected = dict.fromkeys([hostile, "small", "qlib_style"], "trained") | {"failing": "failed", "killed": "failed"}
    assert get_statuses(comparison) == expected
    assert "RuntimeError: no convergence" in comparison.failures["failing"]
    assert "terminated" in comparison.failures["killed"]
    assert "Traceback" in Path("out/logs/2-failing.log").read_text()
    log = next(Path("out/logs").glob("4-*")).read_text()
    assert "samples" in log and not any(notice in log for notice in ("Gym has been", "CatBoost", "placeholder"))
    saved = pd.read_csv("out/results.csv", index_col="workflow")
    assert saved.loc[f"'{hostile}", "group"] == saved.loc["small", "group"] != saved.loc["qlib_style", "group"]
    with pytest.raises(InputError, match="Did you mean 'small'"):
        report(["smal"], "again")

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium to open the page")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=chromium).new_page(offline=True), []
        for event in ("pageerror", "dialog", "requestfailed"):
            page.on(event, lambda problem: problems.append(problem))
        page.goto(Path("out/report.html").resolve().as_uri())
        assert page.locator(".js-plotly-plot").count() == page.locator(".js-plotly-plot:has(.main-svg .trace)").count()
        assert hostile in page.locator("table").first.inner_text()
        assert hostile in page.locator(".legend").first.text_content()
        assert not problems and not page.locator("img").count()


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def test_a_cluster_fits_windows_after_a_worker_is_killed(write_user_workflow, monkeypatch):
    from distributed import LocalCluster

    monkeypatch.setattr("qlib_film.experiments.compare.render_report", lambda *arguments: "")
    path = write_user_workflow("blocking.yaml", "BlockingOnce")
    with LocalCluster(
        n_workers=0, host="127.0.0.1", dashboard_address=None, scheduler_kwargs={"dashboard": False}
    ) as cluster:
        # The nanny restarts the worker, which it runs as a daemonic process.
        arguments = ["worker", cluster.scheduler_address, "--host", "127.0.0.1", "--nthreads", "1", "--no-dashboard"]
        nanny = subprocess.Popen([sys.executable, "-m", "dask", *arguments])
        try:
            wait_until(lambda: cluster.scheduler.workers)
            with ThreadPoolExecutor() as pool:
                running = pool.submit(compare, [path], "out", rolling=1, cluster=cluster.scheduler_address)
                wait_until(lambda: Path("started").exists() or running.done())
                worker_pid, job_pid = map(int, Path("started").read_text().split())
                assert psutil.Process(worker_pid).ppid() == nanny.pid
                os.kill(worker_pid, signal.SIGKILL)
                assert get_statuses(running.result(240)) == {"blocking": "trained"}
        finally:
            nanny.terminate()
            nanny.wait()
    assert len(RunStore("mlflow.db").list_finished_runs()) == 1 and not is_running(job_pid)
    assert len(list(Path(".qlib_film/windows").glob("*.pkl"))) == 2
