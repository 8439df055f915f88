"""The dataset over a panel handler. Its segments set the dates, and are purged of labels that reach into later ones."""

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import pandas as pd
from qlib.data.dataset import DatasetH
from qlib.data.dataset.handler import DataHandlerLP

from qlib_film.console import log_info
from qlib_film.errors import InputError, make_unknown_name_error
from qlib_film.handlers.base import PanelHandler
from qlib_film.market.calendar import get_day_range
from qlib_film.market.reader import QlibDataReader
from qlib_film.qlib_adapter import get_active_reader
from qlib_film.tracking.validation import check_active_task

if TYPE_CHECKING:
    from qlib_film.panel.samples import Samples

_PURGED_SEGMENTS = ("train", "valid")
_LONGEST_HOLIDAY = pd.Timedelta(days=10)


def purge_segment(name: str, days: range, label_reach: int) -> range:
    """Return a segment's days. Training and validation lose those whose label reaches past their end."""
    return range(days.start, days.stop - label_reach) if name in _PURGED_SEGMENTS else days


def _find_extreme_date(function: Any, dates: list[Any]) -> Any:
    """Return the `min` or `max` of `dates`, where None is an open end and so the extreme."""
    return None if any(date is None for date in dates) else function(dates, key=lambda date: pd.Timestamp(str(date)))


class PanelDataset(DatasetH):
    """`prepare` returns Qlib's ordinary frames, and `get_samples` returns windows for our models."""

    handler: PanelHandler

    def __init__(self, handler: dict[str, Any] | PanelHandler, segments: dict[str, Any], **others: Any) -> None:
        for name in others:
            raise make_unknown_name_error("PanelDataset option", name, ["handler", "segments"])
        super().__init__(handler, segments)
        if not isinstance(self.handler, PanelHandler):
            raise InputError(
                f"PanelDataset needs one of qlib_film's handlers, not {type(self.handler).__name__}. "
                "Use Qlib's DatasetH or TSDatasetH with that one."
            )
        reader = get_active_reader()
        self._check_segments(reader)
        # Only a handler built from a config is narrowed, since the caller may use one that it passed in elsewhere.
        self._cover_segments(reader, may_narrow=handler is not self.handler and not any(self.handler.fit_dates))
        self._set_fit_dates(reader)
        check_active_task()
        self._report_segments(reader)

    def _check_segments(self, reader: QlibDataReader) -> None:
        for name, dates in self.segments.items():
            if not isinstance(dates, tuple | list) or len(dates) != 2:
                raise InputError(f"Segment {name} must be [first date, last date], not {dates!r}.")
        names = [name for name in (*_PURGED_SEGMENTS, "test") if name in self.segments]
        ranges = {name: get_day_range(reader.days, *dates) for name, dates in self.segments.items()}
        for earlier, later in pairwise(names):
            if ranges[earlier] and ranges[later] and ranges[earlier].stop > ranges[later].start:
                raise InputError(
                    f"Segment {later} starts on {self.segments[later][0]}, and must start after "
                    f"{self.segments[earlier][1]}, the end of {earlier}."
                )

    def _cover_segments(self, reader: QlibDataReader, may_narrow: bool = False) -> None:
        """Extend the handler's dates over all segments. With `may_narrow`, a date that it lacks is theirs."""
        handler, changes = self.handler, {}
        covered = get_day_range(reader.days, handler.start_time, handler.end_time)
        if not (segments := [dates for dates in self.segments.values() if get_day_range(reader.days, *dates)]):
            return
        start = _find_extreme_date(min, [dates[0] for dates in segments])
        end = _find_extreme_date(max, [dates[1] for dates in segments])
        needed = get_day_range(reader.days, start, end)
        if needed.start < covered.start or (may_narrow and handler.start_time is None):
            changes["start_time"] = start
        if needed.stop > covered.stop or (may_narrow and handler.end_time is None):
            changes["end_time"] = end
        for name, date in changes.items():
            if (previous := getattr(handler, name)) is not None:
                log_info(f"The segments extend the handler's {name} from {previous} to {date or 'that of the data'}.")
        handler.config(**changes)

    def _set_fit_dates(self, reader: QlibDataReader) -> None:
        start, end = self.handler.fit_dates
        if end is None and "train" in self.segments:
            self.handler.fit_on(start or self.segments["train"][0], self.segments["train"][1])
        elif end is not None and "test" in self.segments:
            test_start = get_day_range(reader.days, *self.segments["test"]).start
            if get_day_range(reader.days, None, end).stop > test_start:
                raise InputError(f"fit_end_time {end} lies in the test segment. Omit it to fit on train.")

    def _report_segments(self, reader: QlibDataReader) -> None:
        days = reader.days
        extent = f"the data runs from {days[0]} to {days[-1]}"
        for name, (start, end) in self.segments.items():
            labels = self.prepare(name, "label", DataHandlerLP.DK_L if name == "train" else DataHandlerLP.DK_I)
            if labels.empty:
                raise InputError(
                    f"Segment {name} ({start} to {end}) has no samples: {extent}. "
                    "Change the dates, or convert more history."
                )
            dates = labels.index.unique("datetime")
            starts_late = start is not None and pd.Timestamp(str(start)) < days[0] - _LONGEST_HOLIDAY
            ends_early = end is not None and pd.Timestamp(str(end)) > days[-1]
            clipped = f" (clipped from {start} to {end}: {extent})" if starts_late or ends_early else ""
            log_info(
                f"{name}: {len(labels):,} samples on {len(dates):,} days, {dates[0]:%F} to {dates[-1]:%F}{clipped}"
            )

    def get_segment_dates(self, segment: Any) -> slice:
        """Return the dates of a segment's name, after purging, or of a slice or pair of dates."""
        if not isinstance(segment, str):
            return segment if isinstance(segment, slice) else slice(*segment)
        if segment not in self.segments:
            raise make_unknown_name_error("segment", segment, self.segments)
        # `segments` may have changed since construction, through Qlib's `config`.
        reader = get_active_reader()
        self._cover_segments(reader)
        start, end = self.segments[segment]
        days = purge_segment(segment, get_day_range(reader.days, start, end), self.handler.label_span[1])
        return slice(start, reader.days[days.stop - 1] if days.stop > 0 else reader.days[0] - 1)

    def prepare(
        self, segments: Any, col_set: Any = DataHandlerLP.CS_ALL, data_key: str = DataHandlerLP.DK_I, **kwargs: Any
    ) -> Any:
        if isinstance(segments, list | tuple) and all(name in self.segments for name in segments):
            return [self.prepare(name, col_set, data_key, **kwargs) for name in segments]
        is_name = isinstance(segments, str) and not segments[:1].isdigit() and "level" not in kwargs
        selector = self.get_segment_dates(segments) if is_name else segments
        return self.handler.fetch(selector, col_set=col_set, data_key=data_key, **kwargs)

    def get_samples(self, segment: Any, data_key: str = DataHandlerLP.DK_I) -> "tuple[Samples, pd.MultiIndex]":
        return self.handler.get_samples(self.get_segment_dates(segment), data_key)
