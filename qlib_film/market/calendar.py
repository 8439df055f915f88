"""The trading calendar, and date ranges as calendar indices."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from qlib_film.errors import InputError


def get_day_range(days: np.ndarray, start: Any, end: Any) -> range:
    """The indices of the days from `start` to `end`, inclusive; None leaves that end open."""
    import pandas as pd  # The converter imports this module and does not need pandas.

    try:
        first, last = (None if edge is None else pd.Timestamp(str(edge)) for edge in (start, end))
    except ValueError:
        raise InputError(f"Cannot read the dates {start!r} and {end!r}. Write them as YYYY-MM-DD.") from None
    return range(*pd.DatetimeIndex(days).slice_locs(first, last))


TRADING_DAYS_PER_YEAR = 238
"""Qlib's convention for annualising daily figures."""


@dataclass(frozen=True)
class Calendar:
    """`future` continues `days`; Qlib's backtest needs a day after its last."""

    days: np.ndarray
    future: np.ndarray

    def find_period_ends(self, unit: str) -> np.ndarray:
        """Whether each day is the last trading day of its week ("W"), month ("M") or year ("Y")."""
        days = np.append(self.days, self.future[:1])
        # NumPy's weeks start on a Thursday.
        periods = (days + 3 if unit == "W" else days).astype(f"datetime64[{unit}]")
        return periods[1:] != periods[:-1]

    def find_sample_days(self, sampling: str | int) -> np.ndarray:
        """Return whether each day is sampled under `month_end`, `week_end`, or N for every Nth day."""
        if isinstance(sampling, int):
            return np.arange(len(self.days)) % sampling == 0
        return self.find_period_ends("M" if sampling == "month_end" else "W")


def get_next_weekday(days: np.ndarray) -> np.ndarray:
    return np.busday_offset(days[-1:], 1, roll="backward")
