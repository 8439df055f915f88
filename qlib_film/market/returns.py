"""Forward returns from adjusted prices."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from qlib_film.market.indexing import locate_index
from qlib_film.market.reader import QlibDataReader


def forward_fill(values: np.ndarray) -> np.ndarray:
    """Fill each row's gaps with its last known value."""
    last_known_index = np.where(np.isnan(values), 0, np.arange(values.shape[1], dtype=np.int32))
    return np.take_along_axis(values, np.maximum.accumulate(last_known_index, axis=1), axis=1)


def compute_forward_returns(close: np.ndarray, days: np.ndarray, horizon: int, delay: int = 0) -> np.ndarray:
    """Return (stocks, days): the returns over `horizon` market days, entered `delay` days after each of `days`.

    A return that ends after `close` does is NaN. A stock that stops trading keeps its last price.
    """
    close = forward_fill(close)
    is_known = days + delay + horizon < close.shape[1]
    entry = days[is_known] + delay
    returns = np.full((len(close), len(days)), np.nan, np.float32)
    returns[:, is_known] = close[:, entry + horizon].astype(np.float64) / close[:, entry] - 1
    return returns


def read_forward_returns(
    reader: QlibDataReader, index: pd.MultiIndex, horizons: Sequence[int], delay: int = 0
) -> pd.DataFrame:
    """Return close-to-close forward returns for the rows of `index`, with one column for each horizon."""
    codes, stocks, days = locate_index(reader, index)
    unique_days, day = np.unique(days, return_inverse=True)
    stop = min(unique_days[-1] + delay + max(horizons) + 1, len(reader.days))
    close, columns = reader.read_many(codes, "close", unique_days[0], stop), unique_days - unique_days[0]
    return pd.DataFrame({h: compute_forward_returns(close, columns, h, delay)[stocks, day] for h in horizons}, index)
