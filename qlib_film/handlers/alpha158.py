"""Qlib's Alpha158 handler, with its options, rows and processors, computed by the expression engine."""

from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from pydantic import Field
from qlib.contrib.data.handler import check_transform_proc
from qlib.data import D
from qlib.data.dataset.handler import DataHandlerLP
from qlib.data.dataset.loader import QlibDataLoader, StaticDataLoader

from qlib_film.errors import InputError
from qlib_film.expressions import evaluate_rows
from qlib_film.expressions.frames import find_qlib_rows, resolve_instruments
from qlib_film.expressions.libraries.alpha158 import ALPHA158
from qlib_film.handlers.base import FeaturePanel, PanelHandler, PanelIndex, PanelOptions, Sampling
from qlib_film.handlers.labels import count_days_ahead, read_next_day_returns
from qlib_film.handlers.ranking import fill_missing, number_rows_by_day
from qlib_film.market.calendar import get_day_range
from qlib_film.market.indexing import locate_index
from qlib_film.market.reader import Pool, QlibDataReader

if TYPE_CHECKING:
    from qlib_film.panel.samples import Samples

_PROCESSOR_OPTIONS = ("shared_processors", "infer_processors", "learn_processors")
_LEARN_PROCESSORS = [{"class": "DropnaLabel"}, {"class": "CSZScoreNorm", "kwargs": {"fields_group": "label"}}]


class Alpha158Options(PanelOptions):
    instruments: str | list[str] = "csi500"
    window: int = Field(20, ge=1, le=1000)
    sampling: Sampling = 1
    freq: Literal["day"] = "day"
    fit_start_time: Any = None
    fit_end_time: Any = None
    shared_processors: list[Any] = Field(default=[])
    infer_processors: list[Any] = Field(default=[])
    learn_processors: list[Any] = Field(default=_LEARN_PROCESSORS)
    process_type: Literal["append", "independent"] = "append"
    drop_raw: bool = False
    filter_pipe: list[Any] | None = None
    inst_processors: list[Any] | None = Field(None, max_length=0)
    label: list[Any] | None = Field(None, min_length=1)
    label_price: Literal["open", "close", "vwap"] = "close"
    horizon: int = Field(1, ge=1, le=1000)


@dataclass(frozen=True)
class FramePanel(FeaturePanel):
    """`values` is (rows, features and labels), before any processor."""

    row_index: pd.MultiIndex
    columns: pd.MultiIndex


