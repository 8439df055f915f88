import json
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from qlib.contrib.data.handler import Alpha360
from qlib.contrib.model.linear import LinearModel
from qlib.data.dataset import DatasetH
from qlib.workflow import R

from qlib_film.backtest.runner import run_backtest
from qlib_film.errors import InputError
from qlib_film.experiments.run_store import RunStore
from qlib_film.market.reader import QlibDataReader
from qlib_film.models import RSAPDFM, FusionRanker, Rolling
from qlib_film.production import data_checks
from qlib_film.production.portfolio_config import get_portfolio_config
from qlib_film.production.predict import predict
from qlib_film.production.promote import promote_run
from qlib_film.tracking.identity import VARIANT_TAG
from tests.helpers import (
    SHORT_SEGMENTS,
    activate_directory,
    make_alpha360_dataset,
    make_film_dataset,
    make_qlib_handler,
)
from tests.production.helpers import (
    RIDGE,
    SEGMENTS,
    TOP_RANK,
    list_orders,
    make_task,
    record_task,
    run_cli,
    truncate_field,
    write_holdings,
)

NETWORK_OPTIONS = {"hidden": 8, "n_epochs": 1, "seeds": [1], "precision": "fp32"}
CASES = {
    "film": lambda: (
        FusionRanker(**NETWORK_OPTIONS),
        make_film_dataset(window=10, fundamentals=["pe_ttm", "momentum", "roe_surprise"]),
    ),
    "rsap": lambda: (RSAPDFM(**NETWORK_OPTIONS), make_alpha360_dataset(window=10)),
    "rolling": lambda: (Rolling(model=RIDGE), make_film_dataset()),
    "qlib": lambda: (LinearModel(**RIDGE["kwargs"]), DatasetH(make_qlib_handler(Alpha360), SHORT_SEGMENTS)),
}
STRATEGIES = {
    "top_rank": (TOP_RANK, {"sampling": "week_end"}),
    "weekly_from_every_second_day": (
        TOP_RANK | {"kwargs": TOP_RANK["kwargs"] | {"rebalance": "weekly", "buffer": 0.5}},
        {"sampling": 2},
    ),
    "topk_dropout": (
        {
            "class": "TopkDropoutStrategy",
            "module_path": "qlib.contrib.strategy",
            "kwargs": {"signal": "<PRED>", "topk": 8, "n_drop": 2, "hold_thresh": 2},
        },
        {"sampling": 1},
    ),
    "index_enhancement": (
        {
            "class": "IndexEnhancementStrategy",
            "module_path": "qlib_film.evaluation",
            "kwargs": {"signal": "<PRED>", "index": "csi_all", "rebalance": "weekly", "max_active_weight": 0.05},
        },
        {"sampling": "week_end"},
    ),
}
ENCODER_SOURCE = """
from torch import nn

class MeanEncoder(nn.Linear):
    def __init__(self, n_features, window, hidden, dropout):
        super().__init__(n_features, hidden)
        self.width = hidden

    def forward(self, windows):
        return super().forward(windows).mean(1)
"""


@pytest.mark.parametrize("case", CASES)
def test_scores_equal_those_of_the_recorded_run(project, market_directory, case):
    activate_directory(market_directory)
    model, dataset = CASES[case]()
    with R.start(experiment_name=case):
        model.fit(dataset)
        R.save_objects(**{"params.pkl": model, "dataset": dataset})
    recorded = model.predict(dataset)
    for date in recorded.index.unique("datetime")[[0, -2]]:
        ranking = predict(case, date=date, data=market_directory).ranking.set_index("instrument")["score"]
        assert len(ranking) >= 2 and ranking.is_monotonic_decreasing
        np.testing.assert_allclose(ranking, recorded[date][ranking.index], atol=1e-6)


@pytest.mark.parametrize("case", STRATEGIES)
def test_replaying_a_backtest_day_by_day_gives_its_orders(project, market_directory, case):
    strategy, handler_options = STRATEGIES[case]
    # The low volume limit leaves orders unfilled, so that some carry over.
    backtest = {"account": 2e7, "exchange_kwargs": {"max_volume_share": 0.01}}
    segments = SEGMENTS | {"test": ["2020-05-25", "2020-06-10"]}
    run = record_task(case, make_task(RIDGE, strategy, segments, backtest, **handler_options), market_directory)
    config = get_portfolio_config(run.task)
    expected = run_backtest(run.scores, config, QlibDataReader(market_directory), end_time=segments["test"][1])
    pd.testing.assert_series_equal(expected.report["account"], run.account["account"])

    # The replay starts with the first rebalance, since `predict` invests an empty account at once.
    dates = pd.DatetimeIndex([run.scores.index[0][0], *expected.report.index])
    for index, (date, trade_date) in enumerate(pairwise(dates[dates.get_loc(expected.orders["date"].min()) - 1 :])):
        shares, cash = expected.get_holdings(date) if index else ({}, 2e7)
        holdings = write_holdings(shares) if shares else None
        prediction = predict(case, date=date, holdings=holdings, cash=cash, output_directory="out")
        assert index or ("Forecast tracking error" in str(prediction)) == (case == "index_enhancement")
        orders = pd.read_csv(f"out/orders_{date:%F}.csv")
        assert list_orders(orders) == list_orders(expected.orders[expected.orders["date"] == trade_date]), date
    assert set(expected.orders["side"]) == {"buy", "sell"}
    assert case == "topk_dropout" or "carried over" in set(expected.orders["reason"])


