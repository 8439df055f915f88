"""Qlib's trade calendar on explicit dates, so that planning and backtests need no global data provider."""

from typing import Any

import numpy as np
import pandas as pd
from qlib.backtest.utils import TradeCalendarManager

_ONE_SECOND = pd.Timedelta(seconds=1)


class ExplicitCalendar(TradeCalendarManager):
    """Steps through `days`, which are indices in `dates`. `dates` continues after the last of them."""

    def __init__(self, dates: np.ndarray, days: range) -> None:
        timestamps = pd.DatetimeIndex(dates.astype("datetime64[ns]"))
        self._step_starts, self._step_ends = list(timestamps), list(timestamps[1:] - _ONE_SECOND)
        self.freq, self.level_infra = "day", None
        self.start_index, self.end_index, self.trade_len, self.trade_step = days.start, days.stop - 1, len(days), 0
        self.start_time, self.end_time = timestamps[days.start], timestamps[days.stop - 1]

    def reset(self, freq: str, start_time: Any = None, end_time: Any = None) -> None:
        self.trade_step = 0

    def get_step_time(self, trade_step: int | None = None, shift: int = 0) -> tuple[pd.Timestamp, pd.Timestamp]:
        day = self.start_index + (self.trade_step if trade_step is None else trade_step) - shift
        return self._step_starts[day], self._step_ends[day]
