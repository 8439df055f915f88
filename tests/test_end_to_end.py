"""The product through its installed commands. tests/production/test_daily_routine.py covers the days after."""

import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from qlib.cli.run import workflow

from qlib_film.data.simulate import simulate
from qlib_film.errors import InputError
from qlib_film.experiments.run_store import RunStore
from tests.fake_server import FakeBaoStockServer
from tests.helpers import ROOT, run_command, run_successfully
from tests.production.helpers import run_cli

MAIN_WORKFLOW = Path("workflows/film_tcn_csi_all.yaml")


def test_a_killed_download_resumes_without_repeating_requests(capsys):
    with FakeBaoStockServer(simulate(stocks=20, first_year=2020, last_year=2020), "2020-06-29") as server:
        download = ["download", "store", "--start", "2020-01-01", "--server", server.address]
        has_reached_stock = threading.Event()
        server.fault = lambda request: has_reached_stock.set() if request.arguments[:1] == ("sh.600003",) else None
        with subprocess.Popen([sys.executable, "-m", "qlib_film", *download]) as process:
            assert has_reached_stock.wait(120)
            process.kill()
        assert run_cli(*download) == 0
        assert len(server.get_requests("query_hs300_stocks")) == len(set(server.get_requests("query_hs300_stocks")))
    assert run_cli("convert", "store", "--to", "qlib") == run_cli("check", "qlib") == 0
    output = capsys.readouterr().out
    assert "to 2020-06-29" in output and "2020  100.0%" in output


def compute_expected_metrics(market, scores):
    """Compute IC and both long-short Sharpe ratios from the raw bars, with pandas alone."""
    bars = market.bars.to_pandas().query("tradestatus == 1")
    bars["instrument"] = bars["code"].str.upper().str.replace(".", "")
    bars["growth"] = (bars["close"] / bars["preclose"]).groupby(bars["code"]).cumprod()
    level = bars.pivot(index="date", columns="instrument", values="growth").ffill()
    returns = (level.shift(-20) / level - 1).stack().rename_axis(["datetime", "instrument"])
    pairs = scores.to_frame("score").assign(label=returns).dropna()
    days = [day.sort_values("score") for _, day in pairs.groupby("datetime")]
    quintile_means = [day["label"].groupby(np.arange(len(day)) * 5 // len(day)).mean() for day in days]
    spreads = {
        "Long-Short Ann Sharpe": [
            day["label"][-(len(day) // 5) :].mean() - day["label"][: len(day) // 5].mean() for day in days
        ],
        "Paper Long-Short Sharpe": [means[4] - means[0] - 0.006 for means in quintile_means],
    }
    sharpe_ratios = {name: np.mean(spread) / np.std(spread, ddof=1) * 12**0.5 for name, spread in spreads.items()}
    return sharpe_ratios | {"IC": np.mean([day["score"].corr(day["label"]) for day in days])}


def test_the_wheel_and_the_checkout_run_the_main_workflow_with_the_same_correct_results(market, market_directory):
    run_successfully("python", "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", "site", ROOT)
    wheel = {"PYTHONPATH": Path("site").resolve()}
    assert "site/qlib_film/shipped" in run_successfully(
        "python", "-c", "from qlib_film.templates import *; print(SHIPPED)", **wheel
    )
    run_successfully("qlib-film", "init", **wheel)
    MAIN_WORKFLOW.write_text(MAIN_WORKFLOW.read_text().replace("n_epochs: 10", "n_epochs: 1"))
    assert "Kept your own versions of workflows/film_tcn" in run_successfully("qlib-film", "init", **wheel)
    for hash_seed, installation in enumerate([wheel, {}], 1):
        environment = {"QLIB_DATA": market_directory, "PYTHONHASHSEED": hash_seed, "QLIB_FILM_CACHE": hash_seed}
        output = run_successfully("qrun", MAIN_WORKFLOW, **environment | installation)
        assert "Report: " in output and "git diff" not in output

    store = RunStore("mlflow.db")
    first, second = (store.make_result(run, "") for run in store.list_finished_runs())
    assert first.scores.equals(second.scores) and first.account.equals(second.account)
    metrics = first.recorder.list_metrics()
    for name, expected in compute_expected_metrics(market, first.scores).items():
        assert metrics[name] == pytest.approx(expected, abs=1e-5 if name == "IC" else 1e-3)
    assert {"seed42.loss", "seed777.Rank IC", "next_day.IC", "regime.recovery.IC", "film.gamma"} <= set(metrics)
    assert metrics["Parameters"] == 82_241

    Path("held.csv").write_text("code,shares\nsh.600000,300\n")
    run_successfully("qlib-film", "predict", "--holdings", "held.csv", "--cash", "1000000")
    ranking, orders = (pd.read_csv(f"{name}_2020-12-31.csv") for name in ("ranking", "orders"))
    assert set(orders.query("side == 'buy'")["instrument"]) == set(ranking["instrument"][: len(ranking) // 5])


def test_a_mistake_in_a_record_fails_before_training(market_directory, monkeypatch, capsys):
    monkeypatch.setenv("QLIB_DATA", str(market_directory))
    run_cli("init")
    MAIN_WORKFLOW.write_text(MAIN_WORKFLOW.read_text() + "  portfolio: {backtest: {benchmark: SH000985}}\n")
    with pytest.raises(InputError, match="Unknown benchmark"):
        workflow(str(MAIN_WORKFLOW))
    assert "Training" not in capsys.readouterr().err


def test_bad_input_is_reported_in_one_line():
    process = run_command("qlib-film", "convert", "nowhere", "--to", "qlib")
    assert (process.returncode, process.stderr.count("\n")) == (1, 1) and "does not exist" in process.stderr
