import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats

from qlib_film.stats import metrics
from qlib_film.stats.inference import compute_mean_interval

INDEX = pd.MultiIndex.from_product(
    [pd.date_range("2020-01-01", periods=2), list("abcde")], names=["datetime", "instrument"]
)


def test_metrics_of_a_worked_example():
    scores = pd.Series([1, 2, 3, 4, 5, 1, 2, 3, 5, 4.0], INDEX)
    returns = pd.Series([0, 0.01, 0.02, 0.03, 0.04, 0.04, 0.03, 0.02, 0, 0.01], INDEX)
    summary = metrics.summarise_ic(metrics.compute_daily_ic(scores, returns))
    assert [summary[name] for name in ("Rank IC", "Hit Rate", "Signal Stability")] == pytest.approx([0, 0.5, 2**0.5])
    long_short = metrics.compute_long_short_returns(scores, returns, 0.003)
    assert long_short["turnover"].to_list() == [1, 0.5]
    assert long_short["paper"].to_list() == pytest.approx([0.034, -0.046])
    assert long_short["net"].to_list() == pytest.approx([0.034, -0.043])
    assert metrics.summarise_returns(pd.Series([-0.1, 0.3]), 2) == pytest.approx(
        {"Ann Return": 0.17, "Sharpe": 0.5, "Max Drawdown": -0.1}
    )


def test_intervals_allow_for_autocorrelation():
    noise = np.random.default_rng(0).standard_normal((300, 200))
    series = signal.lfilter([1], [1, -0.7], noise)
    rejection_rate = np.mean([compute_mean_interval(pd.Series(row))["p"] < 0.05 for row in series])
    assert rejection_rate < 0.1 and (stats.ttest_1samp(series, 0, axis=1).pvalue < 0.05).mean() > 0.3


def test_intervals_allow_for_overlapping_returns_under_noise():
    generator = np.random.default_rng(0)
    overlapping = signal.lfilter(np.full(40, 40**-0.5), [1], generator.standard_normal((200, 1040)))[:, 40:]
    series = [pd.Series(row) for row in overlapping + 0.7 * generator.standard_normal(overlapping.shape)]
    with_overlap, without = (
        np.mean([compute_mean_interval(s, overlap=n)["p"] < 0.05 for s in series]) for n in (39, 0)
    )
    assert with_overlap < 0.1 and without > 0.15


def test_corrected_intervals_keep_the_family_wise_error_rate():
    families = np.random.default_rng(0).standard_normal((40, 20, 100))
    intervals = [pd.DataFrame([compute_mean_interval(pd.Series(row), 20) for row in family]) for family in families]
    assert np.mean([(table["p"] < 0.05).any() for table in intervals]) <= 0.1
    assert all((table["p"] < 0.05).equals(table["Low"] * table["High"] > 0) for table in intervals)
