"""Cross-sectional regression."""

import numpy as np
import pandas as pd

_EXACT_FIT_TOLERANCE = 1e-9


def demean_by_category(values: np.ndarray, categories: np.ndarray) -> np.ndarray:
    """Subtract each category's mean from each column of `values` (samples, columns). NaN is a category of its own."""
    indices, distinct = pd.factorize(categories, use_na_sentinel=False)
    dummies = (indices == np.arange(len(distinct))[:, None]).astype(np.float64)
    return values - (dummies @ values / dummies.sum(axis=1, keepdims=True))[indices]


def compute_residuals(values: np.ndarray, exposures: np.ndarray, categories: np.ndarray | None = None) -> np.ndarray:
    """Return the least-squares residuals of `values` (samples,) on `exposures` (samples, columns) and a constant.

    `categories` (samples,) adds one dummy per distinct value. A missing exposure counts as 0, and a missing value
    stays missing.
    """
    residuals, is_finite = np.full(len(values), np.nan), np.isfinite(values)
    if is_finite.any():
        columns = np.column_stack([values, np.nan_to_num(exposures)])[is_finite].astype(np.float64)
        # Demeaning both sides equals regressing on the dummies (Frisch-Waugh-Lovell).
        columns = demean_by_category(columns, np.zeros(len(columns)) if categories is None else categories[is_finite])
        target, design = columns[:, 0], columns[:, 1:]
        remainder = target - design @ np.linalg.lstsq(design, target)[0]
        # An exact fit leaves only rounding errors, which a later rank would turn into a signal.
        residuals[is_finite] = remainder * (np.abs(remainder).max() > _EXACT_FIT_TOLERANCE * np.abs(target).max())
    return residuals


def compute_daily_residuals(
    scores: pd.Series, exposures: pd.DataFrame, categories: pd.Series | None = None
) -> pd.Series:
    """Apply `compute_residuals` to each day. The three inputs have the same rows in the same order."""
    values, design = scores.to_numpy(np.float64, copy=True), exposures.to_numpy(np.float64)
    labels = None if categories is None else categories.to_numpy()
    for rows in scores.groupby(level="datetime").indices.values():
        values[rows] = compute_residuals(values[rows], design[rows], None if labels is None else labels[rows])
    return pd.Series(values, scores.index)
