"""Infer special treatment (ST) from the 5% price limit, for bars that do not state it."""

import numpy as np

from qlib_film.data.bars import Bars
from qlib_film.market import rules
from qlib_film.market.codes import decode_code, is_chinext, is_star

ST_LIMIT = 0.05
# An ordinary stock may close at its high exactly 5% up, but rarely after this many days within 5%.
MIN_DAYS_WITHIN_LIMIT = 20


def infer_st_status(
    bars: Bars, stated: np.ndarray, preclose: np.ndarray, scale: np.ndarray, states: np.ndarray
) -> np.ndarray:
    """Fill the NaN rows of `stated` from that day and earlier ones, and update `states`.

    A main-board stock is ST from a close at the 5% limit until it trades beyond that limit.
    """
    close, high, low = (bars[name] / scale for name in ("close", "high", "low"))
    ceiling, floor = (rules.round_to_cents(preclose / scale * (1 + side * ST_LIMIT)) for side in (1, -1))
    tolerance = np.where(scale == 1, 0.004, 0.011)
    is_beyond = (high > ceiling + tolerance) | (low < floor - tolerance)
    rows = np.arange(len(bars))
    last_beyond = np.maximum.accumulate(np.where(is_beyond, rows, -1))
    first_rows = bars.repeat(bars.starts)
    carried = rows - first_rows + 1 + bars.repeat(states["days_within_st_limit"])
    days_within_limit = np.where(last_beyond >= first_rows, rows - last_beyond, carried)
    states["days_within_st_limit"] = days_within_limit[bars.ends]

    is_st = stated == 1
    if (is_missing := np.isnan(stated) & ~bars.is_index).any():
        codes = map(decode_code, bars.get_code_ids().tolist())
        has_st_limit = bars.repeat(np.array([not (is_star(code) or is_chinext(code)) for code in codes]))
        has_st_limit &= bars["date"] < rules.ST_LIMIT_WIDENED
        is_at_limit = ((close == high) & (close > ceiling - tolerance)) | ((close == low) & (close < floor + tolerance))
        is_evidence = is_at_limit & ((high == low) | (days_within_limit >= MIN_DAYS_WITHIN_LIMIT))
        is_st |= is_missing & has_st_limit & is_evidence & ~is_beyond
        last_event = np.maximum.accumulate(np.where(~is_missing | is_st | (is_beyond & has_st_limit), rows, -1))
        is_st = np.where(last_event >= first_rows, is_st[last_event], bars.repeat(states["is_st"]))
    states["is_st"] = is_st[bars.ends]
    return np.where(bars.is_index, stated, is_st)
