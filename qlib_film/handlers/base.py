"""What all panel handlers share: options, the panel's stocks and days, and the interface of a Qlib handler."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import pandas as pd
from pydantic import Field, PositiveInt
from qlib.data.dataset.handler import DataHandlerLP
from qlib.data.dataset.utils import fetch_df_by_col, fetch_df_by_index
from qlib.utils.serial import Serializable

from qlib_film.errors import InputError, make_unknown_name_error
from qlib_film.expressions import check_expressions, is_category
from qlib_film.handlers.ranking import evaluate_ranked
from qlib_film.market.calendar import TRADING_DAYS_PER_YEAR, get_day_range
from qlib_film.market.indexing import build_membership_mask, get_sample_days, list_members
from qlib_film.market.reader import Pool, QlibDataReader
from qlib_film.options import Options
from qlib_film.qlib_adapter import get_active_reader

if TYPE_CHECKING:
    from qlib_film.panel.samples import Samples

Sampling = Literal["month_end", "week_end"] | PositiveInt

_SIGNALS_PER_YEAR = {"month_end": 12.0, "week_end": 52.0}
# These options do not change the panel's value on any day.
_DATE_OPTIONS = ("start_time", "end_time", "fit_start_time", "fit_end_time")


class PanelOptions(Options):
    instruments: str | list[str] = "csi_all"
    start_time: Any = None
    end_time: Any = None
    window: int = Field(60, ge=1, le=1000)
    sampling: Sampling = "month_end"
    learn_sampling: Sampling | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Give each option that an earlier release did not store its default."""
        defaults = {name: field.get_default() for name, field in type(self).model_fields.items()}
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})


@dataclass(frozen=True)
class PanelIndex:
    """The stocks and days of a panel. Column 0 is calendar index `start`, which may precede the calendar.

    `is_member` is (stocks, columns). `is_sampled` gives, by Qlib data key, whether each column is a sample day.
    """

    reader: QlibDataReader
    pool: Pool
    codes: list[str]
    start: int
    is_member: np.ndarray
    is_sampled: dict[str, np.ndarray]

    @property
    def stop(self) -> int:
        return self.start + self.is_member.shape[1]

    @property
    def sample_columns(self) -> np.ndarray:
        return np.flatnonzero(self.is_sampled["infer"] | self.is_sampled["learn"])

    def get_dates(self, columns: np.ndarray) -> pd.DatetimeIndex:
        return pd.DatetimeIndex(self.reader.days[columns + self.start].astype("datetime64[ns]"))


@dataclass(frozen=True)
class FeaturePanel:
    """What a handler computes from the data. It is never modified, so handlers may share it."""

    index: PanelIndex
    values: np.ndarray


