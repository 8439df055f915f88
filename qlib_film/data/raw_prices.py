"""Recover the scale, adjusted over raw price, of a stock whose files hold only adjusted prices."""

import numpy as np

from qlib_film.data.bars import Bars
from qlib_film.data.tables import PRICES
from qlib_film.data.units import compute_vwap

_SEARCH_ROWS, _MIN_MATCHING_ROWS, _RETRY_ROWS = 30, 4, 20
_MAX_TICK_ERROR = 0.2
_MAX_CANDIDATES = 5000


def estimate_scale(stock: Bars, state: np.void) -> np.ndarray:
    """One scale per row; NaN if no row has amount and volume. Updates the bounds in `state`."""
    vwap = compute_vwap(stock.columns)
    lows, highs = stock["low"] / vwap, stock["high"] / vwap
    scales = _track_bounds(lows, highs, state)
    _solve_from_ticks(np.stack([stock[name] for name in PRICES], axis=1), lows, highs, scales)
    state["scale"] = scales[-1]
    return np.nan_to_num(scales, nan=scales[np.isfinite(scales).argmax()])


def _track_bounds(lows: np.ndarray, highs: np.ndarray, state: np.void) -> np.ndarray:
    """The raw vwap lies between the raw low and high, which bounds the scale on each day.

    The bounds narrow until a day contradicts them, which marks an ex-date. The estimate moves only when it leaves them.
    """
    scales = []
    scale, floor, ceiling = (float(state[name]) for name in ("scale", "min_scale", "max_scale"))
    for low, high in zip(lows.tolist(), highs.tolist(), strict=True):
        if 0 < low <= high:
            floor, ceiling = (max(floor, low), min(ceiling, high)) if low <= ceiling and high >= floor else (low, high)
            if not floor <= scale <= ceiling:
                scale = (floor + ceiling) / 2
        scales.append(scale)
    state["min_scale"], state["max_scale"] = floor, ceiling
    return np.array(scales)


def _solve_from_ticks(prices: np.ndarray, lows: np.ndarray, highs: np.ndarray, scales: np.ndarray) -> None:
    """Overwrite `scales` on each run of rows where one scale turns every price into whole cents."""
    decimals = next((n for n in (2, 3) if not (np.abs(prices - prices.round(n)) > 1e-9).any()), 4)
    rounding = 0.5 * 10.0**-decimals

    def count_matching_rows(candidates: np.ndarray, rows: slice, relative_error: float) -> np.ndarray:
        scale = candidates[:, None]
        cents = prices[rows] * 100 / scale[..., None]
        tolerance = np.minimum(100 * rounding / scale[..., None] + relative_error * cents, _MAX_TICK_ERROR)
        is_miss = (np.abs(cents - cents.round()) > tolerance).any(axis=2)
        is_miss |= (scale < lows[rows] * 0.999) | (scale > highs[rows] * 1.001)
        return np.where(is_miss.any(axis=1), is_miss.argmax(axis=1), is_miss.shape[1])

    start = 0
    while start < len(prices):
        close = prices[start, -1]
        if not (0 < lows[start] <= highs[start] and close / lows[start] - close / highs[start] < _MAX_CANDIDATES / 100):
            start += 1
            continue
        cents = np.arange(max(np.floor(100 * close / highs[start]), 1), np.ceil(100 * close / lows[start]) + 1)
        candidates, relative_error = 100 * close / cents, rounding / close + 2e-7
        counts = count_matching_rows(candidates, slice(start, start + _SEARCH_ROWS), relative_error)
        best = candidates[counts == counts.max()]
        # Coarse prices fit neighbouring scales equally well, unless they are the raw prices themselves.
        if np.isclose(best, 1, rtol=1e-9).any():
            best = np.ones(1)
        elif counts.max() < min(_MIN_MATCHING_ROWS, len(prices) - start):
            best = best[:0]
        elif 200 * rounding < _MAX_TICK_ERROR * lows[start]:
            best = _fit_scale(prices[start : start + counts.max()].ravel(), best)
        if len(best) != 1 or not counts.max():
            start += 1 if 100 * rounding < _MAX_TICK_ERROR * lows[start] / 10 else _RETRY_ROWS
            continue
        stop = start + int(count_matching_rows(best, slice(start, start + 300), relative_error)[0])
        scales[start:stop] = best[0]
        start = max(stop, start + 1)


def _fit_scale(prices: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """The one candidate, refined, whose raw prices reproduce `prices` with the least squared error."""
    raw = (prices / candidates[:, None]).round(2)
    scales = prices.sum() / raw.sum(axis=1)
    return scales[[np.square(raw * scales[:, None] - prices).sum(axis=1).argmin()]]
