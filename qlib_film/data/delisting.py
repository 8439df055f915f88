"""Recognise a delisting period on its first day, from the bars up to that day."""

from collections.abc import Callable

import numpy as np

from qlib_film.market.codes import is_chinext

DELISTING_PERIOD_DAYS = 30
FIRST_PERIOD_DATE = np.datetime64("2013-01-01")
# A delisting decision takes longer than this; an ordinary end of special treatment, less.
MIN_SUSPENSION_DAYS = 7
MAX_FIRST_DAY_RETURN = -0.05
# ChiNext had no ST flag before 2021. Its delistings followed a year's suspension, or closes below one yuan.
CHINEXT_ST_DATE = np.datetime64("2021-01-01")
CHINEXT_SUSPENSION_DAYS, CHINEXT_PENNY_SUSPENSION_DAYS, CHINEXT_PENNY_PRICE = 200, 15, 2.0


def find_delisting_starts(
    code: str,
    days: np.ndarray,
    calendar: np.ndarray,
    close: np.ndarray,
    is_st: np.ndarray,
    get_factor: Callable[[int], float],
) -> list[int]:
    """The rows on which a delisting period starts. All arrays but `calendar` have one row per traded day.

    The stock resumes after a long suspension and falls, either with its ST flag cleared or on ChiNext.
    """
    starts = []
    for row in ((days[1:] - days[:-1] > MIN_SUSPENSION_DAYS).nonzero()[0] + 1).tolist():
        if is_st[row] or close[row] / close[row - 1] - 1 > MAX_FIRST_DAY_RETURN:
            continue
        date, suspension_days = calendar[days[row]], days[row] - days[row - 1] - 1
        is_delisting = is_st[row - 1]
        if is_chinext(code) and date < CHINEXT_ST_DATE and suspension_days >= CHINEXT_PENNY_SUSPENSION_DAYS:
            is_penny_stock = close[row] / get_factor(row) < CHINEXT_PENNY_PRICE
            is_delisting |= is_penny_stock or suspension_days >= CHINEXT_SUSPENSION_DAYS
        if is_delisting and date >= FIRST_PERIOD_DATE:
            starts.append(row)
    return starts
