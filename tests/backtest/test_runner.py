import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from qlib.backtest import backtest

from qlib_film.backtest.runner import run_backtest
from qlib_film.errors import InputError
from qlib_film.evaluation import AShareExchange, TopRankStrategy
from qlib_film.market.reader import QlibDataReader
from tests.backtest.support import (
    SCORE_WEIGHTS,
    TOP_RANK,
    TOPK_DROPOUT,
    ScoreWeightStrategy,
    find_day,
    list_rows,
    make_config,
    make_random_scores,
    make_scores,
    make_security_list,
)
from tests.helpers import convert_tables, make_bars


def test_backtest_matches_a_manual_calculation_to_the_cent():
    reader = convert_tables(
        limit_up=make_bars("sh.600000", [10, 11, 11, 11, 11, 11]),
        split=make_bars("sh.600001", [20, 20, 10.5, 10.5, 11, 11], preclose=[20, 20, 10, 10.5, 10.5, 11]),
        suspended=make_bars("sh.600002", [5, 5, 5.2, 5.2, 5.2, 5.5], tradestatus=[1, 1, 1, 0, 0, 1]),
        delisted=make_bars("sh.600003", [8, 8, 7.5]),
        securities=make_security_list({"sh.600003": "2020-01-08"}),
    )
    scores = make_scores({"2020-01-06": "SH600000 SH600001 SH600002 SH600003", "2020-01-09": "SH600000"})
    config = make_config(TOP_RANK, {"topk": 4, "invested": 0.9}, account=100_000)
    config["backtest"]["exchange_kwargs"] = {"delisting_recovery": 0.4}
    result = run_backtest(scores, config, reader)
    # Monday's close sizes four orders of 22,500. Costs are 0.05% slippage, 0.025% commission and 0.1% duty on sales.
    # The limit-up fills a day late. The delisted stock leaves on Thursday at 40% of 7.50. At Thursday's close the
    # budget is 90% of 17,731.85 in cash, 23,100 and 24,200, which is 5,320 shares at 11.
    assert list_rows(result.trades, "instrument", "side", "shares", "price", "value", "cost") == [
        ["SH600001", "buy", 1100, 20, 22_000, 16.5],
        ["SH600002", "buy", 4500, 5, 22_500, 16.875],
        ["SH600003", "buy", 2800, 8, 22_400, 16.8],
        ["SH600000", "buy", 2200, 11, 24_200, 18.15],
        ["SH600003", "delisted", 2800, 3, 8400, 0],
        ["SH600001", "sell", 2200, 11, 24_200, 42.35],
        ["SH600000", "buy", 3000, 11, 33_000, 24.75],
    ]
    tuesday = 100_000 - 66_900 - 50.175
    wednesday = tuesday - 24_200 - 18.15
    friday = wednesday + 8400 + 24_200 - 42.35 - 33_000 - 24.75
    expected = [
        tuesday + 66_900,
        wednesday + 24_200 + 23_100 + 23_400 + 21_000,
        wednesday + 24_200 + 23_100 + 23_400 + 8400,
        friday + 57_200 + 23_400,
        friday + 57_200 + 24_750,
    ]
    assert result.report["account"].to_list() == pytest.approx(expected, abs=0.005)
    assert result.weights.iloc[-1].to_dict() == pytest.approx(
        {"SH600000": 57_200 / expected[-1], "SH600001": 0, "SH600002": 24_750 / expected[-1], "SH600003": 0}
    )


