import pandas as pd
import pytest

from qlib_film.backtest.live import find_signal_day, plan_next_orders
from qlib_film.backtest.runner import run_backtest
from qlib_film.errors import InputError
from qlib_film.portfolio.orders import PlanState
from qlib_film.portfolio.schedule import list_sampled_days
from tests.backtest.support import (
    SCORE_WEIGHTS,
    TOP_RANK,
    TOPK_DROPOUT,
    find_day,
    list_rows,
    make_config,
    make_random_scores,
    make_scores,
    make_security_list,
    replay_backtest,
)
from tests.helpers import convert_tables, make_bars


@pytest.mark.parametrize(
    ("strategy_class", "options", "sampling"),
    [
        (TOP_RANK, {"topk": 10, "buffer": 0.5}, "month_end"),
        (TOP_RANK, {"topk": 10, "rebalance": "monthly"}, 3),
        (TOPK_DROPOUT, {"topk": 10, "n_drop": 3, "only_tradable": True, "hold_thresh": 3}, 1),
        (TOPK_DROPOUT, {"topk": 10, "n_drop": 3}, "week_end"),
        (SCORE_WEIGHTS, {}, "week_end"),
    ],
)
def test_replay_gives_the_orders_of_the_backtest(reader, strategy_class, options, sampling):
    first_day, last_day = find_day(reader, "2020-04-30"), find_day(reader, "2020-06-19")
    signal_days = [day for day in list_sampled_days(reader.days, sampling) if first_day <= day < last_day]
    scores = make_random_scores(reader, signal_days)
    exchange = {"deal_price": "open", "max_volume_share": 0.02}
    config = make_config(strategy_class, options, account=3e7, end_time=reader.days[last_day], exchange_kwargs=exchange)
    result = run_backtest(scores, config, reader)
    assert len(result.orders) > 30
    assert sampling == 1 or "carried over" in set(result.orders["reason"])
    pd.testing.assert_frame_equal(*replay_backtest(result, config, scores, reader, sampling), check_dtype=False)


@pytest.fixture
def small_reader():
    return convert_tables(
        split=make_bars("sh.600000", [20, 10], preclose=[20.0, 10.0]),
        star=make_bars("sh.688001", [30, 30]),
        held=make_bars("sh.600001", [8, 8]),
        suspended=make_bars("sh.600002", [5, 5], tradestatus=[1, 0]),
        securities=make_security_list({"sh.688001": ""}),
    )


def plan_top_two(reader, holdings, cash, **arguments):
    scores = make_scores({"2020-01-07": "SH600000 SH688001 SH600001"})
    return plan_next_orders(make_config(TOP_RANK, {"topk": 2}), scores, holdings, cash, reader, 1, **arguments)


def test_order_list_matches_a_manual_calculation(small_reader, capsys):
    # 10,000 in cash, 8,400 from the sale and 2,000 held give 10,149 for each of two stocks. The account is 20,900.
    orders = plan_top_two(small_reader, {"SH600001": 1050, "SH600000": 200, "SH600002": 100}, 10_000).orders
    assert orders.to_numpy().tolist() == [
        ["SH600001", "sell", 1050, 8, 8400, 17.6, "", 3, 0.401914, 0, "exit"],
        ["SH600000", "buy", 800, 10, 8000, 9, "", 1, 0.095694, 0.478469, "increase"],
        ["SH688001", "buy", 338, 30, 10_140, 10.07, "测试股份", 2, 0, 0.485167, "entry"],
    ]
    assert "No orders for SH600002" in capsys.readouterr().err


def test_sales_respect_sellable_shares(small_reader):
    plan = plan_top_two(small_reader, {"SH600001": 3050}, 0, sellable={"SH600001": 2050}, topk=1)
    assert list_rows(plan.orders, "instrument", "side", "shares") == [
        ["SH600001", "sell", 2000],
        ["SH600000", "buy", 1500],
    ]


def test_orders_are_split_at_the_maximum_size(small_reader):
    sizes = plan_top_two(small_reader, {}, 2.2e7).orders.groupby("instrument")["shares"].agg(list)
    assert sizes.to_dict() == {"SH600000": [1_000_000, 94_500], "SH688001": [100_000] * 3 + [64_833]}


def test_invalid_inputs_are_rejected(small_reader):
    with pytest.raises(InputError, match=r"SH600999, for which .* has no prices"):
        plan_top_two(small_reader, {"SH600999": 100}, 0)
    with pytest.raises(InputError, match="expected a trading day before 2020-01-07"):
        plan_top_two(small_reader, {}, 1e5, state=PlanState(date="2020-01-07"))
    with pytest.raises(InputError, match="needs the scores of 2020-01-07"):
        plan_next_orders(make_config(), make_scores({"2020-01-06": "SH600000"}), {}, 1e5, small_reader, 1)
    adjusted = convert_tables("adjusted", a=make_bars("sh.600000", [10.123, 10.456], adjustflag=2))
    with pytest.raises(InputError, match="exact raw prices"):
        plan_top_two(adjusted, {}, 1e5)


@pytest.mark.parametrize(("options", "sampling"), [({}, "month_end"), ({"rebalance": "monthly"}, 1)])
def test_monthly_run_has_no_orders_in_mid_month_unless_forced(reader, options, sampling):
    day, config = find_day(reader, "2020-06-15"), make_config(TOP_RANK, {"topk": 5} | options)
    arguments = config, make_random_scores(reader, [day]), {"SH600000": 1000}, 1e6, reader, day
    plan = plan_next_orders(*arguments, sampling=sampling)
    assert find_signal_day(config, reader, day, sampling=sampling) is None
    assert plan.orders.empty and not plan.is_rebalance
    assert plan.next_rebalance_date == pd.Timestamp("2020-07-01")
    assert len(plan_next_orders(*arguments, sampling=sampling, force_rebalance=True).orders) >= 5


def test_open_orders_expire_at_a_skipped_rebalance(reader):
    day, config = find_day(reader, "2020-05-29"), make_config(TOP_RANK, {"topk": 5})
    scores = make_random_scores(reader, [day])
    state = plan_next_orders(config, scores, {}, 1e6, reader, day, sampling="month_end").state
    order_counts = [
        len(plan_next_orders(config, scores, {}, 2e6, reader, later_day, sampling="month_end", state=state).orders)
        for later_day in (day + 3, find_day(reader, "2020-07-02"))
    ]
    assert order_counts == [5, 0]


def test_holding_suspended_for_months_is_valued_at_its_last_close():
    reader = convert_tables(
        suspended=make_bars("sh.600000", [20] + [10] * 99, preclose=[20] + [10] * 99, tradestatus=[1, 1] + [0] * 98),
        trading=make_bars("sh.600001", [10] * 100),
    )
    scores = make_scores({reader.days[99]: "SH600001"})
    orders = plan_next_orders(make_config(), scores, {"SH600000": 9000}, 10_000, reader, 99).orders
    assert list_rows(orders, "shares", "target_weight") == [[900, 0.09]]
