import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qlib_film.errors import InputError
from qlib_film.portfolio.costs import Costs
from qlib_film.portfolio.equal_weight import TopRankOptions, compute_equal_weight_changes
from qlib_film.portfolio.order_files import write_orders
from qlib_film.portfolio.orders import (
    AccountSnapshot,
    OpenOrder,
    PlanState,
    carry_over_orders,
    create_open_orders,
    select_executable_orders,
)


def make_account(shares, cash, prices):
    return AccountSnapshot(shares, {}, cash, prices, set(prices), Costs(), 0.0, 0.001)


def test_buffer_keeps_a_holding_just_outside_the_cutoff():
    assert TopRankOptions(topk=2, buffer=0.5).select_stocks(list("abcde"), {"c", "d"}) == ["a", "c"]
    assert TopRankOptions(fraction=0.5).select_stocks(list("abcde"), {"c"}) == ["a", "b"]


@given(
    st.lists(st.tuples(st.floats(1, 500), st.integers(0, 5000), st.booleans()), min_size=1, max_size=9),
    st.floats(1000, 1e6),
)
def test_orders_spend_the_budget_and_no_more(stocks, cash):
    prices = {f"SH6{8 * (row % 2)}000{row}": price for row, (price, _, _) in enumerate(stocks)}
    shares = {code: held for code, (_, held, _) in zip(prices, stocks, strict=True) if held}
    selected = [code for code, (_, _, is_selected) in zip(prices, stocks, strict=True) if is_selected]
    account = make_account(shares, cash, prices)
    total_value = cash + sum(held * prices[code] for code, held in shares.items())

    requested = create_open_orders(compute_equal_weight_changes(selected, account, 0.9)[0], account, {}, {})
    for code, price in prices.items():
        target_shares = shares.get(code, 0) + (requested[code].change if code in requested else 0)
        expected = 0.9 * total_value / len(selected) / price if code in selected else 0
        assert target_shares >= 0 and abs(target_shares - expected) < (200 if expected else 0.5)

    oversized = {code: order._replace(change=max(order.change, 10 * order.change)) for code, order in requested.items()}
    for orders in (requested, oversized):
        planned = select_executable_orders(orders, account)
        spent = sum(order.cost + order.value * (1 if order.side == "buy" else -1) for order in planned)
        assert spent <= cash + 1e-6


@pytest.mark.parametrize(
    ("order", "held", "factor_ratio", "expected"),
    [
        ((0, 1000), 400, 1, 600),
        ((0, 1000), 1000, 1, 0),
        ((0, 1000), 5000, 1, 0),
        ((5000, 1000), 0, 1, 1000),
        ((1000, -600), 800, 1, -400),
        ((1050, -1050), 50, 1, -50),
        ((1000, 1000), 2020, 1.02, 0),
        ((1000, 1000), 3000, 2, 1000),
        ((1000, -1000), 2000, 2, -2000),
    ],
)
def test_carry_over_is_the_unfilled_part_and_never_more_than_the_order(order, held, factor_ratio, expected):
    state = PlanState(date="2020-01-06", open_orders={"SH600000": OpenOrder(*order, 1, "entry")})
    account = make_account({"SH600000": held}, 1e6, {"SH600000": 10})
    orders = carry_over_orders(state, account, {"SH600000": factor_ratio})
    assert sum(order.change for order in orders.values()) == expected


ORDERS = pd.DataFrame(
    [["SZ000001", "sell", 1050, 8.0, "平安银行", "exit"], ["SH688001", "buy", 338, 30.5, "=1+1", "entry"]],
    columns=["instrument", "side", "shares", "price", "name", "reason"],
)


@pytest.mark.parametrize(
    ("format_name", "encoding", "expected"),
    [
        ("qmt", "gb18030", ["代码,市场,数量,相对权重,方向", "000001,SZ,1050,1,1", "688001,SH,338,1,0"]),
        ("ptrade", "gbk", ["000001,平安银行,1050,2,1,,20", "688001,'=1+1,338,1,1,,10"]),
        ("myquant", "utf-8", ["orders_1,,SZSE.000001,1050,1,2,8.00,exit", "orders_2,,SHSE.688001,338,1,1,30.50,entry"]),
        ("csv", "utf-8-sig", ["SZ000001,sell,1050,8.0,平安银行,exit", "SH688001,buy,338,30.5,'=1+1,entry"]),
    ],
)
def test_order_file_formats(tmp_path, format_name, encoding, expected):
    path = tmp_path / "orders.csv"
    write_orders(ORDERS, format_name, path)
    lines = path.read_text(encoding).splitlines()
    assert len(lines) == 3 and lines[-len(expected) :] == expected
    write_orders(ORDERS[:0], format_name, path)
    assert path.read_text(encoding).splitlines() == lines[:1]


def test_unknown_order_format_is_rejected(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'ptrade'"):
        write_orders(ORDERS, "ptrader", tmp_path / "orders.csv")
