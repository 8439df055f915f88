"""The benchmark's total return: the official index plus its members' dividends, from the portfolio's first fill."""

import numpy as np
from scipy.optimize import nnls

from qlib_film.console import log_info
from qlib_film.errors import make_unknown_name_error
from qlib_film.market.codes import is_index
from qlib_film.market.reader import QlibDataReader
from qlib_film.market.returns import forward_fill
from qlib_film.risk import load_index_weights
from qlib_film.risk.dividends import compute_dividend_yields, get_min_bonus_ratio
from qlib_film.risk.index_weights import EQUAL_WEIGHT_BENCHMARK, PRICE_INDICES

TOTAL_RETURN_INDICES = ("SZ399002", "SZ399004", "SZ399606")
# The ranks by market value at which the size groups of a replicating portfolio end.
SIZE_GROUP_BOUNDS = (50, 300, 800, 1800)
MIN_REPLICATION_DAYS = 120


def _read_growth(reader: QlibDataReader, codes: list[str], field: str, days: range) -> np.ndarray:
    """Return each day's ratio to the last earlier value, and 1 without one; shape (codes, days)."""
    # A stock may go ex-dividend while suspended, so the earlier value can be much older than the previous day.
    start = max(days.start - 250, 0)
    values = reader.read_many(codes, field, start, days.stop).astype(np.float64)
    values = forward_fill(np.where(values > 0, values, np.nan))
    previous = np.pad(values[:, :-1], ((0, 0), (1, 0)), constant_values=np.nan)
    return np.nan_to_num(values / previous, nan=1.0)[:, days.start - start :]


class Benchmark:
    """`pool` holds the index's members, and is None if the data has no such pool."""

    def __init__(self, reader: QlibDataReader, code: str, pool: str | None = None) -> None:
        if not reader.has_field("close", [code]):
            raise make_unknown_name_error(f"benchmark in {reader.root}:", code, reader.list_benchmarks())
        self._reader, self.code = reader, code.upper()
        pools = {index: name for name, index in PRICE_INDICES.items()} | {EQUAL_WEIGHT_BENCHMARK: "csi_all"}
        self.pool = next((name for name in (pools.get(self.code), pool) if name in reader.list_pools()), None)

    def compute_returns(self, days: range, entry_day: int, deal_price: str) -> np.ndarray:
        """Return the total return on each of `days` of a position opened at `entry_day`'s `deal_price`."""
        returns = np.zeros(len(days))
        returns[entry_day - days.start] = self._compute_entry_return(entry_day, deal_price)
        if held_days := range(entry_day + 1, days.stop):
            held_returns = _read_growth(self._reader, [self.code], "close", held_days)[0] - 1
            if is_index(self.code) and self.code not in TOTAL_RETURN_INDICES:
                held_returns += self.compute_dividend_returns(held_days)
            returns[held_days.start - days.start :] = held_returns
        return returns

    def compute_dividend_returns(self, days: range) -> np.ndarray:
        codes, weights = self._get_weights(range(days.start - 1, days.stop - 1))
        min_bonus_ratio = get_min_bonus_ratio(self._reader)
        yields = compute_dividend_yields(_read_growth(self._reader, codes, "factor", days), min_bonus_ratio)
        if len(days) > 250 and not yields.any():
            log_info(
                f"The adjustment factors in {self._reader.root} show no dividends, so none are added to {self.code}. "
                "If the prices are adjusted, the excess return is overstated by the index's dividend yield."
            )
        return (weights * yields * _read_growth(self._reader, codes, "close", days)).sum(axis=0)

    def _compute_entry_return(self, day: int, deal_price: str) -> float:
        if deal_price == "close":
            return 0.0

        def read_entry_prices(codes: list[str]) -> np.ndarray:
            price, close = (self._reader.read_many(codes, name, day, day + 1)[:, 0] for name in (deal_price, "close"))
            return np.where(price > 0, price.astype(np.float64) / close, np.nan)

        # An index has no VWAP, and the equal-weighted benchmark has only a close.
        has_own_price = self.code != EQUAL_WEIGHT_BENCHMARK and not (is_index(self.code) and deal_price == "vwap")
        entry_price = read_entry_prices([self.code])[0] if has_own_price else np.nan
        if np.isnan(entry_price):
            codes, weights = self._get_weights(range(day, day + 1))
            entry_price = weights[:, 0] @ np.nan_to_num(read_entry_prices(codes), nan=1.0)
        return 1 / entry_price - 1 if entry_price > 0 else 0.0

    def _get_weights(self, days: range) -> tuple[list[str], np.ndarray]:
        """Return codes and their weights at each close, shape (codes, days); replicated where members are unknown."""
        codes, weights = [], np.zeros((0, len(days)))
        if self.pool:
            index_weights = load_index_weights(self._reader, self.pool, self.code)
            codes, weights = index_weights.codes, index_weights.get_weight_matrix(days.start, days.stop)
        if (has_no_members := ~weights.any(axis=0)).any():
            market_codes, market_weights = self._replicate_index(days)
            codes, weights = [*codes, *market_codes], np.vstack([weights, market_weights * has_no_members])
        rows = np.flatnonzero(weights.any(axis=1))
        return [codes[row] for row in rows], weights[rows]

    def _replicate_index(self, days: range) -> tuple[list[str], np.ndarray]:
        """Return the long-only mix of the market's value-weighted size groups that best tracks the index."""
        fit_days = range(max(min(days.start, days.stop - MIN_REPLICATION_DAYS), 0), days.stop)
        market = load_index_weights(self._reader, "all")
        weights = market.get_weight_matrix(fit_days.start, fit_days.stop)
        ranks = np.argsort(np.argsort(-weights, axis=0), axis=0)
        groups = np.searchsorted(SIZE_GROUP_BOUNDS, ranks, side="right")
        return_days = range(fit_days.start + 1, fit_days.stop + 1)
        stock_returns = _read_growth(self._reader, market.codes, "close", return_days) - 1
        group_returns = []
        for group in range(len(SIZE_GROUP_BOUNDS) + 1):
            is_member = groups == group
            weights /= np.where(is_member, (weights * is_member).sum(axis=0).clip(min=1e-12), 1)
            group_returns.append((weights * is_member * stock_returns).sum(axis=0))
        index_returns = _read_growth(self._reader, [self.code], "close", return_days)[0] - 1
        group_shares = nnls(np.transpose(group_returns), index_returns)[0] + 1e-9
        weights = (weights * group_shares[groups])[:, days.start - fit_days.start :]
        return market.codes, weights / weights.sum(axis=0).clip(min=1e-300)
