"""Daily cross-sectional ranks, quantiles and correlations.

Arrays hold one value per sample, ordered by day. `day_starts` holds the index of each day's first sample, followed by
the sample count. `groups` holds an integer per sample; -1 excludes the sample.
"""

from dataclasses import dataclass
from itertools import pairwise

import numba
import numpy as np


def _sort_within_days(values: np.ndarray, day_starts: np.ndarray) -> np.ndarray:
    """Return each day's argsort, relative to the day's first sample, with non-finite values last."""
    order = np.empty(len(values), np.uint32)
    if values.dtype == np.float32:
        # NumPy sorts 64-bit integers more than twice as fast as it argsorts floats.
        keys = _pack_sort_keys(values, values.view(np.int32), day_starts)
        for start, stop in pairwise(day_starts.tolist()):
            keys[start:stop].sort()
        np.copyto(order, keys, "unsafe")
        return order
    # NaN disables NumPy's SIMD argsort.
    keys = np.where(np.isfinite(values), values, np.inf)
    for start, stop in pairwise(day_starts.tolist()):
        order[start:stop] = keys[start:stop].argsort()
    return order


@numba.njit(cache=True, nogil=True)
def _pack_sort_keys(values: np.ndarray, bits: np.ndarray, day_starts: np.ndarray) -> np.ndarray:
    """Return integers whose high 32 bits order like `values`, and whose low 32 bits are the index within the day."""
    keys = np.empty(len(values), np.int64)
    for day in range(len(day_starts) - 1):
        for sample in range(day_starts[day], day_starts[day + 1]):
            ordered_bits = bits[sample] ^ ((bits[sample] >> 31) & 0x7FFFFFFF)
            keys[sample] = (ordered_bits if np.isfinite(values[sample]) else 0x7FFFFFFF) << 32 | sample - day_starts[
                day
            ]
    return keys


