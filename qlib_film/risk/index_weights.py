"""Index weights at each day's close: official where the data has them, otherwise estimated from past data."""

from functools import lru_cache

import numpy as np
import pandas as pd

from qlib_film.data import pools
from qlib_film.errors import InputError
from qlib_film.market.codes import is_index
from qlib_film.market.indexing import build_membership_mask
from qlib_film.market.reader import QlibDataReader
from qlib_film.market.returns import forward_fill
from qlib_film.risk.blas import limit_blas_threads
from qlib_film.risk.dividends import compute_dividend_yields, get_min_bonus_ratio
from qlib_film.risk.free_float import FilterSettings, MemberHistory, estimate_weights

PRICE_INDICES = {
    "sse50": "SH000016",
    "csi100": "SH000903",
    "csi300": "SH000300",
    "csi500": "SH000905",
    "csi800": "SH000906",
    "csi1000": "SH000852",
}
EQUAL_WEIGHT_BENCHMARK = pools.BENCHMARK
# Weights are computed in segments at fixed calendar indices, so that no value depends on the range requested.
SEGMENT_DAYS, WARMUP_DAYS = 500, 500
VOLUME_WINDOW = 240
# The filter starts once its prior has this many days of volume and volatility.
PRIOR_HISTORY_DAYS = 20
# Without turnover, float value is taken as proportional to traded value over this power of volatility.
VOLATILITY_EXPONENT = 1.5
# The filter's cost a day is quadratic in the member count.
MAX_FILTERED_MEMBERS = 1200
MAX_SNAPSHOT_AGE = 130
# Smaller changes in float shares are rounding errors of `turn`.
MIN_FLOAT_CHANGE = 0.02


def _compute_trailing_mean(values: np.ndarray) -> np.ndarray:
    """Return the mean of the finite values in each trailing window of VOLUME_WINDOW days, forward-filled."""
    is_known = np.isfinite(values)
    sums, counts = np.where(is_known, values, 0).cumsum(axis=1), is_known.cumsum(axis=1, dtype=np.int16)
    for totals in (sums, counts):
        totals[:, VOLUME_WINDOW:] -= totals[:, :-VOLUME_WINDOW]
    return forward_fill(np.where(counts > 0, sums / counts, np.nan))


def _compute_member_mean(values: np.ndarray, is_member: np.ndarray) -> np.ndarray:
    """Return each day's mean of the members' finite values, or 0 if there are none."""
    is_known = is_member & np.isfinite(values)
    return np.where(is_known, values, 0).sum(axis=0) / np.maximum(is_known.sum(axis=0), 1)


def _compute_changes(values: np.ndarray) -> np.ndarray:
    """Return the daily changes of forward-filled `values`; 0 up to each row's first value."""
    changes = np.zeros_like(values)
    np.subtract(values[:, 1:], values[:, :-1], out=changes[:, 1:], where=~np.isnan(values[:, :-1]))
    return changes


@np.errstate(divide="ignore", invalid="ignore")
def read_member_history(
    reader: QlibDataReader, codes: list[str], is_member: np.ndarray, start: int, stop: int
) -> MemberHistory:
    """Read prices and size estimates. `is_member` has shape (codes, days); a member without a price yet is excluded."""

    def read_positive(field: str) -> np.ndarray:
        values = reader.read_many(codes, field, start, stop).astype(np.float64)
        return np.where(values > 0, values, np.nan)

    close, volume = read_positive("close"), read_positive("volume")
    log_close = forward_fill(np.log(close))
    is_member = is_member & np.isfinite(log_close)
    adjustments = _compute_changes(forward_fill(np.log(read_positive("factor"))))
    events = adjustments.nonzero()
    adjustments[events] = np.log1p(-compute_dividend_yields(np.exp(adjustments[events]), get_min_bonus_ratio(reader)))
    log_price = log_close + adjustments.cumsum(axis=1)
    price_return = np.expm1(_compute_changes(log_price))

    def fill_missing(values: np.ndarray, substitute: np.ndarray | float = 0.0) -> np.ndarray:
        if not (np.isnan(values) & is_member).any():
            return values
        return np.where(np.isnan(values), substitute + _compute_member_mean(values - substitute, is_member), values)

    log_traded_value = fill_missing(log_close + np.log(_compute_trailing_mean(volume)))
    squared_returns = np.where(np.isnan(close), np.nan, price_return**2)
    log_volatility = fill_missing(0.5 * np.log(_compute_trailing_mean(squared_returns).clip(0.008**2, 0.05**2)))
    log_float_value = log_close + forward_fill(np.log(volume / read_positive("turn")))
    prior = fill_missing(log_float_value, log_traded_value - VOLATILITY_EXPONENT * log_volatility)
    float_change = _compute_changes(log_float_value - log_price)
    float_change[np.abs(float_change) < MIN_FLOAT_CHANGE] = 0
    predictors = np.stack([prior, log_traded_value, log_volatility]).T
    return MemberHistory(is_member.T, log_price.T, price_return.T, prior.T, predictors, float_change.T)


