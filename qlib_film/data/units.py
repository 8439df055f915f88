"""Bring one file's bars to shares and yuan, using amount / volume against the day's price range."""

import numpy as np

from qlib_film.data.columns import LOTS, LOTS_AND_THOUSANDS, SHARES, Units
from qlib_film.data.tables import PRICES
from qlib_film.errors import InputError

BACK_ADJUSTED, FORWARD_ADJUSTED, RAW = 1, 2, 3
"""BaoStock's values of `adjustflag`."""
VWAP_TOLERANCE = 0.01

_CANDIDATES = (SHARES, LOTS, LOTS_AND_THOUSANDS, Units(100, 1e4), Units(1, 1e3), Units(1, 1e4), Units(1e4, 1))
_MAX_SHARE_PRICE = 3000

Columns = dict[str, np.ndarray]


def find_off_tick_rows(columns: Columns) -> np.ndarray:
    """Whether each row has a price that is not a whole number of cents, allowing for single precision."""
    is_off_tick = np.zeros(len(columns["close"]), bool)
    for name in PRICES:
        cents = columns[name] * 100
        is_off_tick |= np.abs(cents - cents.round()) > 0.02
    return is_off_tick


def compute_vwap(columns: Columns) -> np.ndarray:
    """Amount over volume; NaN unless both are positive."""
    if "amount" not in columns or "volume" not in columns:
        return np.full(len(columns["close"]), np.nan)
    amount, volume = columns["amount"], columns["volume"]
    return np.divide(amount, volume, out=np.full(len(amount), np.nan), where=(amount > 0) & (volume > 0))


def is_in_range(price: np.ndarray, columns: Columns) -> np.ndarray:
    return (price >= columns["low"] * (1 - VWAP_TOLERANCE)) & (price <= columns["high"] * (1 + VWAP_TOLERANCE))


def _has_round_lots(volume: np.ndarray) -> bool:
    """Volumes that are mostly multiples of 100 count shares, not lots."""
    volume = volume[volume > 0]
    return len(volume) >= 3 and bool(np.mean(volume % 100 == 0) > 0.6)


def find_fitting_units(columns: Columns, min_share: float) -> Units | None:
    """The units that put amount / volume between low and high on more than `min_share` of the rows."""
    vwap = compute_vwap(columns)
    min_count = min_share * np.count_nonzero(np.isfinite(vwap))
    for units in _CANDIDATES:
        fits = np.count_nonzero(is_in_range(vwap * (units.amount / units.volume), columns)) > min_count
        if fits and (units.volume == 1 or not _has_round_lots(columns["volume"])):
            return units
    return None


def infer_units(columns: Columns, vendor_units: Units | None, adjustflag: float | None) -> Units:
    """The units of one file's stock rows. `vendor_units` is what its headers imply."""
    is_adjusted = adjustflag in (BACK_ADJUSTED, FORWARD_ADJUSTED)
    if not is_adjusted and (units := find_fitting_units(columns, 0.9 if vendor_units else 0.5)):
        return units
    vwap = compute_vwap(columns)
    rows = np.flatnonzero(np.isfinite(vwap) & (columns["close"] > 0))
    if not len(rows) or adjustflag == RAW:
        return vendor_units or SHARES
    if _has_round_lots(columns["volume"]):
        return SHARES
    latest = rows[columns["date"][rows] == columns["date"][rows].max()]
    ratio = float(np.median(vwap[latest] / columns["close"][latest]))
    if adjustflag != BACK_ADJUSTED:
        # Forward-adjusted prices end at the raw price. Back-adjusted ones are close to it only by chance.
        for units in (vendor_units,) if vendor_units and not is_adjusted else (SHARES, LOTS, LOTS_AND_THOUSANDS):
            if abs(ratio * units.amount / units.volume - 1) < 0.05:
                return units
    return vendor_units or _infer_adjusted_units(ratio, float(np.median(vwap[rows])), adjustflag)


def _infer_adjusted_units(ratio: float, median_vwap: float, adjustflag: float | None) -> Units:
    """`ratio` is amount / volume over close: at least 1 if forward-adjusted, at most 1 if back-adjusted."""
    if ratio > 95 or median_vwap > _MAX_SHARE_PRICE:
        return LOTS
    if adjustflag == FORWARD_ADJUSTED:
        return SHARES if ratio > 0.95 else LOTS_AND_THOUSANDS
    if ratio < 1.05 or median_vwap < 100:
        return SHARES
    if adjustflag == BACK_ADJUSTED:
        return LOTS
    raise InputError(
        f"amount / volume is {ratio:.3g} times the close on the last day, which fits back-adjusted prices with volume "
        "in lots and forward-adjusted prices with volume in shares. Pass --adjustflag 1 or 2, or save raw prices."
    )
