"""The days on which a portfolio is rebalanced, and the signal that each rebalance uses."""

from typing import Literal

import numpy as np

from qlib_film.errors import InputError
from qlib_film.market.calendar import Calendar
from qlib_film.market.reader import QlibDataReader

Frequency = Literal["signal", "weekly", "monthly"]
Sampling = Literal["month_end", "week_end"] | int

_PERIOD_UNITS = {"weekly": "W", "monthly": "M", "week_end": "W", "month_end": "M"}
_PERIOD_DAYS = {"W": 5, "M": 21}
_PROJECTED_DAYS = 300


def build_extended_dates(reader: QlibDataReader) -> np.ndarray:
    """Return the data's dates, then the exchange's published future dates, then weekdays as an estimate."""
    known = np.append(reader.days, reader.future_days)
    return np.append(known, np.busday_offset(known[-1], np.arange(1, _PROJECTED_DAYS), roll="backward"))


def _find_period_ends(dates: np.ndarray, name: str) -> np.ndarray:
    return np.flatnonzero(Calendar(dates[:-1], dates[-1:]).find_period_ends(_PERIOD_UNITS[name]))


def list_sampled_days(dates: np.ndarray, sampling: Sampling) -> np.ndarray:
    """Return the indices in `dates` that a handler with this `sampling` scores."""
    return np.flatnonzero(Calendar(dates[:-1], dates[-1:]).find_sample_days(sampling))


def check_sampling(frequency: Frequency, sampling: Sampling) -> None:
    """Raise InputError if signals are less frequent than the requested rebalances."""
    interval = sampling if isinstance(sampling, int) else _PERIOD_DAYS[_PERIOD_UNITS[sampling]]
    if frequency != "signal" and interval > _PERIOD_DAYS[_PERIOD_UNITS[frequency]]:
        raise InputError(
            f"rebalance={frequency!r} needs a signal in every period, but the handler has sampling={sampling!r}. "
            "Sample more often, or set rebalance: signal."
        )


def build_schedule(dates: np.ndarray, signal_days: np.ndarray, frequency: Frequency) -> dict[int, int]:
    """Map each day at whose close a rebalance is planned to the day of its signal. Days are indices in `dates`.

    A weekly or monthly rebalance is planned on a period's last day, from the latest signal in that period.
    """
    if frequency == "signal":
        return {day: day for day in signal_days.tolist()}
    period_ends = np.append(_find_period_ends(dates, frequency), len(dates) - 1)
    planning_days = period_ends[np.searchsorted(period_ends, signal_days)]
    return dict(zip(planning_days.tolist(), signal_days.tolist(), strict=True))