class IndexWeights:
    """The weights of one pool. A day is a calendar index, and its weights use no later data."""

    def __init__(self, reader: QlibDataReader, pool: str, benchmark: str | None, use_official: bool) -> None:
        self._reader, self._pool_name, self._pool = reader, pool, reader.read_pool(pool)
        self.codes = sorted(code for code in self._pool if not is_index(code))
        self.benchmark = benchmark
        use_official = use_official and self.benchmark != EQUAL_WEIGHT_BENCHMARK
        self._snapshots = reader.read_index_weights(pool) if use_official else None
        self._segments: dict[int, np.ndarray] = {}

    @property
    def is_official(self) -> bool:
        """Whether the data directory holds official snapshots of this pool."""
        return self._snapshots is not None

    def get_weights(self, day: int) -> pd.Series:
        """Return the members' weights at the close of `day`, by code. They sum to 1."""
        weights = pd.Series(self.get_weight_matrix(day, day + 1)[:, 0], self.codes, name="weight")
        if not weights.any():
            raise InputError(f"The pool {self._pool_name!r} has no members with prices on {self._reader.days[day]}.")
        return weights[weights > 0]

    def get_weight_matrix(self, start: int, stop: int) -> np.ndarray:
        """Return the weights at each close, shape (self.codes, days). A day without members has only zeros."""
        if not 0 <= start < stop <= len(self._reader.days):
            raise InputError(f"Days {start} to {stop} are outside the calendar of {len(self._reader.days)} days.")
        parts = []
        for segment in range(start // SEGMENT_DAYS, (stop - 1) // SEGMENT_DAYS + 1):
            first = segment * SEGMENT_DAYS
            if segment not in self._segments:
                self._segments[segment] = self._compute_weights(
                    first, min(first + SEGMENT_DAYS, len(self._reader.days))
                )
            parts.append(self._segments[segment][:, max(start - first, 0) : stop - first])
        return np.concatenate(parts, axis=1)

    def _compute_weights(self, first: int, stop: int) -> np.ndarray:
        is_filtered = self.benchmark not in (None, EQUAL_WEIGHT_BENCHMARK)
        start = max(first - (WARMUP_DAYS if is_filtered else VOLUME_WINDOW), 0)
        is_member = build_membership_mask(self._pool, self.codes, start, stop)
        rows = np.flatnonzero(is_member.any(axis=1))
        codes, is_member = [self.codes[row] for row in rows], is_member[rows]
        weights = np.zeros((len(self.codes), stop - first))
        if not codes:
            return weights
        if self.benchmark == EQUAL_WEIGHT_BENCHMARK:
            values = self._compute_equal_weight_values(codes, is_member, start, stop)
        else:
            history = read_member_history(self._reader, codes, is_member, start, stop)
            with limit_blas_threads():
                values = estimate_weights(history, self._read_index_returns(is_member, start, stop), FilterSettings())
            values = self._apply_snapshots(values, history.log_price, codes, start).T
        values = np.ascontiguousarray(values[:, first - start :])
        weights[rows] = np.divide(values, values.sum(axis=0), out=np.zeros_like(values), where=values > 0)
        return weights

    def _read_index_returns(self, is_member: np.ndarray, start: int, stop: int) -> np.ndarray:
        """Return NaN on the days that the filter must skip."""
        if self.benchmark is None:
            return np.full(stop - start, np.nan)
        close = self._reader.read(self.benchmark, "close", start, stop).astype(np.float64)
        returns = np.expm1(np.diff(np.log(np.where(close > 0, close, np.nan)), prepend=np.nan))
        returns[:PRIOR_HISTORY_DAYS] = np.nan
        return np.where(is_member.sum(axis=0) <= MAX_FILTERED_MEMBERS, returns, np.nan)

    def _compute_equal_weight_values(
        self, codes: list[str], is_member: np.ndarray, start: int, stop: int
    ) -> np.ndarray:
        """Return the value of one unit invested in each member that traded on the previous month's last day."""
        close = self._reader.read_many(codes, "close", start, stop).astype(np.float64)
        months = self._reader.days[start:stop].astype("datetime64[M]")
        month_ends = np.maximum(np.searchsorted(months, months) - 1, 0)
        return np.nan_to_num(is_member[:, month_ends] * forward_fill(close) / close[:, month_ends])

    def _apply_snapshots(
        self, estimates: np.ndarray, log_price: np.ndarray, codes: list[str], start: int
    ) -> np.ndarray:
        """Replace `estimates`, shape (days, codes), with the latest official weights drifted with prices.

        A member that the snapshot lacks keeps its estimated weight, and the others share the remainder.
        """
        if self._snapshots is None:
            return estimates
        dates = self._snapshots.index.to_numpy().astype("datetime64[D]")
        price_days = np.searchsorted(self._reader.days, dates, side="right") - 1 - start
        first_days = np.searchsorted(self._reader.days, dates) - start
        stops = np.minimum(np.append(first_days[1:], len(estimates)), first_days + MAX_SNAPSHOT_AGE)
        official = self._snapshots.reindex(columns=codes).to_numpy(np.float64)
        for snapshot, price_day, first, stop in zip(official, price_days, first_days, stops, strict=True):
            if price_day < 0 or first >= len(estimates):
                continue
            block = estimates[first:stop]
            drifted = snapshot * np.exp(log_price[first:stop] - log_price[price_day])
            is_known = (drifted > 0) & (block > 0)
            for row, values, known in zip(block, drifted, is_known, strict=True):
                if known.any():
                    row[known] = values[known] * (row[known].sum() / values[known].sum())
        return estimates


def load_index_weights(
    reader: QlibDataReader, pool: str, benchmark: str | None = None, *, use_official: bool = True
) -> IndexWeights:
    """Return the weights of `pool`.

    `benchmark` is the code of the pool's price index, whose past returns refine the estimate; the CSI and SSE pools
    have a default. `use_official=False` ignores official snapshots.
    """
    benchmark = benchmark.upper() if benchmark else PRICE_INDICES.get(pool.lower())
    return _make_shared_weights(id(reader), reader, pool, benchmark, use_official)


@lru_cache(maxsize=4)
def _make_shared_weights(
    _reader_id: int, reader: QlibDataReader, pool: str, benchmark: str | None, use_official: bool
) -> IndexWeights:
    """Keyed by the reader's identity, since readers compare equal across a user's edit of a pool or series."""
    return IndexWeights(reader, pool, benchmark, use_official)
