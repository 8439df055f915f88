"""Prices and price limits, as arrays of shape (codes, days). Each array is computed on first use."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from qlib_film.errors import InputError
from qlib_film.market import rules
from qlib_film.market.reader import QlibDataReader
from qlib_film.market.returns import forward_fill

# Where raw prices are inexact, a move within this much of the limit counts as at the limit.
INEXACT_MARGIN = 0.005
# Days loaded before the first requested day, for trailing statistics and the previous close.
HISTORY_DAYS = 61
# A stock without an ST flag has the 5% limit if it touched it this often in the window, and never exceeded it.
NARROW_LIMIT_WINDOW, NARROW_LIMIT_TOUCHES = 60, 3


def _count_in_window(flags: np.ndarray, window: int) -> np.ndarray:
    totals = np.cumsum(flags, axis=1, dtype=np.int16)
    totals[:, window:] -= totals[:, :-window].copy()
    return totals


class Quotes:
    """Market data of `codes` on `days`. Prices are in yuan; multiplying by `factor` gives Qlib's adjusted prices.

    No column depends on a later day, or on the first day requested.
    """

    def __init__(self, reader: QlibDataReader, codes: list[str], days: range, deal_price: str = "close") -> None:
        self.reader, self.codes, self._deal_field = reader, codes, deal_price
        self.days = range(max(days.start - HISTORY_DAYS, 0), days.stop)
        self.dates = reader.days[self.days.start : self.days.stop]
        self.rows = {code: row for row, code in enumerate(codes)}
        self._columns = {date: column for column, date in enumerate(pd.DatetimeIndex(self.dates))}
        inexact_codes = reader.manifest.get("raw_prices", {}) if reader.manifest else self.rows
        self.is_exact = np.array([code not in inexact_codes for code in codes], bool)
        self.duty_rates = rules.get_stamp_duty(self.dates).tolist()

        close, factor = self.read_field("close"), self.read_field("factor")
        self.is_trading = np.isfinite(close)
        factor[~self.is_trading] = np.nan
        self._fill_first_column(close, factor)
        self.factor = np.nan_to_num(forward_fill(factor), copy=False, nan=1.0)
        self.last_close = forward_fill(self._convert_to_yuan(close))

    def read_field(self, field: str) -> np.ndarray:
        return self.reader.read_many(self.codes, field, self.days.start, self.days.stop).astype(np.float64)

    def get_column(self, date: pd.Timestamp) -> int:
        try:
            return self._columns[date]
        except KeyError:
            raise InputError(
                f"The exchange has no quotes for {date}; it has the trading days {self.dates[0]} to {self.dates[-1]}."
            ) from None

    def _fill_first_column(self, close: np.ndarray, factor: np.ndarray) -> None:
        """Give a stock that is suspended on the first loaded day its last earlier values."""
        for row in np.flatnonzero(~self.is_trading[:, 0]) if self.days.start else ():
            history = self.reader.read(self.codes[row], "close", 0, self.days.start)
            if len(traded_days := np.flatnonzero(np.isfinite(history))):
                day = int(traded_days[-1])
                close[row, 0] = history[day]
                factor[row, 0] = self.reader.read(self.codes[row], "factor", day, day + 1)[0]

    def _round_exact(self, prices: np.ndarray) -> np.ndarray:
        rounded = rules.round_to_cents(prices)
        rounded[~self.is_exact] = prices[~self.is_exact]
        return rounded

    def _convert_to_yuan(self, adjusted_prices: np.ndarray) -> np.ndarray:
        return self._round_exact(adjusted_prices / self.factor)

    @cached_property
    def volume(self) -> np.ndarray:
        """Adjusted shares, as Qlib's order amounts are."""
        return self.read_field("volume")

    @cached_property
    def deal_price(self) -> np.ndarray:
        """The last close where the day has no such price."""
        if self._deal_field == "close":
            return self.last_close
        adjusted = self.read_field(self._deal_field)
        prices = adjusted / self.factor if self._deal_field == "vwap" else self._convert_to_yuan(adjusted)
        return np.where(self.is_trading & (prices > 0), prices, self.last_close)

    @cached_property
    def _listing_spans(self) -> np.ndarray:
        """The first and last listed day, shape (codes, 2)."""
        pool = self.reader.read_pool("all")
        spans = [(pool[code][0][0], pool[code][-1][1]) if code in pool else (0, self.days.stop) for code in self.codes]
        return np.array(spans, int).reshape(-1, 2)

    @cached_property
    def is_delisted(self) -> np.ndarray:
        return (np.array(self.days) > self._listing_spans[:, 1:]) & ~self.is_trading

    @cached_property
    def limit_thresholds(self) -> tuple[np.ndarray, np.ndarray]:
        """The prices at or above which a stock is limit-up, and at or below which it is limit-down; NaN if none."""
        adjusted_close = self.last_close * self.factor
        preclose = adjusted_close / (1 + self.read_field("change"))
        preclose[:, 1:] = np.where(np.isnan(preclose[:, 1:]), adjusted_close[:, :-1], preclose[:, 1:])
        preclose = self._convert_to_yuan(preclose)
        high, low = (self._convert_to_yuan(self.read_field(field)) for field in ("high", "low"))
        rise = np.array(
            [
                rules.get_price_limit(code, self.dates, is_st)
                for code, is_st in zip(self.codes, self.read_field("is_st"), strict=True)
            ]
        ).reshape(preclose.shape)
        rise[self._detect_narrow_limit(preclose, high, low) & (rise < 0.2)] = rules.NARROW_LIMIT
        fall, margin = rise.copy(), np.where(self.is_exact[:, None], 0.004, INEXACT_MARGIN * preclose)
        self._apply_listing_rules(rise, fall, margin)
        ceiling, floor = self._round_exact(preclose * (1 + rise)), self._round_exact(preclose * (1 - fall))
        # A price beyond the limit shows that none applied, as on the day of a relisting.
        margin[(high > ceiling + margin + 0.01) | (low < floor - margin - 0.01) | ~self.is_trading] = np.nan
        return ceiling - margin, floor + margin

    def _detect_narrow_limit(self, preclose: np.ndarray, high: np.ndarray, low: np.ndarray) -> np.ndarray:
        """Find the 5% limit of S shares, which no field marks, from each day's bar and the preceding ones."""
        overshoot = np.fmax(
            high - rules.round_to_cents(preclose * (1 + rules.NARROW_LIMIT)),
            rules.round_to_cents(preclose * (1 - rules.NARROW_LIMIT)) - low,
        )
        touch_count = _count_in_window(np.abs(overshoot) < 0.004, NARROW_LIMIT_WINDOW)
        breach_count = _count_in_window(overshoot > 0.004, NARROW_LIMIT_WINDOW)
        return self.is_exact[:, None] & (touch_count >= NARROW_LIMIT_TOUCHES) & (breach_count == 0)

    def _apply_listing_rules(self, rise: np.ndarray, fall: np.ndarray, margin: np.ndarray) -> None:
        listing_days = self._listing_spans[:, 0]
        for row in np.flatnonzero((listing_days > 0) & (listing_days >= self.days.start)):
            code, column = self.codes[row], listing_days[row] - self.days.start
            listing_date = self.reader.days[listing_days[row]]
            if rules.has_first_day_limit(code, listing_date):
                columns = slice(column, column + 1)
                rise[row, columns], fall[row, columns] = rules.FIRST_DAY_RISE, rules.FIRST_DAY_FALL
                margin[row, columns] += 0.01  # The exchanges round twice, after the auction's 20% and after the next.
            else:
                margin[row, column : column + rules.count_unlimited_days(code, listing_date)] = np.nan

    @cached_property
    def can_buy(self) -> np.ndarray:
        return self.is_trading & ~(self.deal_price >= self.limit_thresholds[0])

    @cached_property
    def can_sell(self) -> np.ndarray:
        return (self.is_trading & ~(self.deal_price <= self.limit_thresholds[1])) | self.is_delisted

    def get_adjusted_value(self, field: str, cell: tuple[int, int]) -> Any:
        """Return a Qlib field such as `$close` at one (row, column)."""
        if field == "$factor":
            return self.factor.item(cell)
        if field == "$close":
            return self.last_close.item(cell) * self.factor.item(cell) if self.is_trading.item(cell) else np.nan
        day = self.days[cell[1]]
        return float(self.reader.read(self.codes[cell[0]], field.lstrip("$"), day, day + 1)[0])
