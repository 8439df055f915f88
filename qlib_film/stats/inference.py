"""Confidence intervals for autocorrelated series."""

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

SIGNIFICANCE = 0.05


def compute_mean_interval(series: pd.Series, test_count: int = 1, overlap: int = 0) -> dict[str, float]:
    """Return the mean, its 95% interval and its p-value, from the Newey-West variance after AR(1) prewhitening.

    With `test_count` above 1, the interval and the p-value have Bonferroni's correction for that many tests.
    `overlap` is the number of lags over which the values are known to be correlated, as overlapping returns are.
    """
    values = series.dropna().to_numpy(np.float64)
    count = len(values)
    if count < 3 or not np.ptp(values):
        return {"Mean": series.mean(), "Low": np.nan, "High": np.nan, "p": np.nan}
    mean = values.mean()
    centred = values - mean
    rho = np.clip(centred[1:] @ centred[:-1] / (centred @ centred), 0, 0.97)
    innovations = np.append(centred[0] * (1 - rho**2) ** 0.5, centred[1:] - rho * centred[:-1]) / (1 - rho)
    autocovariances = np.correlate(innovations, innovations, "full")[count - 1 :] / (count - 1)
    bandwidth = max(1.1447 * (4 * rho**2 / (1 - rho**2) ** 2 * count) ** (1 / 3), min(2 * overlap, count), 1)
    weights = np.maximum(1 - np.arange(count) / bandwidth, 0)
    standard_error = np.sqrt((2 * weights @ autocovariances - autocovariances[0]) / count)
    # A larger bandwidth leaves fewer independent blocks to estimate the variance from.
    degrees_of_freedom = max(min(1.5 * count / bandwidth, count - 1), 1)
    half_width = stdtrit(degrees_of_freedom, 1 - SIGNIFICANCE / 2 / test_count) * standard_error
    p_value = min(2 * test_count * stdtr(degrees_of_freedom, -abs(mean) / standard_error), 1.0)
    return {"Mean": mean, "Low": mean - half_width, "High": mean + half_width, "p": p_value}