class Alpha158Handler(PanelHandler):
    """It works with Qlib's datasets and with PanelDataset. The processors are pickled with their statistics."""

    options_type = Alpha158Options
    options: Alpha158Options
    is_fitted = False
    _processed: DataHandlerLP | None = None

    def _get_label_config(self) -> tuple[list[str], list[str]]:
        """Return the expressions and names of `label`, which has the forms that Qlib's loader accepts."""
        label = self.options.label or []
        return (label, label) if all(isinstance(item, str) for item in label) else (list(label[0]), list(label[1]))

    @property
    def label_span(self) -> tuple[int, int]:
        if self.options.label is None:
            return 1, 1 + self.options.horizon
        reach = max(count_days_ahead(self._get_label_config()[0]), 1)
        return min(reach - 1, 1), reach

    @property
    def required_fields(self) -> list[str]:
        return ["open", "high", "low", "close", "volume"]

    @property
    def fit_dates(self) -> tuple[Any, Any]:
        return self.options.fit_start_time, self.options.fit_end_time

    def fit_on(self, start: Any, end: Any) -> None:
        if (start, end) != self.fit_dates:
            self.options = self.options.model_copy(update={"fit_start_time": start, "fit_end_time": end})
            self.is_fitted, self._processed = False, None
            self.shared_processors, self.infer_processors, self.learn_processors = [], [], []

    def config(self, processor_kwargs: dict[str, Any] | None = None, **kwargs: Any) -> None:
        dates = dict(zip(("fit_start_time", "fit_end_time"), self.fit_dates, strict=True))
        changes = (processor_kwargs or {}) | kwargs
        self.fit_on(*(changes.get(name, date) for name, date in dates.items()))
        super().config(**kwargs)
        self.is_fitted &= not any(name in kwargs for name in _PROCESSOR_OPTIONS)
        self._processed = None if self._panel is None else self._processed

    def setup_data(self, init_type: str = DataHandlerLP.IT_FIT_SEQ, **_: Any) -> None:
        self.is_fitted, self._processed = self.is_fitted and init_type == self.IT_LS, None
        super().setup_data()

    def _read_pool(self, reader: QlibDataReader) -> Pool:
        if not (self.options.filter_pipe and isinstance(self.instruments, str)):
            return super()._read_pool(reader)
        instruments = D.instruments(self.instruments, self.options.filter_pipe)
        return dict(sorted(resolve_instruments(reader, instruments, self.start_time, self.end_time).items()))

    def _check_data(self, index: PanelIndex) -> None:
        fields = [*self.required_fields, self.options.label_price]
        index.reader.require_fields(fields, index.codes, "Alpha158 needs them; convert bars that have them.")

    def _build_panel(self, index: PanelIndex) -> FramePanel:
        reader, columns = index.reader, np.arange(max(-index.start, 0), index.stop - index.start)
        days, dates = columns + index.start, index.get_dates(columns)
        has_row = find_qlib_rows(reader, index.pool, index.codes, days[0], index.stop)
        row_indices, day_starts = number_rows_by_day(has_row)
        row_index = pd.MultiIndex([dates, index.codes], np.nonzero(has_row.T), names=["datetime", "instrument"])
        expressions, label_names = self._get_label_config() if self.options.label else ([], ["LABEL0"])
        values = np.empty((day_starts[-1], len(ALPHA158) + len(label_names)), np.float32)
        evaluate_rows(reader, list(ALPHA158), index.codes, days, index.pool, row_indices, values)
        if expressions:
            # A label looks ahead, which only Qlib's evaluator allows.
            labels = QlibDataLoader(expressions).load(index.codes, dates[0], dates[-1])
            values[:, len(ALPHA158) :] = labels.reindex(row_index)
        else:
            returns = read_next_day_returns(index, columns, self.options.horizon, self.options.label_price)
            values[:, -1] = returns.T[has_row.T]
        names = [*(("feature", name) for name in ALPHA158), *(("label", name) for name in label_names)]
        return FramePanel(index, values, row_index, pd.MultiIndex.from_tuples(names))

    def _get_processed(self) -> DataHandlerLP:
        """Return a plain Qlib handler that has applied the processors to our dates and the first window's days."""
        panel = self.panel
        if self._processed is None:
            calendar = panel.index.reader.days
            days = get_day_range(calendar, self.start_time, self.end_time)
            frame = pd.DataFrame(panel.values, panel.row_index, panel.columns, copy=False)
            first, last = pd.DatetimeIndex(calendar[[max(days.start - self.options.window + 1, 0), days.stop - 1]])
            handler = DataHandlerLP(
                data_loader=StaticDataLoader(frame.loc[first:last]),
                process_type=self.options.process_type,
                init_data=False,
                **{name: self._get_processors(name) for name in _PROCESSOR_OPTIONS},
            )
            handler.setup_data(init_type=self.IT_LS if self.is_fitted else self.IT_FIT_SEQ)
            for name in _PROCESSOR_OPTIONS:
                setattr(self, name, getattr(handler, name))
            self.is_fitted, self._processed = True, handler
        return self._processed

    def _get_processors(self, option: str) -> list[Any]:
        if self.is_fitted:
            return getattr(self, option)
        try:
            return check_transform_proc(deepcopy(getattr(self.options, option)), *self.fit_dates)
        except AssertionError:
            raise InputError(
                f"Alpha158Handler's {option} need fit_start_time and fit_end_time, or a PanelDataset with a train "
                "segment."
            ) from None

    def _build_frame(self, dates: slice, data_key: str, has_features: bool) -> pd.DataFrame:
        index = self.panel.index
        selected = index.get_dates(index.sample_columns[self._select_days(dates, data_key)])
        col_set = self.CS_RAW if has_features else ["label"]
        frame = self._get_processed().fetch(col_set=col_set, data_key=data_key)
        frame = frame.loc[selected[0] : selected[-1]] if len(selected) else frame.iloc[:0]
        is_sampled = frame.index.get_level_values("datetime").isin(selected)
        frame = frame if is_sampled.all() else frame[is_sampled]
        return frame.set_axis(frame.index.remove_unused_levels())

    def get_samples(self, dates: slice, data_key: str = DataHandlerLP.DK_I) -> "tuple[Samples, pd.MultiIndex]":
        """A missing value is 0, and so is a window's day on which the stock has no row."""
        import torch

        from qlib_film.panel.samples import Samples, find_day_starts

        index, window = self.panel.index, self.options.window
        labels = self._build_frame(dates, data_key, has_features=False).iloc[:, 0]
        labels = labels[np.isfinite(labels)] if data_key == self.DK_L else labels

        def get_flat_indices(rows: pd.MultiIndex) -> np.ndarray:
            codes, stocks, days = locate_index(index.reader, rows)
            return pd.Index(index.codes).get_indexer(codes)[stocks] * index.is_member.shape[1] + days - index.start

        ends = get_flat_indices(labels.index)
        days = ends % index.is_member.shape[1] + index.start
        edges = index.reader.days[[max(days[0] - window + 1, 0), days[-1]] if len(days) else [-1, 0]]
        features = self._get_processed().fetch(slice(*pd.DatetimeIndex(edges)), col_set="feature")
        values = np.zeros((len(features) + 1, features.shape[1]), np.float32)
        values[1:] = fill_missing(features.to_numpy(np.float32))
        row_map = np.zeros(index.is_member.size, np.int64)
        row_map[get_flat_indices(features.index)] = np.arange(1, len(values))
        return Samples(
            panel=torch.from_numpy(values),
            ends=torch.from_numpy(ends),
            window=window,
            context=torch.zeros(len(ends), 0),
            labels=torch.tensor(labels.to_numpy(np.float32)),
            day_starts=find_day_starts(days),
            feature_names=list(features.columns),
            row_map=torch.from_numpy(row_map),
        ), labels.index
