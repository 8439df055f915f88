"""Thirty evenings of update, predict and monitor, against the walk-forward backtest of the same recipe."""

import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pandas as pd
import pytest

from qlib_film.backtest.runner import run_backtest
from qlib_film.data.convert import convert
from qlib_film.data.simulate import simulate
from qlib_film.market.reader import QlibDataReader
from qlib_film.production import data_checks
from qlib_film.production.monitor import monitor
from qlib_film.production.portfolio_config import get_portfolio_config
from qlib_film.tracking.cache import CACHE_NAME
from tests.fake_server import FakeBaoStockServer
from tests.production.helpers import TOP_RANK, list_orders, make_task, record_task, run_cli, write_holdings

FIRST_DATE, ACCOUNT = "2020-05-22", 1e7
# The last trading days before the windows of June and July.
REFIT_DATES = ["2020-05-29", "2020-06-30"]
NETWORK = {
    "class": "FusionRanker",
    "module_path": "qlib_film.models",
    "kwargs": {"encoder": "lstm", "hidden": 8, "n_epochs": 2, "seeds": [1], "precision": "fp32", "lr": 0.01},
}
WALK_FORWARD = {"model": NETWORK, "months": 1, "train_to_start": True, "warm_start": True, "warm_start_epochs": 3}
TASK = make_task(
    {"class": "Rolling", "module_path": "qlib_film.models", "kwargs": WALK_FORWARD},
    TOP_RANK | {"kwargs": TOP_RANK["kwargs"] | {"rebalance": "weekly"}},
    {
        "train": ["2019-07-01", "2020-01-31"],
        "valid": ["2020-02-01", "2020-03-31"],
        "test": ["2020-04-01", "2020-07-06"],
    },
    {"account": ACCOUNT, "exchange_kwargs": {"max_volume_share": 0.02}},
    sampling=1,
    learn_sampling=5,
)
KILLED_REFIT = """
import os, signal
from qlib_film.cli import main
from qlib_film.console import console

console.print = lambda text, *_, **__: "epoch 2" in str(text) and os.kill(os.getpid(), signal.SIGKILL)
main(["refit"])
"""


def run_walk_forward(market):
    """Record TASK on the whole market, and trade its scores from FIRST_DATE."""
    market.write(Path("files"))
    convert("files", "whole")
    run = record_task("walk_forward", TASK, "whole")
    # The live refits must not reuse these windows.
    shutil.rmtree(CACHE_NAME)
    scores, config = run.scores[FIRST_DATE:], get_portfolio_config(TASK)
    return scores, run_backtest(scores, config, QlibDataReader(Path("whole")), end_time="2020-07-06")


def refit_and_promote(date, capsys):
    if date == REFIT_DATES[0]:
        assert subprocess.run([sys.executable, "-c", KILLED_REFIT]).returncode == -9
    capsys.readouterr()
    assert run_cli("refit") == 0
    assert ("Resuming from the checkpoint after epoch 2" in capsys.readouterr().err) == (date == REFIT_DATES[0])
    assert run_cli("promote", "recipe_refit") == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_live_scores_and_orders_equal_those_of_the_walk_forward_backtest(monkeypatch, capsys):
    market = simulate(stocks=24, first_year=2019, last_year=2020)
    scores, backtest = run_walk_forward(market)
    dates = [pd.Timestamp(FIRST_DATE), *backtest.report.index]
    assert len(dates[:-1]) == 31

    with FakeBaoStockServer(market, FIRST_DATE) as server:
        assert run_cli("download", "store", "--start", "2019-01-01", "--server", server.address) == 0
        assert run_cli("convert", "store", "--to", "live") == 0
        record_task("recipe", TASK, "live")
        assert run_cli("promote", "recipe") == 0
        logged_files = {}
        for date, trade_date in pairwise(dates):
            server.today, evening = date.date(), date.tz_localize("UTC") + pd.Timedelta(hours=11)
            monkeypatch.setattr(data_checks, "get_current_time", lambda evening=evening: evening)
            assert run_cli("update", "store", "--to", "live", "--server", server.address) == 0
            # The orders so far were the backtest's, so its exchange gives their fills.
            shares, cash = backtest.get_holdings(date) if date > dates[0] else ({}, ACCOUNT)
            assert run_cli("predict", "--cash", cash, *(["--holdings", write_holdings(shares)] if shares else [])) == 0

            ranking = pd.read_csv(f"ranking_{date:%F}.csv", index_col="instrument")["score"]
            assert ranking.to_dict() == pytest.approx(scores[date].to_dict(), abs=1e-5), date
            expected_orders = backtest.orders[backtest.orders["date"] == trade_date]
            assert list_orders(pd.read_csv(f"orders_{date:%F}.csv")) == list_orders(expected_orders), date
            if f"{date:%F}" in REFIT_DATES:
                refit_and_promote(f"{date:%F}", capsys)
            result = monitor()
            assert {check.name for check in result.alerts} <= {"Rank IC", "Paper excess"}, result
            for path in Path("predictions/live").glob("*.parquet"):
                assert logged_files.setdefault(path, path.read_bytes()) == path.read_bytes()

    assert {"entry", "exit", "carried over"} <= set(backtest.orders["reason"])
    assert [prediction.version for prediction in result.predictions] == [1] * 6 + [2] * 22 + [3] * 3
    excess = (backtest.report["return"] - backtest.report["cost"] - backtest.report["bench"])[:-1]
    assert result.excess_return["value"].to_dict() == pytest.approx(excess.to_dict(), abs=1e-9)
