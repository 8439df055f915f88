"""Derive the trading calendar from the bars and, if supplied, the exchange's own."""

import numpy as np
import polars as pl

from qlib_film.data.bar_buffer import DATE_COUNT, BarBuffer
from qlib_film.data.state import HistoryConflict
from qlib_film.errors import InputError
from qlib_film.market.calendar import Calendar, get_next_weekday

# Without the exchange's calendar, a day counts if this share of the securities then listed has a row for it.
OPEN_DAY_QUORUM = 0.25


def get_exchange_days(exchange_calendar: pl.DataFrame | None, *, is_open: bool) -> np.ndarray:
    if exchange_calendar is None:
        return np.array([], "datetime64[D]")
    return exchange_calendar.filter((pl.col("is_trading_day") == 1) == is_open)["calendar_date"].to_numpy()


def build_calendar(
    buffer: BarBuffer, exchange_calendar: pl.DataFrame | None, old_days: np.ndarray, old_code_ids: np.ndarray
) -> Calendar:
    """The days from the first bar to the last on which a stock traded, continuing `old_days` in an append."""
    if not (buffer.last_traded_date or len(old_days)):
        raise InputError("The files hold no traded day of an A share. Add daily bars of stocks such as sh.600000.")
    extents = buffer.get_extents()
    firsts = np.where(np.isin(extents["code"], old_code_ids), 0, extents["first"])
    changes = np.bincount(firsts, minlength=DATE_COUNT) - np.bincount(extents["last"] + 1, minlength=DATE_COUNT)
    dates = np.flatnonzero(buffer.row_counts).astype("datetime64[D]")
    has_quorum = (buffer.row_counts > OPEN_DAY_QUORUM * changes.cumsum())[dates.view(np.int64)]
    open_days = np.setdiff1d(
        dates[has_quorum & np.is_busday(dates)], get_exchange_days(exchange_calendar, is_open=False)
    )
    official_days = get_exchange_days(exchange_calendar, is_open=True)
    last_date = np.datetime64(buffer.last_traded_date, "D")
    if len(old_days):
        if len(unknown := np.setdiff1d(open_days[open_days <= old_days[-1]], old_days)):
            raise HistoryConflict(f"the files have bars on {unknown[0]}, an earlier day that the directory lacks")
        open_days = np.union1d(np.union1d(open_days, old_days), official_days[official_days > old_days[-1]])
        last_date = max(last_date, old_days[-1])
    else:
        open_days = np.union1d(open_days, official_days[official_days >= dates[0]])
    days = open_days[open_days <= last_date]
    if not len(days):
        raise InputError("Every bar falls on a day when the exchange was closed. Check the date column.")
    future = official_days[official_days > last_date]
    return Calendar(days, future if len(future) else get_next_weekday(days))


def make_day_lookup(days: np.ndarray) -> np.ndarray:
    """The calendar index of every date, counted from 1970; -1 for a date outside `days`."""
    lookup = np.full(DATE_COUNT, -1, np.int32)
    lookup[days.view(np.int64)] = np.arange(len(days))
    return lookup
