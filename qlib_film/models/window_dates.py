"""The segments of walk-forward windows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from qlib_film.errors import InputError
from qlib_film.market.calendar import get_next_weekday
from qlib_film.market.reader import QlibDataReader

_DAY, _MEAN_MONTH = pd.Timedelta(days=1), pd.Timedelta(days=365.25 / 12)
Segments = dict[str, tuple[pd.Timestamp, pd.Timestamp]]


def parse_segments(segments: dict[str, Any], days: np.ndarray) -> Segments:
    """Convert a dataset's segments to timestamps, clipped to the last of `days`."""
    if not {"train", "test"} <= segments.keys():
        raise InputError(f"Walk-forward fitting needs train and test segments; got {', '.join(segments)}.")
    first, last = pd.Timestamp(days[0]), pd.Timestamp(days[-1])
    parsed = {
        name: (pd.Timestamp(str(start or first)), min(pd.Timestamp(str(end or last)), last))
        for name, (start, end) in segments.items()
    }
    for name, (_, end) in parsed.items():
        if name != "test" and end >= parsed["test"][0]:
            raise InputError(f"Segment test starts on {parsed['test'][0]:%F}; expected a date after {name}'s {end:%F}.")
    return parsed


@dataclass(frozen=True)
class WindowSchedule:
    """Shifts a workflow's segments by whole months. Unless `sliding` is set, the train segment keeps its start.

    With `train_to_start`, a window has no valid segment, and its train segment ends the day before its test segment.
    """

    segments: Segments
    sliding: bool = False
    train_to_start: bool = False

    def shift_segments(self, months: int) -> Segments:
        shift = pd.DateOffset(months=months)
        window = {name: (start + shift, end + _DAY + shift - _DAY) for name, (start, end) in self.segments.items()}
        train_start = (window if self.sliding else self.segments)["train"][0]
        if self.train_to_start:
            return {"train": (train_start, window["test"][0] - _DAY), "test": window["test"]}
        return window | {"train": (train_start, window["train"][1])}

    def list_windows(self, months: int) -> list[Segments]:
        """Return one window for every `months` of the test segment."""
        first, last = self.segments["test"]
        windows: list[Segments] = []
        while (start := first + pd.DateOffset(months=months * len(windows))) <= last:
            end = min(first + pd.DateOffset(months=months * (len(windows) + 1)) - _DAY, last)
            windows.append(self.shift_segments(months * len(windows)) | {"test": (start, end)})
        return windows

    def get_latest_window(self, reader: QlibDataReader, day: int) -> Segments:
        """Return the window, without a test segment, that starts on the trading day after calendar index `day`.

        Between the monthly anniversaries of the test segment's start, the last segment is extended to `day`.
        """
        date, first = pd.Timestamp(reader.days[day]), self.segments["test"][0]
        following = np.concatenate([reader.days[day + 1 : day + 2], reader.future_days, get_next_weekday(reader.days)])
        next_date = pd.Timestamp(following[0])
        months = 12 * (next_date.year - first.year) + next_date.month - first.month
        months -= first + pd.DateOffset(months=months) > next_date
        if months < 0:
            raise InputError(f"Cannot refit through {date:%F}; expected a date from the test segment's {first:%F}.")
        window = self.shift_segments(months)
        if window.pop("test")[0] <= date:
            last_name = max(window, key=lambda name: window[name][1])
            window[last_name] = window[last_name][0], date
        return window


def make_validation_folds(segments: Segments, fold_count: int) -> list[Segments]:
    """Return the train and valid segments, preceded by copies that each end one validation period earlier."""
    if "valid" not in segments or fold_count < 1:
        raise InputError(f"A search needs a valid segment and at least one fold; got {fold_count} folds.")
    start, end = segments["valid"]
    months = max(round((end - start) / _MEAN_MONTH), 1)
    folds = []
    for index in range(fold_count):
        window = WindowSchedule(segments).shift_segments(-months * index)
        train_start, train_end = window["train"]
        if index and train_end + _DAY < train_start + pd.DateOffset(months=months):
            raise InputError(
                f"Segment train has room for {index} validation fold{'s' * (index > 1)} of {months} months, "
                f"not {fold_count}. Use --folds {index}."
            )
        folds.append({name: window[name] for name in ("train", "valid")})
    return folds[::-1]
