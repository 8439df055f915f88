from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from qlib_film.backtest.config import PortfolioConfig
from qlib_film.backtest.live import plan_next_orders
from qlib_film.backtest.runner import run_backtest
from qlib_film.data.convert import convert
from qlib_film.errors import InputError
from qlib_film.market.reader import QlibDataReader
from qlib_film.portfolio.schedule import list_sampled_days
from qlib_film.risk import load_index_weights, load_risk_model
from tests.backtest.support import (
    SCORE_WEIGHTS,
    TOP_RANK,
    TOPK_DROPOUT,
    find_day,
    make_config,
    make_random_scores,
    replay_backtest,
)
from tests.helpers import change_future

ENHANCEMENT = "qlib_film.evaluation.IndexEnhancementStrategy"
OPTIONS = {"index": "csi300", "max_active_weight": 0.04, "max_industry_weight": 0.03}


def make_enhancement_config(options=None, strategy_class=ENHANCEMENT, **backtest):
    defaults = {"benchmark": "SH000300", "account": 1e7, "end_time": "2015-04-10"}
    strategy = OPTIONS | (options or {}) if strategy_class == ENHANCEMENT else options
    return make_config(strategy_class, strategy, **defaults | {"exchange_kwargs": {"deal_price": "vwap"}} | backtest)


@pytest.fixture(scope="module")
def reader(market_directory):
    return QlibDataReader(market_directory)


@pytest.fixture(scope="module")
def scores(reader):
    days = range(find_day(reader, "2015-03-01"), find_day(reader, "2015-04-10"))
    return make_random_scores(reader, [day for day in list_sampled_days(reader.days, "week_end") if day in days])


def test_replay_gives_the_orders_of_the_backtest(reader, scores):
    config = make_enhancement_config(account=3e7, end_time="2015-03-24", exchange_kwargs={"max_volume_share": 0.02})
    result = run_backtest(scores, config, reader)
    assert {"entry", "decrease", "carried over"} <= set(result.orders["reason"])
    pd.testing.assert_frame_equal(*replay_backtest(result, config, scores, reader, "week_end"), check_dtype=False)


@pytest.mark.parametrize("account", [1e6, 1e9])
def test_orders_keep_the_limits_or_record_them(reader, scores, account):
    config = make_enhancement_config(
        {"max_volume_share": None}, account=account, exchange_kwargs={"max_volume_share": None}
    )
    result = run_backtest(scores, config, reader)
    rebalances, relaxations = (result.strategy_artifacts[name] for name in ("rebalances", "relaxations"))
    index_weights, risk_model = load_index_weights(reader, "csi300"), load_risk_model(reader)
    assert list(rebalances.index) == list(scores.index.unique("datetime"))
    active_scores = []
    for date, summary in rebalances.iterrows():
        day = find_day(reader, date.date())
        weights = result.weights.loc[date].astype(float) if date in result.weights.index else pd.Series()
        targets = result.orders[result.orders["date"] == reader.days[day + 1]].set_index("instrument")["target_weight"]
        active = targets.combine_first(weights).sub(index_weights.get_weights(day), fill_value=0).astype(float)
        recorded = relaxations[relaxations["datetime"] == date]
        assert set(active.index[active.abs() > 0.0402]) <= set(recorded["name"])
        variance = risk_model.get_snapshot(day, list(active.index)).compute_variance(active.to_numpy())
        assert summary["forecast_tracking_error"] == pytest.approx((variance * 238) ** 0.5, rel=1e-3)
        active_scores.append(scores[date].sub(scores[date].mean()).mul(active).sum())
    assert np.mean(active_scores) > 0.03
    assert len(relaxations) <= 3 and rebalances["turnover"].max() < 0.1501
    assert result.execution["cash_share"].between(0, 0.03).all() and result.fill_rate > 0.9


