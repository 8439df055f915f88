"""What the analysis of every factor shares: the pool's samples, their returns, their groups and the control factors."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from qlib_film.errors import InputError
from qlib_film.expressions import evaluate_panel
from qlib_film.market.indexing import build_membership_mask, list_members
from qlib_film.market.quotes import Quotes
from qlib_film.market.reader import Pool, QlibDataReader
from qlib_film.market.returns import compute_forward_returns
from qlib_film.parallel import thread_map
from qlib_film.stats.correlation import RankedValues, rank_values
from qlib_film.stats.sampling import compute_stride

ENTRY_DELAY = 1
SIZE_GROUPS = ("small", "middle", "large")
# The regression on the controls runs on at most this many evenly spaced days.
MAX_CONTROL_DAYS = 250
_STOCKS_PER_BLOCK = 128


@dataclass(frozen=True)
class FactorSamples:
    """The (day, stock) pairs on which a pool's member traded, ordered by day. Arrays have one value per sample."""

    reader: QlibDataReader
    pool: Pool
    codes: list[str]
    days: range
    day_starts: np.ndarray
    cells: np.ndarray
    """Each sample's flat index in an array of shape (codes, days)."""
    can_buy: np.ndarray
    """Whether the stock can be bought at the entry day's close."""
    returns: dict[int, RankedValues]
    """By horizon: from the entry day's close. NaN where the horizon ends after the last of `days`."""

    @cached_property
    def dates(self) -> pd.DatetimeIndex:
        return pd.DatetimeIndex(self.reader.days[self.days.start : self.days.stop], name="datetime")

    def evaluate(self, expressions: list[str]) -> list[np.ndarray]:
        panel = evaluate_panel(self.reader, expressions, self.codes, self.days.start, self.days.stop, self.pool)
        return list(thread_map(lambda values: values.take(self.cells), panel))

    def find_earlier_samples(self, lag: int) -> np.ndarray:
        """Return the index of the same stock's sample `lag` days earlier, or -1."""
        indices = np.full((len(self.codes), len(self.days)), -1, np.int32)
        indices.put(self.cells, np.arange(len(self.cells), dtype=np.int32))
        return np.pad(indices, ((0, 0), (lag, 0)), constant_values=-1)[:, : len(self.days)].take(self.cells)


@dataclass(frozen=True)
class Groups:
    names: list[str]
    indices: np.ndarray
    """Per sample, an index into `names`, or -1."""


@dataclass(frozen=True)
class Controls:
    """The control factors on evenly spaced days."""

    names: list[str]
    samples: np.ndarray
    """The indices of the samples on those days."""
    day_starts: np.ndarray
    ranks: np.ndarray
    """Shape (samples, controls): ranks on [-0.5, 0.5], or NaN."""


def load_factor_samples(reader: QlibDataReader, pool_name: str, days: range, horizons: list[int]) -> FactorSamples:
    pool = reader.read_pool(pool_name)
    codes = list_members(pool, days.start, days.stop)
    is_sample = build_membership_mask(pool, codes, days.start, days.stop)
    can_buy = np.zeros_like(is_sample)
    returns = np.empty((len(horizons), *is_sample.shape), np.float32)

    def load_block(first: int) -> None:
        block = slice(first, first + _STOCKS_PER_BLOCK)
        close = reader.read_many(codes[block], "close", days.start, days.stop)
        is_sample[block] &= np.isfinite(close)
        for index, horizon in enumerate(horizons):
            returns[index, block] = compute_forward_returns(close, np.arange(len(days)), horizon, ENTRY_DELAY)
        can_buy[block, :-ENTRY_DELAY] = Quotes(reader, codes[block], days).can_buy[:, ENTRY_DELAY - len(days) :]

    list(thread_map(load_block, range(0, len(codes), _STOCKS_PER_BLOCK)))
    day_indices, stock_indices = np.nonzero(is_sample.T)
    if not len(day_indices):
        first, last = reader.days[[days[0], days[-1]]]
        raise InputError(f"Pool {pool_name} has no traded stock from {first} to {last}. Change the pool or the dates.")
    cells, day_starts = stock_indices * len(days) + day_indices, np.searchsorted(day_indices, np.arange(len(days) + 1))
    ranked_returns = thread_map(lambda values: rank_values(values.take(cells), day_starts), returns)
    by_horizon = dict(zip(horizons, ranked_returns, strict=True))
    return FactorSamples(reader, pool, codes, days, day_starts, cells, can_buy.take(cells), by_horizon)


def load_groups(samples: FactorSamples) -> dict[str, Groups]:
    """Return each day's thirds by float market value as "size", and "industry", where the data has their fields."""
    size, industry = samples.evaluate(["float_size", "$industry"])
    groups = {}
    if np.isfinite(size).any():
        thirds = rank_values(size, samples.day_starts).assign_quantiles(len(SIZE_GROUPS))
        groups["size"] = Groups(list(SIZE_GROUPS), thirds)
    indices, numbers = pd.factorize(industry, sort=True)
    if 0 < len(numbers) <= np.iinfo(np.int16).max:
        known_names = dict(enumerate(samples.reader.manifest.get("industries", ())))
        groups["industry"] = Groups([known_names.get(n, f"{n:g}") for n in numbers], indices.astype(np.int16))
    return groups


def load_controls(samples: FactorSamples, expressions: dict[str, str]) -> Controls:
    columns = np.arange(0, len(samples.days), compute_stride(len(samples.days), MAX_CONTROL_DAYS))
    counts = np.diff(samples.day_starts)[columns]
    selected = np.concatenate([np.arange(*samples.day_starts[column : column + 2]) for column in columns])
    day_starts = np.append(0, counts.cumsum())
    cells = samples.cells[selected] // len(samples.days) * len(columns) + np.repeat(np.arange(len(columns)), counts)
    days = samples.days
    panel = evaluate_panel(
        samples.reader, list(expressions.values()), samples.codes, 0, 0, samples.pool, days=days.start + columns
    )
    ranks = np.empty((len(selected), len(expressions)), np.float32, order="F")
    for index, ranked in enumerate(thread_map(lambda values: rank_values(values.take(cells), day_starts), panel)):
        ranks[:, index] = ranked.compute_centred_ranks()
    return Controls(list(expressions), selected, day_starts, ranks)
