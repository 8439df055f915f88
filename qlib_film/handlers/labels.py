"""Forward returns on a panel's sample days."""

from typing import NamedTuple

import numpy as np
from qlib.data.data import ExpressionD

from qlib_film.handlers.base import PanelIndex
from qlib_film.market.returns import compute_forward_returns, forward_fill
from qlib_film.parallel import thread_map

_STOCKS_PER_BLOCK = 64


class ForwardReturns(NamedTuple):
    """`is_traded` is (stocks, columns), `returns` (stocks, sample days, horizons), `can_buy` (stocks, sample days)."""

    is_traded: np.ndarray
    returns: np.ndarray
    can_buy: np.ndarray


def read_label_returns(index: PanelIndex, horizons: list[int], price_field: str | None) -> ForwardReturns:
    """Return the returns from the sample day's close or, given `price_field`, from that price on the next day.

    A stock that is not trading at the exit counts at its last close; one not trading at the entry has no return.
    """
    reader, columns = index.reader, index.sample_columns
    stop = min(index.stop + max(horizons) + 1, len(reader.days))
    result = ForwardReturns(
        np.empty_like(index.is_member),
        np.full((len(index.codes), len(columns), len(horizons)), np.nan, np.float32),
        np.ones((len(index.codes), len(columns)), bool),
    )
    delay = 0 if price_field is None else 1
    entries = columns[columns + index.start + delay + min(horizons) < stop] + delay

    def fill_block(first: int) -> None:
        stocks = slice(first, first + _STOCKS_PER_BLOCK)
        prices = close = reader.read_many(index.codes[stocks], "close", index.start, stop)
        result.is_traded[stocks] = np.isfinite(close[:, : index.stop - index.start])
        if not len(entries):
            return
        if price_field is not None:
            from qlib_film.market.quotes import Quotes

            prices = reader.read_many(index.codes[stocks], price_field, index.start, stop)
            prices = np.where(prices > 0, prices, forward_fill(close))
            days = entries + index.start
            quotes = Quotes(reader, index.codes[stocks], range(days[0], days[-1] + 1), price_field)
            result.can_buy[stocks, : len(entries)] = quotes.can_buy[:, days - quotes.days.start]
        returns = np.stack([compute_forward_returns(prices, entries, horizon) for horizon in horizons], axis=2)
        result.returns[stocks, : len(entries)] = np.where(np.isfinite(close[:, entries, None]), returns, np.nan)

    list(thread_map(fill_block, range(0, len(index.codes), _STOCKS_PER_BLOCK)))
    return result


def read_next_day_returns(index: PanelIndex, columns: np.ndarray, horizon: int, price_field: str) -> np.ndarray:
    """Return Qlib's label (stocks, columns), which is missing unless the stock has a price at both ends."""
    prices = index.reader.read_many(index.codes, price_field, index.start, index.stop + horizon + 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return prices[:, columns + horizon + 1] / prices[:, columns + 1] - 1


def standardise_returns(returns: np.ndarray, is_member: np.ndarray, clip: float) -> np.ndarray:
    """Return each day's z-scores of `returns` (stocks, days, ...) among the members, clipped at `clip`."""
    known = np.ma.masked_array(returns, ~(is_member & np.isfinite(returns)))
    mean, std = known.mean(axis=0).filled(0), known.std(axis=0).filled(0) + 1e-12
    return ((returns - mean) / std).clip(-clip, clip)


def count_days_ahead(expressions: list[str]) -> int:
    """Return how many days ahead Qlib label expressions look."""
    return max(ExpressionD.get_expression_instance(text).get_extended_window_size()[1] for text in expressions)