def test_restricted_stocks_pool_volume_and_sellable_shares(reader, scores):
    date = scores.index.unique("datetime")[0]
    day, ranking = find_day(reader, date.date()), scores[date].sort_values(ascending=False).index
    members = load_index_weights(reader, "csi300").get_weights(day).index
    (restricted, frozen), outside = ranking.intersection(members, sort=False)[:2], ranking.difference(members)[0]
    options = {"restricted": [restricted, frozen], "pool": "csi300", "max_volume_share": 0.001}
    holdings = {restricted: 100, frozen: 100, outside: 100}
    plan = plan_next_orders(make_enhancement_config(options), scores, holdings, 1e8, reader, day, sellable={frozen: 0})

    orders = plan.orders.set_index("instrument")
    assert orders.query("side == 'sell'")["reason"].to_dict() == {restricted: "restricted", outside: "outside the pool"}
    purchases = orders.query("side == 'buy'")
    assert len(purchases) > 5 and set(purchases.index) <= set(members) - {restricted, frozen}
    volume, factor = (reader.read_many(list(purchases.index), name, day - 19, day + 1) for name in ("volume", "factor"))
    unused = 0.001 * np.nanmean(volume, axis=1) * factor[:, -1] - purchases["shares"]
    assert unused.min() > -0.01 and unused.median() < 100
    relaxations = plan.strategy_artifacts["relaxations"]
    assert {("restricted", frozen), ("invested", "")} <= set(
        zip(relaxations["limit"], relaxations["name"], strict=True)
    )


def test_stocks_locked_at_the_close_are_not_traded_against_the_limit(reader):
    codes = sorted(reader.read_pool("csi_all"))
    change = reader.read_many(codes, "change", 0, len(reader.days))
    is_main_board = np.array([code[2:4] in ("60", "00") for code in codes])[:, None]
    row, day = min(
        np.argwhere((np.abs(change - 0.1) < 0.0005) & is_main_board)[::-1], key=lambda cell: abs(cell[1] - 300)
    )
    scores = make_random_scores(reader, [day])
    scores[pd.Timestamp(reader.days[day]), codes[row]] = 1.5
    runner_up = scores.droplevel("datetime").nlargest(2).index[1]
    config = make_enhancement_config(
        {"max_style_exposure": None, "max_industry_weight": None, "max_tracking_error": None}
    )
    bought = set(plan_next_orders(config, scores, {}, 1e7, reader, int(day)).orders["instrument"])
    assert runner_up in bought and codes[row] not in bought


def test_deleting_the_future_changes_no_weight_or_order(market, reader, scores):
    signal_date, first_date = "2015-03-20", "2015-03-23"
    change_future(market, signal_date, "deleted").write(Path("files"))
    convert(Path("files"), Path("past"))
    past = QlibDataReader(Path("past").resolve())
    strategies = {ENHANCEMENT: {}, TOP_RANK: {}, TOPK_DROPOUT: {"topk": 9, "n_drop": 3}, SCORE_WEIGHTS: {}}
    for strategy_class, options in strategies.items():
        config = make_enhancement_config(options, strategy_class)
        full, cut = run_backtest(scores, config, reader), run_backtest(scores[:signal_date], config, past)
        held = cut.weights.columns
        pd.testing.assert_frame_equal(cut.weights, full.weights.loc[:signal_date, held], check_exact=True)
        plan = plan_next_orders(config, scores, *cut.get_holdings(signal_date), past, len(past.days) - 1)
        expected = full.orders[full.orders["date"] == first_date].groupby("instrument")["shares"].sum()
        assert len(expected) and plan.orders.groupby("instrument")["shares"].sum().to_dict() == expected.to_dict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_style_exposure": {"sise": 0.1}}, "Did you mean 'size'"),
        ({"restricted": [8]}, "expected a list of stock codes"),
        ({"max_turnover": 15}, "max_turnover=15 is not valid"),
        ({"index": "csi500"}, "benchmark is SH000300; expected SH000905"),
        ({"pool": "csi3000"}, "Unknown pool"),
    ],
)
def test_invalid_options_are_rejected(reader, options, message):
    with pytest.raises(InputError, match=message):
        PortfolioConfig.parse(make_enhancement_config(options)).strategy_options.check_data(reader, "SH000300")
