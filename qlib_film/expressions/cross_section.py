"""Cross-sectional operators. Arrays are (days, stocks), and a stock that is not a member that day is NaN.

Sums run over the members in code order, so a result does not depend on which other stocks were loaded.
"""

import numpy as np
import pandas as pd

from qlib_film.expressions.kernels import rank_within_groups
from qlib_film.stats.regression import compute_residuals


def _encode_groups(x: np.ndarray, group: np.ndarray | None) -> np.ndarray:
    """Return group numbers from 0, and -1 where `x` or `group` is missing."""
    numbers = 0 if group is None else pd.factorize(group.ravel())[0].reshape(x.shape)
    return np.where(np.isnan(x), -1, numbers)


def _sum_members(x: np.ndarray) -> np.ndarray:
    return np.cumsum(np.where(np.isfinite(x), x, 0), axis=1)[:, -1:]


def _count_members(x: np.ndarray) -> np.ndarray:
    return np.count_nonzero(np.isfinite(x), axis=1, keepdims=True)


def compute_rank(x: np.ndarray, group: np.ndarray | None = None) -> np.ndarray:
    """Return pandas' `rank(pct=True)`, within each group if there are any."""
    groups, ranks = _encode_groups(x, group), np.empty_like(x)
    # Replace NaN with +inf; NaN disables NumPy's SIMD argsort.
    keys = np.where(groups < 0, np.inf, x)
    rank_within_groups(keys, np.argsort(keys, axis=1), groups, np.empty((2, groups.max() + 1), np.int64), ranks)
    return ranks


def compute_mean(x: np.ndarray) -> np.ndarray:
    """Return shape (days, 1)."""
    return _sum_members(x) / _count_members(x)


def compute_z_score(x: np.ndarray) -> np.ndarray:
    # Centring on a member's value first makes the deviations of a constant day exactly 0.
    x = np.where(np.isfinite(x), x, np.nan)
    deviation = x - np.fmin.reduce(x, axis=1, keepdims=True)
    deviation -= compute_mean(deviation)
    return deviation / np.sqrt(_sum_members(deviation * deviation) / (_count_members(x) - 1))


def scale_to_unit_sum(x: np.ndarray) -> np.ndarray:
    return x / _sum_members(np.abs(x))


def subtract_group_mean(x: np.ndarray, group: np.ndarray) -> np.ndarray:
    groups = _encode_groups(np.where(np.isfinite(x), x, np.nan), group)
    days, stocks = np.nonzero(groups >= 0)
    cells, known = pd.factorize(days * (groups.max() + 1) + groups[days, stocks])[0], x[days, stocks]
    result = np.full_like(x, np.nan)
    result[days, stocks] = known - (np.bincount(cells, known) / np.bincount(cells))[cells]
    return result


def compute_residual(group: np.ndarray, y: np.ndarray, *x: np.ndarray) -> np.ndarray:
    """Return the residuals of least squares with one intercept a group, over the stocks that have every input."""
    inputs, result = np.array([group, y, *x]), np.full_like(y, np.nan)
    is_known = np.isfinite(inputs).all(axis=0)
    for day in np.flatnonzero(is_known.any(axis=1)):
        known = inputs[:, day][:, is_known[day]]
        # Standardising keeps a regressor of size 1e10 from hiding the others below the solver's rank tolerance.
        result[day, is_known[day]] = compute_residuals(known[1], compute_z_score(known[2:]).T, known[0])
    return result
