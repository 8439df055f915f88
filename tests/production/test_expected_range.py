import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qlib_film.production.expected_range import compare_with_backtest, count_independent_observations

DATES = pd.bdate_range("2015-01-01", periods=1500)
CALENDAR = DATES.to_numpy("datetime64[D]")


@given(st.sets(st.integers(0, 60), min_size=1), st.integers(1, 25))
def test_the_effective_size_follows_from_the_overlap_of_each_pair(days, horizon):
    overlap = sum(max(1 - abs(first - second) / horizon, 0) for first in days for second in days)
    assert count_independent_observations(np.array(sorted(days)), horizon) == pytest.approx(len(days) ** 2 / overlap)


def test_the_range_holds_99_percent_of_overlapping_daily_means_given_a_monthly_backtest():
    random, outside_count = np.random.default_rng(0), 0
    for _ in range(300):
        values = pd.Series(random.normal(size=1500), DATES).rolling(20).sum()
        last = compare_with_backtest(values[1490:], values[20:1400:20], CALENDAR, 20).iloc[-1]
        outside_count += not last["low"] < last["mean"] < last["high"]
    assert 1 <= outside_count <= 8


def test_the_mean_covers_the_last_120_trading_days():
    live = pd.Series(np.arange(200.0), DATES[:200]).drop(DATES[100:110])
    last = compare_with_backtest(live, live[:1], CALENDAR).iloc[-1]
    assert (last["count"], last["mean"]) == (110, pytest.approx(np.r_[80:100, 110:200].mean()))
    assert np.isnan(last["low"])
