import numpy as np
import pytest

from qlib_film.market import rules


def test_stamp_duty_by_date():
    days = np.array(["2008-09-18", "2023-08-25", "2023-08-28"], "datetime64[D]")
    assert rules.get_stamp_duty(days).tolist() == [[0.001, 0.001], [0, 0.001], [0, 0.0005]]


def test_prices_round_half_up():
    assert rules.round_to_cents(np.array([4.35 * 1.1, 10.05 * 0.9, 1.004])).tolist() == [4.79, 9.05, 1.0]


def test_beijing_rules():
    date = np.datetime64("2024-01-02")
    assert rules.get_price_limit("BJ920002", np.array([date]), np.ones(1)).tolist() == [0.3]
    assert [rules.round_down_to_lots("BJ920002", shares) for shares in (99, 101)] == [0, 101]
    assert rules.count_unlimited_days("BJ920002", date) == 1 and not rules.has_first_day_limit("BJ920002", date)


@pytest.mark.parametrize(
    ("code", "date", "shares", "expected"),
    [
        ("SH600000", "2024-01-02", 1_000_000, [1_000_000]),
        ("SZ000001", "2024-01-02", 1_000_050, [999_900, 150]),
        ("SZ300001", "2020-08-21", 700_000, [700_000]),
        ("SZ300001", "2020-08-24", 700_000, [300_000, 300_000, 100_000]),
        ("SH688001", "2024-01-02", 100_001, [99_801, 200]),
        ("SH688001", "2024-01-02", 50, [50]),
    ],
)
def test_orders_are_split_into_valid_sizes(code, date, shares, expected):
    assert rules.split_order(code, shares, np.datetime64(date)) == expected
