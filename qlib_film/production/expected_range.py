"""The range in which a live mean is expected to lie, given the backtest's observations."""

from statistics import NormalDist

import numpy as np
import pandas as pd

CONFIDENCE = 0.99
WINDOW_DAYS = 120
"""Live means are taken over this many trading days."""


def count_independent_observations(days: np.ndarray, horizon: int) -> float:
    """Return the effective sample size of `horizon`-day returns that start on the calendar indices `days`.

    >>> count_independent_observations(np.array([0, 20, 40]), 20), count_independent_observations(np.array([0, 1]), 2)
    (3.0, 1.3333333333333333)
    """
    is_observed = np.bincount(days - days.min()).astype(float)
    pair_counts = np.correlate(np.pad(is_observed, (0, horizon - 1)), is_observed, "valid")
    overlap = 1 - np.arange(horizon) / horizon
    return float(len(days) ** 2 / (2 * pair_counts @ overlap - pair_counts[0]))


def compare_with_backtest(live: pd.Series, backtest: pd.Series, calendar: np.ndarray, horizon: int = 1) -> pd.DataFrame:
    """Return, for each date of `live`: its `value`, the trailing `mean` and `count`, and the mean's `low` and `high`.

    Both series are indexed by date. The range includes the uncertainty of the backtest's own mean, and is NaN if
    `backtest` has fewer than two values.
    """
    live, backtest = live.dropna(), backtest.dropna()
    live_days, backtest_days = (
        np.searchsorted(calendar, series.index.to_numpy("datetime64[D]")) for series in (live, backtest)
    )
    backtest_size = count_independent_observations(backtest_days, horizon) if len(backtest) > 1 else np.nan
    centre, scale = backtest.mean(), NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * backtest.std()
    rows = []
    for stop, start in enumerate(np.searchsorted(live_days, live_days - WINDOW_DAYS, "right"), 1):
        live_size = count_independent_observations(live_days[start:stop], horizon)
        margin = scale * (1 / live_size + 1 / backtest_size) ** 0.5
        rows.append((live.iloc[stop - 1], live.iloc[start:stop].mean(), stop - start, centre - margin, centre + margin))
    return pd.DataFrame(rows, live.index, ["value", "mean", "count", "low", "high"], float)