@numba.njit(cache=True, nogil=True)
def _rank_within_days(values: np.ndarray, order: np.ndarray, day_starts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return ranks from 1 within each day and group, ties averaged; NaN where excluded. `order` sorts each day."""
    ranks = np.full(len(values), np.nan, np.float32)
    counts = np.zeros(groups.max() + 1 if len(groups) else 0, np.int32)
    for day in range(len(day_starts) - 1):
        start, stop = day_starts[day], day_starts[day + 1]
        day_values, day_order = values[start:stop], order[start:stop]
        day_groups, day_ranks = groups[start:stop], ranks[start:stop]
        counts[:] = 0
        first = 0
        while first < stop - start:
            last = first + 1
            while last < stop - start and day_values[day_order[last]] == day_values[day_order[first]]:
                last += 1
            if last == first + 1:
                group = day_groups[day_order[first]]
                if group >= 0:
                    counts[group] += 1
                    day_ranks[day_order[first]] = counts[group]
            else:
                _rank_ties(day_order[first:last], day_groups, counts, day_ranks)
            first = last
    return ranks


@numba.njit(cache=True, nogil=True)
def _rank_ties(tied: np.ndarray, groups: np.ndarray, counts: np.ndarray, ranks: np.ndarray) -> None:
    """Give the `tied` samples the mean of their group's next ranks, and advance `counts`."""
    for sample in tied:
        if groups[sample] >= 0:
            ranks[sample] = counts[groups[sample]]
    for sample in tied:
        if groups[sample] >= 0:
            counts[groups[sample]] += 1
    for sample in tied:
        if groups[sample] >= 0:
            ranks[sample] = (ranks[sample] + 1 + counts[groups[sample]]) / 2


@numba.njit(cache=True, nogil=True)
def _correlate_within_days(
    first: np.ndarray, second: np.ndarray, day_starts: np.ndarray, groups: np.ndarray, group_count: int
) -> np.ndarray:
    """Return Pearson's coefficient, shape (days, group_count); NaN where either input is constant."""
    result = np.full((len(day_starts) - 1, group_count), np.nan)
    # Per group: count, the first pair (subtracted from the others to avoid cancellation), and five sums.
    moments = np.zeros((group_count, 8))
    for day in range(len(result)):
        moments[:] = 0
        for sample in range(day_starts[day], day_starts[day + 1]):
            group = groups[sample]
            if group >= 0:
                if not moments[group, 0]:
                    moments[group, 1], moments[group, 2] = first[sample], second[sample]
                x, y = first[sample] - moments[group, 1], second[sample] - moments[group, 2]
                moments[group, 0] += 1
                moments[group, 3] += x
                moments[group, 4] += y
                moments[group, 5] += x * x
                moments[group, 6] += y * y
                moments[group, 7] += x * y
        for column in range(group_count):
            count = moments[column, 0]
            sum_x, sum_y, sum_xx, sum_yy, sum_xy = moments[column, 3:]
            variance_product = (count * sum_xx - sum_x**2) * (count * sum_yy - sum_y**2)
            if variance_product > 0:
                result[day, column] = (count * sum_xy - sum_x * sum_y) / np.sqrt(variance_product)
    return result


@numba.njit(cache=True, nogil=True)
def sum_within_days(
    values: np.ndarray, day_starts: np.ndarray, groups: np.ndarray, group_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums and the counts of the finite values, each of shape (days, group_count)."""
    sums, counts = np.zeros((len(day_starts) - 1, group_count)), np.zeros((len(day_starts) - 1, group_count))
    for day in range(len(sums)):
        for sample in range(day_starts[day], day_starts[day + 1]):
            if groups[sample] >= 0 and np.isfinite(values[sample]):
                sums[day, groups[sample]] += values[sample]
                counts[day, groups[sample]] += 1
    return sums, counts


def _group_where(is_included: np.ndarray) -> np.ndarray:
    """Return `groups` with one group: the samples where `is_included`."""
    return np.subtract(is_included, 1, dtype=np.int16)


@dataclass(frozen=True)
class RankedValues:
    """Values with their daily sort order, which every ranking of a subset reuses."""

    values: np.ndarray
    day_starts: np.ndarray
    order: np.ndarray
    ranks: np.ndarray
    """From 1, among the day's finite values."""
    counts: np.ndarray
    """The number of finite values on each day."""

    def _rank_subset(self, groups: np.ndarray, counts: np.ndarray | None) -> np.ndarray:
        """Rank within `groups`. `counts`, for a single group, is its daily size: whole days need no new ranks."""
        if counts is not None and ((counts == self.counts) | (counts == 0)).all():
            return self.ranks
        return _rank_within_days(self.values, self.order, self.day_starts, groups)

    def correlate_ranks(
        self, other: "RankedValues", groups: np.ndarray | None = None, group_count: int = 1
    ) -> np.ndarray:
        """Return Spearman's coefficient over the finite pairs, shape (days, group_count); NaN for a constant input."""
        is_finite = np.isfinite(self.values) & np.isfinite(other.values)
        counts = _count_by_day(is_finite, self.day_starts) if groups is None else None
        groups = _group_where(is_finite) if groups is None else np.where(is_finite, groups, np.int16(-1))
        first, second = self._rank_subset(groups, counts), other._rank_subset(groups, counts)
        return _correlate_within_days(first, second, self.day_starts, groups, group_count)

    def compute_centred_ranks(self) -> np.ndarray:
        """Return the ranks scaled to [-0.5, 0.5]."""
        scales = np.repeat(np.maximum(self.counts - 1, 1), np.diff(self.day_starts))
        return ((self.ranks - 1) / scales - 0.5).astype(np.float32)

    def assign_quantiles(self, quantile_count: int) -> np.ndarray:
        """Return each value's daily quantile from 0, as `pandas.qcut` does, or -1. Tied values share a quantile."""
        return _assign_quantiles(self.ranks, self.counts, self.day_starts, quantile_count)


@numba.njit(cache=True, nogil=True)
def _assign_quantiles(ranks: np.ndarray, counts: np.ndarray, day_starts: np.ndarray, quantile_count: int) -> np.ndarray:
    quantiles = np.full(len(ranks), -1, np.int16)
    for day in range(len(counts)):
        for sample in range(day_starts[day], day_starts[day + 1] if counts[day] >= quantile_count else 0):
            if ranks[sample] > 0:
                quantiles[sample] = max(np.ceil((ranks[sample] - 1.0) * quantile_count / (counts[day] - 1)) - 1, 0)
    return quantiles


def _count_by_day(flags: np.ndarray, day_starts: np.ndarray) -> np.ndarray:
    return np.array([np.count_nonzero(flags[start:stop]) for start, stop in pairwise(day_starts.tolist())], np.int64)


def rank_values(values: np.ndarray, day_starts: np.ndarray) -> RankedValues:
    is_finite, order = np.isfinite(values), _sort_within_days(values, day_starts)
    ranks = _rank_within_days(values, order, day_starts, _group_where(is_finite))
    return RankedValues(values, day_starts, order, ranks, _count_by_day(is_finite, day_starts))


def compute_daily_pearson_ic(scores: np.ndarray, labels: np.ndarray, day_starts: np.ndarray) -> np.ndarray:
    """Return each day's Pearson correlation over the finite pairs; NaN where either input is constant."""
    groups = _group_where(np.isfinite(scores) & np.isfinite(labels))
    return _correlate_within_days(scores, labels, np.asarray(day_starts), groups, 1)[:, 0]


def compute_daily_rank_ic(scores: np.ndarray, labels: np.ndarray, day_starts: np.ndarray) -> np.ndarray:
    """Return each day's Spearman correlation over the finite pairs; NaN where either input is constant.

    >>> compute_daily_rank_ic(np.array([1.0, 2, 9, 4, 4]), np.array([3.0, 2, 1, 1, 2]), np.array([0, 3, 5])).tolist()
    [-1.0, nan]
    """
    first, second = (rank_values(np.array(values, np.float64), np.asarray(day_starts)) for values in (scores, labels))
    return first.correlate_ranks(second)[:, 0]
