"""Replace features by their daily cross-sectional ranks."""

from itertools import pairwise

import numpy as np
import pandas as pd

from qlib_film.expressions import evaluate_rows, is_category
from qlib_film.market.indexing import locate_index
from qlib_film.market.reader import Pool, QlibDataReader
from qlib_film.parallel import thread_map
from qlib_film.stats.ranks import rank_rows

WINSORISED_FRACTION = 0.01
# Small enough for a block to stay in the CPU cache.
_DAYS_PER_BLOCK = 4


def fill_missing(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0)


def rank_panel(values: np.ndarray, is_valid: np.ndarray, is_member: np.ndarray, is_ranked: np.ndarray) -> None:
    """Rank `values` (stocks, days, features) in place among each day's members; a missing value becomes 0.

    A cell that is not valid must be 0 already. `is_ranked` selects the features; the others keep their values.
    """
    feature_count = values.shape[2]

    def rank_block(first: int) -> None:
        days = slice(first, first + _DAYS_PER_BLOCK)
        if not len(stocks := np.flatnonzero(is_valid[:, days].any(axis=1))):
            return
        block = values[stocks, days]
        block[~is_valid[stocks, days]] = np.nan
        rows = np.ascontiguousarray(block.reshape(len(stocks), -1).T)
        ranks = rank_rows(rows, is_member[stocks, days].T.repeat(feature_count, axis=0)).T.reshape(block.shape)
        values[stocks, days] = ranks if is_ranked.all() else np.where(is_ranked, ranks, fill_missing(block))

    list(thread_map(rank_block, range(0, values.shape[1], _DAYS_PER_BLOCK)))


def rank_samples(values: np.ndarray, day_starts: np.ndarray, is_ranked: np.ndarray) -> None:
    """Winsorise and rank, in place and by day, the selected columns of `values` (samples in day order, features)."""

    def rank_day(bounds: tuple[int, int]) -> None:
        day = values[slice(*bounds)].T
        rows = day[is_ranked].copy(order="C")
        day[is_ranked] = rank_rows(rows, np.ones(rows.shape, bool), winsorise=WINSORISED_FRACTION)

    if is_ranked.any():
        list(thread_map(rank_day, pairwise(day_starts)))


def number_rows_by_day(has_row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the true cells of (stocks, days) by day, then stock. Return the numbers, -1 elsewhere, and day starts."""
    day_starts = np.append(0, np.cumsum(np.count_nonzero(has_row, axis=0)))
    row_indices = np.full(has_row.shape, -1, np.int32)
    row_indices.T[has_row.T] = np.arange(day_starts[-1], dtype=np.int32)
    return row_indices, day_starts


def evaluate_ranked(reader: QlibDataReader, expressions: list[str], index: pd.MultiIndex, pool: Pool) -> pd.DataFrame:
    """Return each expression's daily ranks among the rows of `index`. A category keeps its numbers."""
    codes, stocks, row_days = locate_index(reader, index)
    days, columns = np.unique(row_days, return_inverse=True)
    has_row = np.zeros((len(codes), len(days)), bool)
    has_row[stocks, columns] = True
    row_indices, day_starts = number_rows_by_day(has_row)
    values = np.empty((day_starts[-1], len(expressions)), np.float32)
    evaluate_rows(reader, expressions, codes, days, pool, row_indices, values)
    rank_samples(values, day_starts, np.array([not is_category(expression) for expression in expressions]))
    return pd.DataFrame(values[row_indices[stocks, columns]], index, expressions)
