"""Subsampling of dates."""

import numpy as np
import pandas as pd


def select_every_nth_day(index: pd.Index, stride: int) -> np.ndarray:
    """Return a mask of the rows on every `stride`-th distinct value of the index's datetime level."""
    day_indices, _ = pd.factorize(index.get_level_values("datetime"), sort=True)
    return day_indices % stride == 0


def compute_stride(day_count: int, max_days: int) -> int:
    """Return the smallest stride that leaves at most `max_days` of `day_count` days."""
    return max(-(-day_count // max_days), 1)


def select_spaced_days(index: pd.Index, max_days: int) -> np.ndarray:
    """Return a mask of the rows on at most `max_days` evenly spaced days, starting with the first."""
    return select_every_nth_day(index, compute_stride(len(index.unique("datetime")), max_days))
