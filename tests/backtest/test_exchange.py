import pandas as pd
import pytest
from qlib.backtest.decision import Order

from qlib_film.evaluation import AShareExchange
from tests.helpers import convert_tables, make_bars


def get_allowed_sides(reader, code, deal_price="close"):
    date = pd.Timestamp(reader.days[-1])
    exchange = AShareExchange(date, date, reader=reader, deal_price=deal_price)
    sides = {"buy": Order.BUY, "sell": Order.SELL}
    return " ".join(name for name, side in sides.items() if exchange.is_stock_tradable(code, date, date, side))


@pytest.mark.parametrize(
    ("start", "cases"),
    [
        (
            "2020-01-06",
            [
                ("sh.600000", 0, 11.0, "sell"),
                ("sh.600001", 0, 10.99, "buy sell"),
                ("sh.600002", 0, 9.0, "buy"),
                ("sh.600003", 1, 10.5, "sell"),
                ("sh.600004", 0, 10.5, "buy sell"),
                ("sh.600005", 0, 30.0, "buy sell"),
                ("sh.688001", 0, 12.0, "sell"),
            ],
        ),
        ("2026-07-06", [("sh.600000", 1, 10.5, "buy sell"), ("sh.600001", 1, 11.0, "sell")]),
        ("2020-08-13", [("sz.300001", 0, 11.0, "sell")]),
        ("2020-08-14", [("sz.300001", 0, 11.0, "buy sell")]),
    ],
)
def test_price_limits_by_board_status_and_date(start, cases):
    tables = {code: make_bars(code, [10] * 6 + [close], start, isST=is_st) for code, is_st, close, _ in cases}
    reader = convert_tables(**tables)
    for code, _, _, expected in cases:
        assert get_allowed_sides(reader, code.replace(".", "").upper()) == expected, code


def test_limits_apply_at_the_deal_price_and_not_to_a_new_star_listing():
    reader = convert_tables(
        old=make_bars("sh.600000", [10, 10, 11], open=10.0, low=10.0),
        new=make_bars("sh.688001", [10, 12], "2020-01-07"),
    )
    assert get_allowed_sides(reader, "SH600000", "open") == "buy sell"
    assert get_allowed_sides(reader, "SH600000", "close") == "sell"
    assert get_allowed_sides(reader, "SH688001") == "buy sell"


@pytest.mark.parametrize(
    ("start", "listing", "expected"),
    [
        ("2020-01-06", "2020-01-07", "sell"),
        ("2012-01-09", "2012-01-10", "buy sell"),
        ("2024-01-08", "2024-01-09", "buy sell"),
    ],
)
def test_first_day_is_capped_at_44_percent_from_2014_until_the_reform(start, listing, expected):
    reader = convert_tables(
        old=make_bars("sh.600000", [10, 10], start),
        capped=make_bars("sh.603001", [14.4], listing, preclose=10.0),
        below_cap=make_bars("sh.603002", [11], listing, preclose=10.0),
    )
    assert get_allowed_sides(reader, "SH603001") == expected
    assert get_allowed_sides(reader, "SH603002") == "buy sell"


def test_s_share_limit_is_detected_from_the_bars():
    reader = convert_tables(
        s_share=make_bars("sh.600182", [10, 10, 10.5, 10.3, 9.79, 10, 10.5]),
        ordinary=make_bars("sh.600183", [9, 9.7, 10, 10.5, 9.98, 10, 10.5]),
    )
    assert get_allowed_sides(reader, "SH600182") == "sell"
    assert get_allowed_sides(reader, "SH600183") == "buy sell"


def test_inexact_prices_count_as_at_the_limit_within_half_a_point():
    reader = convert_tables(
        near=make_bars("sh.600000", [10.123, 10.123, 10.123 * 1.097], adjustflag=2),
        below=make_bars("sh.600001", [10.123, 10.123, 10.123 * 1.093], adjustflag=2),
    )
    assert [get_allowed_sides(reader, code) for code in ("SH600000", "SH600001")] == ["sell", "buy sell"]