def test_between_rebalances_there_are_no_orders_unless_requested(project, capsys):
    arguments = ["predict", "monthly", "--date", "2020-12-15", "--holdings", write_holdings({"SH600000": 5000})]
    assert run_cli(*arguments, "--cash", 1e6) == 0
    assert "No orders for 2020-12-16.\nThe next rebalance is on 2021-01-01" in capsys.readouterr().out
    assert pd.read_csv("orders_2020-12-15.csv").empty

    assert run_cli(*arguments, "--cash", 1e6, "--rebalance", "--topk", 3, "--format", "QMT,myquant") == 0
    orders, ranking = (pd.read_csv(f"{name}_2020-12-15.csv") for name in ("orders", "ranking"))
    assert set(orders.query("side == 'buy'")["instrument"]) == set(ranking["instrument"][:3])
    assert {"name", "rank", "current_weight", "target_weight", "reason"} <= set(orders.columns)
    assert list(pd.read_csv("orders_2020-12-15_qmt.csv", encoding="gb18030")["数量"]) == list(orders["shares"])
    assert len(pd.read_csv("orders_2020-12-15_myquant.csv")) == len(orders)
    assert run_cli(*arguments) == 0
    assert pd.read_csv("orders_2020-12-15_myquant.csv").empty


def test_an_account_without_holdings_is_invested_at_once(project):
    orders = predict("monthly", date="2020-12-15", cash=1e6).order_list.plan.orders
    assert orders["instrument"].nunique() == 6 and 0.97e6 < (orders["value"] + orders["cost"]).sum() <= 1e6


def test_sales_are_limited_to_the_sellable_shares(project):
    worst = predict("daily", date="2020-12-15").ranking["instrument"].iloc[-1]
    Path("held.csv").write_text(f"证券代码,当前拥股,可用数量\n{worst[2:]},5000,1200\n", encoding="gbk")
    orders = predict("daily", date="2020-12-15", holdings="held.csv").order_list.plan.orders
    assert list_orders(orders)[0] == ((worst, "sell"), 1200)


def test_shares_bought_today_can_be_sold_tomorrow(project):
    bought = predict("daily", date="2020-12-14", cash=1e6, output_directory=".").order_list.plan.orders
    rows = "".join(f"{order.instrument},{order.shares},0\n" for order in bought.itertuples())
    Path("held.csv").write_text(f"证券代码,当前拥股,可用数量\n{rows}", encoding="gbk")
    options = {"date": "2020-12-15", "holdings": "held.csv", "topk": 1}
    assert predict("daily", **options).order_list.plan.orders.empty
    assert (predict("daily", **options, output_directory=".").order_list.plan.orders["side"] == "sell").sum() >= 5


def test_unfilled_orders_carry_over_only_from_a_recent_plan_of_the_same_run(project, capsys):
    worst = predict("daily", date="2020-12-14", cash=1e6, output_directory=".").ranking["instrument"].iloc[-1]
    options = {"date": "2020-12-15", "holdings": write_holdings({worst: 100}), "cash": 1e6}
    assert predict("monthly", **options, output_directory=".").order_list.plan.orders.empty

    state = json.loads(Path("state_2020-12-14.json").read_text())
    Path("state_2020-12-14.json").write_text(json.dumps(state | {"owner": project.monthly.recorder.id}))
    assert len(predict("monthly", **options, output_directory=".").order_list.plan.orders) >= 6
    assert capsys.readouterr().err.count("no fill of the orders planned on 2020-12-14") == 1
    assert predict("monthly", **options | {"date": "2020-12-21"}, output_directory=".").order_list.plan.orders.empty


def test_a_month_end_before_a_holiday_is_rebalanced_a_day_late_without_the_calendar(project, capsys):
    def plan_orders(date):
        holdings = write_holdings({"SH600000": 5000})
        return predict("monthly", date=date, holdings=holdings, cash=1e6, output_directory=".").order_list.plan

    # The state that 2020-09-30 would have left if the next trading day had been expected in September.
    assert not plan_orders("2020-09-29").is_rebalance
    Path("state_2020-09-30.json").write_text(Path("state_2020-09-29.json").read_text().replace("09-29", "09-30"))
    assert plan_orders("2020-10-08").is_rebalance
    assert not plan_orders("2020-10-09").is_rebalance
    assert plan_orders("2020-11-03").orders.empty
    assert "close of 2020-10-30, when one was due. Pass --rebalance" in capsys.readouterr().err