def test_lots_volume_cap_minimum_commission_and_small_account_notice(capsys):
    reader = convert_tables(
        star=make_bars("sh.688001", [30] * 2),
        illiquid=make_bars("sh.600000", [10] * 2, volume=2500),
        expensive=make_bars("sh.600519", [900] * 2),
    )
    scores = make_scores({"2020-01-06": "SH688001 SH600000 SH600519"})
    trades = run_backtest(scores, make_config(TOP_RANK, {"topk": 3}, account=30_000), reader).trades
    assert list_rows(trades, "instrument", "shares", "cost") == [
        ["SH688001", 331, 9.965],
        ["SH600000", 200, 6],
    ]
    assert "account is too small" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("strategy_class", "options"),
    [(TOP_RANK, {"topk": 1, "invested": 0.95}), (TOPK_DROPOUT, {"topk": 1, "n_drop": 1}), (SCORE_WEIGHTS, {})],
)
def test_unfilled_orders_carry_over_and_are_reported(strategy_class, options):
    reader = convert_tables(illiquid=make_bars("sh.600000", [10] * 6, volume=40_000))
    result = run_backtest(
        make_scores({"2020-01-06": "SH600000"}), make_config(strategy_class, options, account=100_000), reader
    )
    assert result.trades["shares"].to_list() == [4000, 4000, 1500]
    assert list_rows(result.orders, "shares", "reason") == [
        [9500, "entry"],
        [5500, "carried over"],
        [1500, "carried over"],
    ]
    assert result.execution["cash_share"].to_list() == pytest.approx([0.6, 0.2, 0.05, 0.05, 0.05], abs=0.001)
    assert result.fill_rate == pytest.approx(9500 / 16_500)


def test_suspended_holding_is_sold_after_it_resumes():
    reader = convert_tables(
        suspended=make_bars("sh.600000", [10] * 6, tradestatus=[1, 1, 0, 0, 1, 1]),
        other=make_bars("sh.600001", [10] * 6),
    )
    scores = make_scores({"2020-01-06": "SH600000", "2020-01-08": "SH600001"})
    trades = run_backtest(scores, make_config(TOP_RANK, {"topk": 1}, account=100_000), reader).trades
    assert list_rows(trades.query("side == 'sell'"), "date", "shares") == [[pd.Timestamp("2020-01-13"), 9900]]


def test_stock_whose_bars_stop_without_a_delisting_date_stays_suspended():
    reader = convert_tables(
        stopped=make_bars("sh.600000", [10] * 2),
        other=make_bars("sh.600001", [10] * 5),
        securities=make_security_list({"sh.600000": "", "sh.600001": ""}),
    )
    scores = make_scores({"2020-01-06": "SH600000", "2020-01-08": "SH600001"})
    result = run_backtest(scores, make_config(TOP_RANK, {"topk": 1}, account=100_000), reader)
    assert set(result.trades["side"]) == {"buy"}
    assert result.list_suspended_holdings() == ["SH600000"]


def test_cash_left_by_a_price_fall_is_invested_on_the_next_day():
    reader = convert_tables(falling=make_bars("sh.600000", [10, 9.1, 9.1, 9.1]))
    result = run_backtest(make_scores({"2020-01-06": "SH600000"}), make_config(account=1e6), reader)
    assert result.orders["reason"].to_list() == ["entry", "surplus cash"]
    assert result.execution["cash_share"].to_list() == pytest.approx([0.094, 0.005, 0.005], abs=0.001)


def test_topk_dropout_sells_at_limit_up():
    reader = convert_tables(rising=make_bars("sh.600000", [10, 10, 11]), other=make_bars("sh.600001", [10] * 3))
    scores = make_scores({"2020-01-06": "SH600000 SH600001", "2020-01-07": "SH600001 SH600000"})
    config = make_config(TOPK_DROPOUT, {"topk": 1, "n_drop": 1, "only_tradable": True}, account=100_000)
    assert list_rows(run_backtest(scores, config, reader).trades, "instrument", "side", "price") == [
        ["SH600000", "buy", 10],
        ["SH600000", "sell", 11],
        ["SH600001", "buy", 10],
    ]