class PanelHandler(DataHandlerLP):
    """A Qlib handler that builds a panel on first use and makes frames on request. The panel is not pickled."""

    options_type: ClassVar[type[PanelOptions]]
    _panel: Any = None

    def __init__(self, **options: Any) -> None:
        Serializable.__init__(self)
        self.options: Any = self.options_type.parse(type(self).__name__, options)
        self.fetch_orig, self.drop_raw = True, False
        self.infer_processors, self.learn_processors, self.shared_processors = [], [], []  # type: ignore[var-annotated]

    instruments = property(lambda self: self.options.instruments)
    start_time = property(lambda self: self.options.start_time)
    end_time = property(lambda self: self.options.end_time)
    # Qlib's inherited methods read whole frames from these attributes.
    _data = property(lambda self: self.fetch(col_set=self.CS_RAW, data_key=self.DK_R))
    _infer = property(lambda self: self.fetch(col_set=self.CS_RAW, data_key=self.DK_I))
    _learn = property(lambda self: self.fetch(col_set=self.CS_RAW, data_key=self.DK_L))

    @property
    @abstractmethod
    def label_span(self) -> tuple[int, int]:
        """The days after the signal on which the label's return starts and ends."""

    @property
    @abstractmethod
    def required_fields(self) -> list[str]:
        """The fields that the features read from the pool's stocks. The data must have them."""

    @abstractmethod
    def _check_data(self, index: PanelIndex) -> None:
        """Raise InputError if the options are inconsistent or the data lacks a field."""

    @abstractmethod
    def _build_panel(self, index: PanelIndex) -> FeaturePanel: ...

    @abstractmethod
    def _build_frame(self, dates: slice, data_key: str, has_features: bool) -> pd.DataFrame:
        """Return the samples within `dates`, with the column groups `feature`, if requested, and `label`."""

    @abstractmethod
    def get_samples(self, dates: slice, data_key: str = DataHandlerLP.DK_I) -> "tuple[Samples, pd.MultiIndex]":
        """Return windows for our models, in the order of the frame that `fetch` returns."""

    @property
    def fit_dates(self) -> tuple[Any, Any]:
        """The first and last day of the samples that the handler's statistics, if it has any, are fitted on."""
        return None, None

    def fit_on(self, start: Any, end: Any) -> None:
        """Set the dates for fitting statistics."""

    @property
    def signals_per_year(self) -> float:
        sampling = self.options.sampling
        return TRADING_DAYS_PER_YEAR / sampling if isinstance(sampling, int) else _SIGNALS_PER_YEAR[sampling]

    def config(self, **kwargs: Any) -> None:
        changes = {name: kwargs.pop(name) for name in list(kwargs) if name in self.options_type.model_fields}
        if changes:
            self.options = self.options_type.parse(type(self).__name__, dict(self.options) | changes)
            self._panel = None
        Serializable.config(self, **kwargs)

    def setup_data(self, init_type: str = DataHandlerLP.IT_FIT_SEQ, **_: Any) -> None:
        self._panel = None
        self._panel = self._build_panel(self.check())

    def check(self) -> PanelIndex:
        """Raise InputError if the data lacks the pool, the dates or a field."""
        index = self._build_index(get_active_reader())
        self._check_data(index)
        return index

    @property
    def panel(self) -> Any:
        if self._panel is None:
            self.setup_data(self.IT_LS)
        return self._panel

    def share_panel(self, source: Any, reader: QlibDataReader) -> None:
        """Use the panel of `source` if it is built from `reader` with equal options, and covers our dates."""
        if type(source) is not type(self) or source._panel is None or source._panel.index.reader != reader:
            return
        index, days = source._panel.index, get_day_range(reader.days, self.start_time, self.end_time)
        is_equal = all(name in _DATE_OPTIONS or value == getattr(source.options, name) for name, value in self.options)
        if is_equal and index.start + self.options.window - 1 <= days.start and days.stop <= index.stop:
            self._panel = source._panel

    def _read_pool(self, reader: QlibDataReader) -> Pool:
        if isinstance(self.instruments, str):
            return reader.read_pool(self.instruments)
        listed = reader.read_pool("all")
        for code in self.instruments:
            if code not in listed:
                raise make_unknown_name_error("stock", code, listed)
        return {code: listed[code] for code in sorted(self.instruments)}

    def _build_index(self, reader: QlibDataReader) -> PanelIndex:
        options = self.options
        days = get_day_range(reader.days, options.start_time, options.end_time)
        pool, start = self._read_pool(reader), days.start - options.window + 1
        codes = list_members(pool, start, days.stop)
        if not days or not codes:
            raise InputError(
                f"Pool {options.instruments} has no stock from {options.start_time} to {options.end_time}; the data in "
                f"{reader.root} runs from {reader.days[0]} to {reader.days[-1]}. Change the handler's dates or pool."
            )
        samplings = {"raw": options.sampling, "infer": options.sampling}
        is_sampled = {
            key: np.pad(get_sample_days(reader, sampling)[days.start : days.stop], (options.window - 1, 0))
            for key, sampling in (samplings | {"learn": options.learn_sampling or options.sampling}).items()
        }
        return PanelIndex(reader, pool, codes, start, build_membership_mask(pool, codes, start, days.stop), is_sampled)

    def _select_days(self, dates: slice, data_key: str) -> np.ndarray:
        """Return the indices in `sample_columns` of the sample days within `dates` and the handler's own dates."""
        index = self.panel.index
        columns = index.sample_columns
        sample_dates = index.get_dates(columns)
        ranges = [get_day_range(sample_dates, dates.start, dates.stop)]
        ranges.append(get_day_range(sample_dates, self.start_time, self.end_time))
        days = np.arange(max(item.start for item in ranges), min(item.stop for item in ranges))
        return days[index.is_sampled[data_key][columns[days]]]

    def fetch(
        self,
        selector: Any = slice(None, None),
        level: str | int | None = "datetime",
        col_set: str | list[str] = DataHandlerLP.CS_ALL,
        data_key: str = DataHandlerLP.DK_I,
        squeeze: bool = False,
        proc_func: Callable[..., pd.DataFrame] | None = None,
    ) -> pd.DataFrame:
        dates = slice(None)
        if level is not None and isinstance(selector, tuple | list) and len(selector) == 2:
            selector = slice(*selector)
        if level in ("datetime", 0) and isinstance(selector, slice):
            dates, selector = selector, slice(None)
        elif level in ("datetime", 0) and isinstance(selector, pd.Timestamp):
            dates = slice(selector, selector)
        frame = self._build_frame(dates, data_key, col_set not in ("label", ["label"]) or proc_func is not None)
        frame = fetch_df_by_index(frame, selector, level)
        frame = fetch_df_by_col(proc_func(frame.copy()) if proc_func else frame, col_set)
        if squeeze and isinstance(selector, str | pd.Timestamp):
            return frame.squeeze().reset_index(level=level, drop=True)
        return frame.squeeze() if squeeze else frame

    def get_cols(self, col_set: str | list[str] = DataHandlerLP.CS_ALL, data_key: str = DataHandlerLP.DK_I) -> list:
        return self.fetch(slice("1900-01-01", "1900-01-01"), col_set=col_set).columns.to_list()

    def _list_computed_exposures(self, names: list[str]) -> list[str]:
        columns = self.get_cols("feature")
        return [name for name in names if name not in columns]

    def check_exposures(self, names: list[str]) -> None:
        """Raise InputError unless `compute_exposures` accepts `names`."""
        expressions, index = {name: name for name in self._list_computed_exposures(names)}, self.panel.index
        check_expressions(index.reader, expressions, index.codes, "Correct the names to neutralise.")

    def compute_exposures(self, index: pd.MultiIndex, names: list[str]) -> tuple[pd.DataFrame, pd.Series | None]:
        """Return regressors for neutralising the scores of `index`, and their industries if `names` has `industry`.

        A name is one of the handler's features, as models receive it, or any expression, which is ranked by day.
        """
        computed, frames = self._list_computed_exposures(names), []
        if computed:
            frames.append(evaluate_ranked(self.panel.index.reader, computed, index, self.panel.index.pool))
        if columns := [name for name in names if name not in computed]:
            dates = index.get_level_values("datetime")
            frames.append(self.fetch(slice(dates.min(), dates.max()), col_set="feature")[columns].reindex(index))
        exposures = pd.concat(frames, axis=1) if frames else pd.DataFrame(index=index)
        categories = [name for name in names if self._is_category(name, name in computed)]
        return exposures.drop(columns=categories), exposures[categories[0]] if categories else None

    def _is_category(self, name: str, is_expression: bool) -> bool:
        return is_expression and is_category(name)