def test_the_config_of_qlibs_own_record_keeps_its_strategy():
    strategy = STRATEGIES["topk_dropout"][0]
    exchange = {"limit_threshold": 0.095, "deal_price": "open", "open_cost": 0.0005}
    config = {"executor": {}, "strategy": strategy, "backtest": {"benchmark": "SH000905", "exchange_kwargs": exchange}}
    assert get_portfolio_config({"record": [{"class": "PortAnaRecord", "kwargs": {"config": config}}]}) == {
        "strategy": strategy,
        "backtest": {"benchmark": "SH000905", "exchange_kwargs": {"deal_price": "open"}},
    }


def test_an_experiment_means_the_workflows_own_run_and_its_identity_is_printed(project, market_directory, capsys):
    variant = record_task("monthly", make_task(features=["vol20"]) | {"record": []}, market_directory)
    RunStore("mlflow.db").client.set_tag(variant.recorder.id, VARIANT_TAG, "features=vol20")
    assert run_cli("predict", "monthly") == 0
    first_line = capsys.readouterr().out.splitlines()[0]
    assert all(text in first_line for text in (project.monthly.recorder.id, "2019-12-31", str(market_directory)))


def test_the_runs_own_data_is_used_although_qlib_data_is_set(project, data_copy, monkeypatch):
    truncate_field(data_copy, "close", day_count=1)
    monkeypatch.setenv("QLIB_DATA", str(data_copy))
    assert run_cli("predict") == 0
    assert "No stock of the run's pool has a bar on 2020-12-31" in run_cli("predict", "--data", data_copy)


def test_a_users_encoder_loads_and_is_refused_once_edited(project, market_directory, monkeypatch):
    (source := Path("workflows/predict_parts.py").resolve()).parent.mkdir()
    source.write_text(ENCODER_SOURCE)
    options = NETWORK_OPTIONS | {"encoder": "predict_parts.MeanEncoder"}
    task = make_task({"class": "FusionRanker", "module_path": "qlib_film.models", "kwargs": options})
    monkeypatch.setattr(sys, "path", [*sys.path, str(source.parent)])
    run = record_task("own", task | {"record": task["record"][:1]}, market_directory)
    sys.path.remove(str(source.parent))
    del sys.modules["predict_parts"]

    scores = predict("own", date="2020-11-30").ranking.set_index("instrument")["score"]
    np.testing.assert_allclose(scores, run.scores["2020-11-30"][scores.index], atol=1e-6)
    source.write_text(ENCODER_SOURCE.replace("mean(1)", "sum(1)"))
    for command in ("predict", "promote"):
        assert "predict_parts.py has changed" in run_cli(command, "own")


def test_a_field_that_has_ended_is_refused_by_name(project, data_copy):
    truncate_field(data_copy, "roe_avg", day_count=15)
    truncate_field(data_copy, "np_margin", day_count=15)
    message = run_cli("predict", "--data", data_copy)
    assert "$roe_avg for 0% of stocks" in message and "np_margin" not in message
    assert "$roe_avg" in run_cli("refit", "--data", data_copy)
    assert not list(Path().glob("ranking_*"))
    assert run_cli("predict", "--data", data_copy, "--date", "2020-11-30") == 0
    assert run_cli("predict", "--data", data_copy, "--allow-incomplete") == 0


def test_a_last_day_without_shenzhen_is_refused(project, data_copy):
    truncate_field(data_copy, "close", day_count=2, pattern="sz*")
    with pytest.raises(InputError, match=r"Only \d+ of the pool's stocks have a bar on 2020-12-31.*SZ000001"):
        predict(data=data_copy)


def test_stale_data_is_refused_only_for_orders_that_are_meant_to_be_sent(project, monkeypatch, capsys):
    assert run_cli("predict", "--cash", 1e6) == 0
    assert "The results are historical" in capsys.readouterr().err
    assert "ends on 2020-12-31" in run_cli("predict", "--cash", 1e6, "--format", "qmt")
    promote_run("daily")
    assert "pass --date 2020-12-31" in run_cli("predict", "--cash", 1e6)
    assert run_cli("predict") == run_cli("predict", "--cash", 1e6, "--date", "2020-12-31") == 0

    # The calendar ends with the year, so the next weekday is taken to be the next trading day.
    for time, is_refused in {"2021-01-01 14:59+08:00": False, "2021-01-01 15:00+08:00": True}.items():
        monkeypatch.setattr(data_checks, "get_current_time", lambda time=time: pd.Timestamp(time))
        assert bool(run_cli("predict", "--cash", 1e6)) == is_refused


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--date", "2020-12-27"], "no trading day 2020-12-27; the last one before it is 2020-12-25"),
        (["--cash", "inf"], "--cash is inf"),
        (["--cash", "1", "--format", "qtm"], "Did you mean 'qmt'"),
        (["--rebalance"], "Add --holdings or --cash"),
        (["--recorder", "absent.db"], "No recorder at"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(project, arguments, message):
    assert message in run_cli("predict", *arguments)
    assert not [*Path().glob("*.csv"), *Path().glob("absent.db")]


def test_a_day_that_the_model_was_fitted_on_is_marked(project, capsys):
    for date, is_marked in {"2020-03-30": True, "2020-04-01": False}.items():
        predict(date=date)
        assert ("this is no forecast" in capsys.readouterr().err) == is_marked