@pytest.mark.parametrize(("rebalance", "unit"), [("monthly", "M"), ("weekly", "W")])
def test_rebalance_on_the_first_day_of_each_period_from_the_previous_scores(reader, rebalance, unit):
    scores = make_random_scores(reader, range(find_day(reader, "2020-09-15"), len(reader.days)))
    config = make_config(TOP_RANK, {"topk": 3, "rebalance": rebalance}, end_time="2024-12-31")
    result = run_backtest(scores, config, reader)
    dates = pd.Series(pd.DatetimeIndex(reader.days))
    first_dates = dates.groupby(dates.dt.to_period(unit)).first()
    entries = result.orders.query("reason == 'entry'")
    assert list(entries["date"].unique()) == list(first_dates[first_dates > "2020-09-15"])
    for date, codes in entries.groupby("date")["instrument"]:
        assert set(codes) <= set(scores[dates[dates < date].max()].nlargest(3).index)
    assert list(result.report.index) == list(dates[dates > "2020-09-15"])
    assert not result.report["bench"][: entries["date"].iloc[0]].any()
    assert np.allclose(result.trades.query("side == 'buy'")["shares"] % 100, 0)


def test_account_and_costs_can_be_overridden():
    reader = convert_tables(flat=make_bars("sh.600000", [10] * 2))
    scores = make_scores({"2020-01-06": "SH600000"})
    trades = run_backtest(scores, make_config(), reader, account=1e6, cost_multiplier=2).trades
    assert list_rows(trades, "value", "cost") == [[995_000, 1492.5]]


def test_qlib_standard_data_is_backtested_to_its_last_day(market_directory):
    absent = shutil.ignore_patterns("*.json", "day_future.txt", "is_st.*", "vwap.*", "amount.*", "turn.*", ".qlib_film")
    shutil.copytree(market_directory, "qlib", ignore=absent)
    scores = make_scores({"2020-12-01": "SH600000 SZ000001"})
    config = make_config(TOP_RANK, {"topk": 2}, benchmark="SH000300", account=1e6)
    result = run_backtest(scores, config, QlibDataReader(Path("qlib")))
    assert set(result.trades["instrument"]) == {"SH600000", "SZ000001"}
    assert result.report.index[-1] == pd.Timestamp("2020-12-31")


def test_unknown_benchmark_error_lists_the_available_ones(reader):
    with pytest.raises(InputError, match=r"SH000985.*Available: CSI_ALL_EW, SH000001, SH000300"):
        run_backtest(make_scores({"2020-12-01": "SH600000"}), make_config(benchmark="SH000985"), reader)


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
@pytest.mark.parametrize("case", ["our strategy", "our exchange"])
def test_strategy_and_exchange_work_separately_in_qlib_backtest(case):
    convert_tables(flat=make_bars("sh.600000", [10] * 4))
    signal, dates = make_scores({"2020-01-06": "SH600000"}).to_frame("score"), ("2020-01-07", "2020-01-08")
    if case == "our strategy":
        strategy, exchange = TopRankStrategy(signal, invested=0.95), {"deal_price": "close", "limit_threshold": 0.1}
    else:
        strategy, exchange = ScoreWeightStrategy(signal=signal), {"exchange": AShareExchange(*dates)}
    executor = {"class": "SimulatorExecutor", "module_path": "qlib.backtest.executor"}
    executor["kwargs"] = {"time_per_step": "day", "generate_portfolio_metrics": True}
    report = backtest(*dates, strategy, executor, "CSI_ALL_EW", 100_000, exchange)[0]["1day"][0]
    assert report["value"].to_list() == [95_000, 95_000]


@pytest.mark.parametrize(
    ("strategy_class", "options"),
    [(TOP_RANK, {"invested": 0.95}), (TOPK_DROPOUT, {"topk": 1, "n_drop": 1}), (SCORE_WEIGHTS, {})],
)
def test_order_is_sized_at_the_signal_close_and_filled_within_the_cash(strategy_class, options):
    reader = convert_tables(rising=make_bars("sh.600000", [10, 10.8]))
    config = make_config(strategy_class, options, account=100_000)
    result = run_backtest(make_scores({"2020-01-06": "SH600000"}), config, reader)
    assert list_rows(result.orders, "shares", "price") == [[9500, 10]]
    assert list_rows(result.trades, "shares", "price") == [[9200, 10.8]]
