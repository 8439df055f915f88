"""Convert pools and Qlib indices to arrays of stock and calendar indices."""

import numpy as np
import pandas as pd

from qlib_film.market.calendar import Calendar, get_next_weekday
from qlib_film.market.reader import Pool, QlibDataReader


def get_sample_days(reader: QlibDataReader, sampling: str | int) -> np.ndarray:
    """Return whether each calendar day is sampled; see `Calendar.find_sample_days`."""
    future = reader.future_days if len(reader.future_days) else get_next_weekday(reader.days)
    return Calendar(reader.days, future).find_sample_days(sampling)


def list_members(pool: Pool, start: int, stop: int) -> list[str]:
    """Return the codes that are members on any day from `start` up to `stop`."""
    return [code for code, spans in pool.items() if any(first < stop and last >= start for first, last in spans)]


def build_membership_mask(pool: Pool, codes: list[str], start: int, stop: int) -> np.ndarray:
    """Return shape (codes, days). A code that `pool` lacks is never a member."""
    member = np.zeros((len(codes), stop - start), bool)
    for row, code in zip(member, codes, strict=True):
        for first, last in pool.get(code, ()):
            row[max(first - start, 0) : max(last + 1 - start, 0)] = True
    return member


def locate_index(reader: QlibDataReader, index: pd.MultiIndex) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return a Qlib index's distinct codes, each row's index among them, and each row's calendar index."""
    stocks, codes = pd.factorize(index.get_level_values("instrument"))
    dates = index.get_level_values("datetime").to_numpy().astype("datetime64[D]")
    return list(codes), stocks, np.searchsorted(reader.days, dates)
