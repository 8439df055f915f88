"""Checks that a day's data is current and complete, and statistics of a model's input fields."""

import math
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from qlib_film.errors import InputError, format_names
from qlib_film.market.calendar import get_day_range, get_next_weekday
from qlib_film.market.reader import QlibDataReader

MIN_COVERAGE_RATIO = 0.75
"""A field is incomplete below this share of its expected coverage."""
MIN_TRADED_RATIO = 0.85
"""A day is partial if fewer stocks have a bar than this share of the recent maximum."""
_MIN_MISSING_COUNT = 3
RECENT_DAY_COUNT = 20
_COVERAGE_WINDOW = 120
_MAX_SAMPLE_SIZE = 200
_MIN_DRIFT_SAMPLE_SIZE = 20
_REFERENCE_STRIDE = 5
# A market-wide move shifts every daily return at once, which is no drift.
_RETURN_FIELD = "change"
_CLOSE_TIME_UTC = pd.Timedelta(hours=7)


def get_current_time() -> pd.Timestamp:
    return pd.Timestamp.now("UTC")


def find_trading_day(reader: QlibDataReader, date: Any) -> int:
    """Return the calendar index of `date`, or of the data's last day if `date` is None."""
    if date is None:
        return len(reader.days) - 1
    if not (found := get_day_range(reader.days, date, date)):
        previous = f"; the last one before it is {reader.days[found.start - 1]}" if found.start else ""
        raise InputError(f"{reader.root} has no trading day {pd.Timestamp(date):%F}{previous}.")
    return found.start


def get_next_trading_date(reader: QlibDataReader, day: int) -> pd.Timestamp:
    """Past the end of the known calendar, return the next weekday."""
    dates = np.append(reader.days[day + 1 :], reader.future_days)
    return pd.Timestamp(dates[0] if len(dates) else get_next_weekday(reader.days)[0])


def describe_stale_data(reader: QlibDataReader) -> str | None:
    """The data is stale once the market has closed on the trading day after its last."""
    next_date = get_next_trading_date(reader, len(reader.days) - 1)
    if get_current_time() < next_date.tz_localize("UTC") + _CLOSE_TIME_UTC:
        return None
    return f"The data in {reader.root} ends on {reader.days[-1]}, and the market has since closed on {next_date:%F}."


def read_recent_trading(reader: QlibDataReader, codes: list[str], day: int) -> np.ndarray:
    """Return whether each stock has a bar on each recent day up to `day`, shape (codes, days)."""
    return np.isfinite(reader.read_many(codes, "close", max(day - RECENT_DAY_COUNT, 0), day + 1))


def describe_partial_day(reader: QlibDataReader, codes: list[str], traded: np.ndarray) -> str | None:
    """`traded` is the result of `read_recent_trading` for the data's last day."""
    counts = traded.sum(axis=0)
    if counts[-1] >= MIN_TRADED_RATIO * counts.max() or counts.max() - counts[-1] < _MIN_MISSING_COUNT:
        return None
    missing = np.array(codes)[traded[:, counts.argmax()] & ~traded[:, -1]]
    return (
        f"Only {counts[-1]:,} of the pool's stocks have a bar on {reader.days[-1]} in {reader.root}; expected about "
        f"{counts.max():,}. Missing: {format_names(missing, max_count=4)}."
    )


def compute_ks_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Kolmogorov-Smirnov distance between two samples; NaN if either is too small."""
    first, second = (values[np.isfinite(values)] for values in (first, second))
    if min(len(first), len(second)) < _MIN_DRIFT_SAMPLE_SIZE:
        return math.nan
    return float(stats.ks_2samp(first, second, method="asymp").statistic)


def measure_inputs(reader: QlibDataReader, fields: list[str], codes: list[str], train: range, day: int) -> pd.DataFrame:
    """Return one row for each field, measured on an evenly spaced sample of `codes`, which traded on `day`.

    `coverage` is the share of traded stocks with a value on `day`. `expected_coverage` is its highest median over 120
    consecutive days since `train` starts, so a field that is sparse by design expects little. `drift` is the
    Kolmogorov-Smirnov distance between the values on `day` and those in `train`.
    """
    codes = sorted(codes)[:: math.ceil(len(codes) / _MAX_SAMPLE_SIZE)]
    start = min(train.start, day)
    traded = np.isfinite(reader.read_many(codes, "close", start, day + 1))
    rows = {}
    for field in fields:
        values = np.where(traded, reader.read_many(codes, field, start, day + 1), np.nan)
        coverage = pd.Series(np.isfinite(values).sum(axis=0)) / traded.sum(axis=0)
        coverage = coverage.dropna()
        expected = coverage.rolling(min(_COVERAGE_WINDOW, len(coverage))).median().max()
        reference = values[:, : train.stop - start : _REFERENCE_STRIDE].ravel()
        drift = math.nan if field == _RETURN_FIELD else compute_ks_distance(values[:, -1], reference)
        rows[field] = coverage.iloc[-1], expected, drift
    return pd.DataFrame(list(rows.values()), list(rows), ["coverage", "expected_coverage", "drift"], float)


def describe_incomplete_fields(inputs: pd.DataFrame, date: str) -> str | None:
    """`inputs` is the result of `measure_inputs` for `date`."""
    incomplete = inputs[inputs["coverage"] < MIN_COVERAGE_RATIO * inputs["expected_coverage"]]
    if incomplete.empty:
        return None
    details = [
        f"${field} for {row['coverage']:.0%} of stocks (expected {row['expected_coverage']:.0%})"
        for field, row in incomplete.iterrows()
    ]
    return f"Fields that the model reads are incomplete on {date}: the data has {format_names(details)}."
