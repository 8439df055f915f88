"""Qlib's Alpha360 with its usual processors, from a panel of six series."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from pydantic import Field

from qlib_film.errors import InputError
from qlib_film.handlers.base import PanelIndex, PanelOptions, Sampling
from qlib_film.handlers.labels import read_next_day_returns, standardise_returns
from qlib_film.handlers.windowed import LabelledPanel, Rows, WindowedHandler
from qlib_film.parallel import thread_map
from qlib_film.stats.ranks import rank_rows

if TYPE_CHECKING:
    from qlib_film.panel.samples import Samples

SERIES = ("close", "open", "high", "low", "vwap", "volume")
_SAMPLES_PER_BLOCK, _DAYS_PER_BLOCK, _RETURN_CLIP = 2048, 64, 4
# Qlib's constants: a normal distribution's standard deviation per MAD, and the inverse of a uniform rank's.
_MAD_TO_STD, _RANK_TO_UNIT = 1.4826, 3.46


class Alpha360Options(PanelOptions):
    instruments: str | list[str] = "csi300"
    sampling: Sampling = 1
    fit_start_time: Any = None
    fit_end_time: Any = None
    label_price: Literal["open", "close", "vwap"] = "open"
    horizon: int = Field(1, ge=1, le=1000)
    normalise: bool = True
    bar_shapes: bool = False
    learn_return_weight: float = Field(0.0, ge=0, le=1)


class Alpha360Handler(WindowedHandler):
    """The label runs from the next day's `label_price`. Statistics come from the fit dates, and are pickled."""

    options_type = Alpha360Options
    options: Alpha360Options
    statistics: np.ndarray | None = None

    @property
    def label_span(self) -> tuple[int, int]:
        return 1, 1 + self.options.horizon

    def fit_on(self, start: Any, end: Any) -> None:
        if (start, end) != (self.options.fit_start_time, self.options.fit_end_time):
            self.options = self.options.model_copy(update={"fit_start_time": start, "fit_end_time": end})
            self.statistics = None

    @property
    def fit_dates(self) -> tuple[Any, Any]:
        return self.options.fit_start_time, self.options.fit_end_time

    @property
    def required_fields(self) -> list[str]:
        return [name for name in SERIES if name != "vwap"]

    def _check_data(self, index: PanelIndex) -> None:
        if self.options.bar_shapes and not self.options.normalise:
            raise InputError("bar_shapes are normalised inputs. Remove `normalise: false`.")
        fields = [*self.required_fields, self.options.label_price]
        index.reader.require_fields(fields, index.codes, "Alpha360 needs them; convert bars that have them.")

    def _build_panel(self, index: PanelIndex) -> LabelledPanel:
        columns = index.sample_columns
        values = np.empty((*index.is_member.shape, len(SERIES)), np.float32)
        for series, name in enumerate(SERIES):
            values[:, :, series] = index.reader.read_many(index.codes, name, index.start, index.stop)
        label = read_next_day_returns(index, columns, self.options.horizon, self.options.label_price)
        is_member = index.is_member[:, columns]
        learn_label = _normalise_ranks(label, is_member)
        if weight := self.options.learn_return_weight:
            learn_label += weight * (standardise_returns(label, is_member, _RETURN_CLIP) - learn_label)
        return LabelledPanel(index, values, is_member & np.isfinite(values[:, columns, 0]), label, learn_label)

    def _build_unscaled_samples(self, rows: Rows, labels: np.ndarray) -> "Samples":
        import torch

        from qlib_film.panel.samples import Samples, find_day_starts

        return Samples(
            panel=torch.from_numpy(self.panel.values).flatten(0, 1),
            ends=torch.from_numpy(self.panel.get_flat_indices(rows)),
            window=self.options.window,
            context=torch.zeros(len(labels), 0),
            labels=torch.from_numpy(labels),
            day_starts=find_day_starts(rows.day),
            feature_names=[name.upper() for name in SERIES],
        )

    def _fit_statistics(self) -> np.ndarray:
        """Return each column's median and scale, shape (2, steps, 1, series), computed one column at a time."""
        if self.options.fit_end_time is None:
            raise InputError("Alpha360Handler needs fit_end_time, or a PanelDataset with a train segment.")
        panel, window = self.panel, self.options.window
        ends = np.sort(panel.get_flat_indices(self._select_rows(slice(*self.fit_dates), self.DK_I)[0]))
        close = panel.values.reshape(-1, len(SERIES))[ends, 0]
        statistics = np.empty((2, window, 1, len(SERIES)), np.float32)

        def fit_series(series: int) -> None:
            values = panel.values[:, :, series].ravel()
            last = values[ends] + np.float32(1e-12) if SERIES[series] == "volume" else close
            for step in range(window):
                with np.errstate(divide="ignore", invalid="ignore"):
                    column = values.take(ends - (window - 1 - step)) / last
                column = column[~np.isnan(column)]
                median = _compute_median(column)
                deviation = _compute_median(np.abs(column - median))
                statistics[:, step, 0, series] = median, (deviation + 1e-12) * _MAD_TO_STD

        list(thread_map(fit_series, range(len(SERIES))))
        return statistics

    def _build_samples(self, rows: Rows, labels: np.ndarray) -> "Samples":
        import torch

        from qlib_film.panel.scaling import BAR_SHAPES, RobustScaler

        if self.statistics is None:
            self.statistics = self._fit_statistics()
        samples, (median, scale) = self._build_unscaled_samples(rows, labels), torch.tensor(self.statistics)
        names = [*samples.feature_names, *BAR_SHAPES * self.options.bar_shapes]
        return replace(samples, feature_names=names, scaler=RobustScaler(median, scale, self.options.bar_shapes))

    def _build_features(self, rows: Rows, is_raw: bool) -> pd.DataFrame:
        import torch

        from qlib_film.panel.scaling import divide_by_last

        is_raw, window, count = is_raw or not self.options.normalise, self.options.window, len(rows.day)
        samples = (self._build_unscaled_samples if is_raw else self._build_samples)(rows, np.zeros(count, np.float32))
        values = torch.empty(count, len(samples.feature_names), window)
        for first in range(0, count, _SAMPLES_PER_BLOCK):
            block = slice(first, first + _SAMPLES_PER_BLOCK)
            windows = samples.gather_windows(block).transpose(0, 1)
            values[block] = (divide_by_last(windows) if is_raw else windows).permute(1, 2, 0)
        names = [f"{name}{lag}" for name in samples.feature_names for lag in reversed(range(window))]
        return pd.DataFrame(values.flatten(1).numpy(), columns=names, copy=False)


def _compute_median(values: np.ndarray) -> np.float32:
    """Return the median, reordering `values`. One vectorised partition is several times faster than np.median's."""
    if not len(values):
        return np.float32(np.nan)
    middle = len(values) // 2
    values.partition(middle)
    return values[middle] if len(values) % 2 else (values[middle] + values[:middle].max()) / 2


def _normalise_ranks(label: np.ndarray, is_member: np.ndarray) -> np.ndarray:
    """Apply Qlib's CSRankNorm, which ranks from 1/n to 1."""
    normalised = np.empty_like(label)
    for first in range(0, label.shape[1], _DAYS_PER_BLOCK):
        days = slice(first, first + _DAYS_PER_BLOCK)
        values, members = (np.ascontiguousarray(array[:, days].T) for array in (label, is_member))
        counts = np.count_nonzero(members & np.isfinite(values), axis=1)[:, None].clip(1)
        normalised[:, days] = ((rank_rows(values, members) * (counts - 1) + 0.5) / counts * _RANK_TO_UNIT).T
    return np.where(np.isfinite(label), normalised, np.nan)
