"""Check traded bars against themselves, to settle whether prices are raw and what each day's return is.

An isolated disagreement is logged, as every vendor has a few. A systematic one is refused.
"""

import numpy as np

from qlib_film.data.bars import Bars
from qlib_film.data.quality_log import DataQualityLog
from qlib_film.data.state import NO_DAY, RawPrices
from qlib_film.data.tables import PRICES
from qlib_film.data.units import BACK_ADJUSTED, RAW, compute_vwap, find_fitting_units, find_off_tick_rows, is_in_range
from qlib_film.errors import InputError

LARGE_MOVE = 0.25
"""Beyond the widest daily price limit, 20%."""
# A percentage may have only two decimals, so a preclose derived from it has this relative error.
_PERCENT_ROUNDING = 6e-5
_MIN_RETURN_SAMPLES = 8


def _find_systematic_rows(bars: Bars, mask: np.ndarray, checked: np.ndarray, run_length: int) -> np.ndarray:
    """The rows of `mask` that end a run of `run_length`, or make up most of a security's `checked` rows."""
    if not mask.any():
        return mask
    counts = bars.count(mask)
    is_systematic = bars.repeat((counts >= 3) & (counts > bars.count(checked) / 2))
    rows, lag = np.flatnonzero(mask), run_length - 1
    firsts, lasts = rows[:-lag], rows[lag:]
    is_systematic[lasts[(lasts - firsts == lag) & (bars["code"][firsts] == bars["code"][lasts])]] = True
    return mask & is_systematic


def _find_systematic_files(bars: Bars, mask: np.ndarray, checked: np.ndarray) -> np.ndarray:
    """The rows of `mask` that make up most of a file's `checked` rows; a file may hold one day of each stock."""
    if not mask.any():
        return mask
    counts, totals = (np.bincount(bars["file"][rows], minlength=len(bars.files)) for rows in (mask, checked))
    return mask & ((counts >= 3) & (counts > totals / 2))[bars["file"]]


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Whether two prices differ by more than rounding explains; False if either is NaN."""
    return np.abs(first - second) > 0.011 + 1e-4 * second


def require_positive_prices(bars: Bars) -> None:
    is_negative = (bars["low"] < 0) | (bars["close"] < 0)
    if is_negative.any():
        row = int(is_negative.argmax())
        raise InputError(
            f"{bars.describe_row(row)} has low {bars['low'][row]:g} and close {bars['close'][row]:g}. Prices below 0 "
            "come from adjusting by subtracting dividends, which distorts every return. Save unadjusted bars."
        )


def classify_prices(bars: Bars, states: np.ndarray) -> np.ndarray:
    """Whether each security's prices are raw. Corrects, in place, the units of volumes from a separate file."""
    flags, is_stock = bars["adjustflag"], ~bars.is_index
    vwap = np.where(is_stock, compute_vwap(bars.columns), np.nan)
    has_vwap = np.isfinite(vwap)
    is_outside = has_vwap & ~is_in_range(vwap, bars.columns) & ~(flags < RAW)
    for security in np.flatnonzero(bars.count(is_outside) > 0.9 * bars.count(has_vwap)).tolist():
        stock = bars.select(rows := bars.get_rows(security))
        if not find_off_tick_rows(stock.columns).any() and (units := find_fitting_units(stock.columns, 0.9)):
            for name, unit in units._asdict().items():
                stock.columns[name] *= unit
            is_outside[rows] = False

    is_declared_raw = is_outside & (flags == RAW)
    contradicts = _find_systematic_rows(bars, is_declared_raw, has_vwap, 20)
    if (contradicts := contradicts | _find_systematic_files(bars, is_declared_raw, has_vwap)).any():
        row = int(contradicts.argmax())
        raise InputError(
            f"{bars.describe_row(row)} is marked as raw (adjustflag 3), but amount / volume is {vwap[row]:.4g}, "
            f"outside low {bars['low'][row]:g} and high {bars['high'][row]:g}, as on many other rows. Check "
            "adjustflag and the units of volume and amount."
        )
    was_known = states["last_traded_day"] != NO_DAY
    was_raw = states["raw_prices"] == RawPrices.EXACT
    is_raw = flags == RAW
    if (is_unflagged := np.isnan(flags)).any():
        evidence = find_off_tick_rows(bars.columns) | _find_systematic_rows(bars, is_outside, has_vwap, 5)
        evidence |= _find_systematic_files(bars, is_outside, has_vwap)
        looks_raw = (bars.count(evidence & is_unflagged) == 0) & was_raw
        is_raw |= is_unflagged & bars.repeat(looks_raw)
    is_raw |= bars.is_index
    expected = np.where(was_known, was_raw, is_raw[bars.starts])
    if (changes := is_raw != bars.repeat(expected)).any():
        raise InputError(
            f"{bars.describe_row(int(changes.argmax()))} mixes raw and adjusted prices with the stock's earlier days. "
            "Download its whole history with one adjustflag, ideally 3."
        )
    return expected


def require_proportional_adjustment(stock: Bars) -> None:
    """One stock's adjusted prices must move as much as amount / volume does, apart from ex-dates."""
    typical_price = sum(stock[name] for name in PRICES) / len(PRICES)
    moves, raw_moves = (np.diff(np.log(prices)) for prices in (typical_price, compute_vwap(stock.columns)))
    is_sample = np.isfinite(moves) & (np.abs(raw_moves) < 0.1) & ((raw_moves > -0.03) | (moves < raw_moves / 3))
    if (sample_count := np.count_nonzero(is_sample)) < _MIN_RETURN_SAMPLES:
        return
    size, raw_size = np.abs(moves[is_sample]).mean(), np.abs(raw_moves[is_sample]).mean()
    # The typical price only approximates the vwap, and is rounded to the cent at worst.
    tolerance = raw_size * (0.1 + 1 / sample_count**0.5) + np.nanmean(0.002 / typical_price)
    if abs(size - raw_size) > tolerance:
        row = int(np.argmax(np.where(is_sample, np.abs(moves - raw_moves), 0))) + 1
        raise InputError(
            f"{stock.describe_row(row)}: open, high, low and close move {size:.2%} a day on average, but "
            f"amount / volume moves {raw_size:.2%}. These prices are adjusted by subtracting dividends, as "
            "Eastmoney's and TDX's are, which distorts every return. Save unadjusted bars."
        )


def _choose_by_file(bars: Bars, candidates: list[np.ndarray], reference: np.ndarray) -> np.ndarray:
    """For each file, the candidate that matches `reference` on most rows; the whole batch breaks ties."""
    if not _differ(candidates[0], reference).any():
        return candidates[0]
    files = bars["file"] - bars["file"].min()
    misses = np.array([np.bincount(files, _differ(values, reference)) for values in candidates])
    choices = (misses + misses.sum(axis=1, keepdims=True) / (len(bars) + 1)).argmin(axis=0)
    return np.choose(choices[files], candidates)


def _derive_preclose(bars: Bars, reference: np.ndarray) -> np.ndarray:
    """From pct_chg, in percent or as a fraction; otherwise from change, in yuan, as a fraction or in percent."""
    close, implied = bars["close"], np.full(len(bars), np.nan)
    if "pct_chg" in bars.columns:
        implied = _choose_by_file(bars, [close / (1 + bars["pct_chg"] / unit) for unit in (100, 1)], reference)
    if "change" in bars.columns:
        candidates = [close - bars["change"], *(close / (1 + bars["change"] / unit) for unit in (1, 100))]
        is_needed = np.isnan(implied) & ~(bars["preclose"] > 0)
        implied = np.where(is_needed, _choose_by_file(bars, candidates, reference), implied)
    return np.where(np.isfinite(implied) & (implied > 0), implied, np.nan)


def _compute_factor_steps(bars: Bars, states: np.ndarray, is_raw: np.ndarray, last_close: np.ndarray) -> np.ndarray:
    """Each day's adjustment factor over the previous day's, from adj_factor or adj_close; NaN without them."""
    factor, adjusted = (np.where(bars[name] > 0, bars[name], np.nan) for name in ("adj_factor", "adj_close"))
    steps = np.where(is_raw, factor / bars.shift(factor, states["adj_factor"]), np.nan)
    adjusted_steps = adjusted / bars.shift(adjusted, states["adj_close"]) * last_close / bars["close"]
    rounding = np.where(np.abs(adjusted * 100 - np.round(adjusted * 100)) < 1e-6, 0.011 / adjusted, 1e-5)
    return np.where(np.isnan(steps), np.where(np.abs(adjusted_steps - 1) < rounding, 1, adjusted_steps), steps)


def resolve_preclose(bars: Bars, states: np.ndarray, is_raw: np.ndarray, quality_log: DataQualityLog) -> np.ndarray:
    """The exchange's reference price for each row: from preclose, the day's change, a factor, or the last close.

    `is_raw` has one value per row.
    """
    close, last_close = bars["close"], bars.shift(bars["close"], states["close"])
    is_given, is_raw_stock = bars["preclose"] > 0, is_raw & ~bars.is_index
    implied = _derive_preclose(bars, np.where(is_given, bars["preclose"], last_close))
    disagrees = is_given & _differ(implied, bars["preclose"])
    is_checked = is_given & np.isfinite(implied)
    systematic = _find_systematic_rows(bars, disagrees, is_checked, 5)
    if (systematic := systematic | _find_systematic_files(bars, disagrees, is_checked)).any():
        row = int(systematic.argmax())
        raise InputError(
            f"{bars.describe_row(row)} has close {close[row]:g}, preclose {bars['preclose'][row]:g} and pct_chg "
            f"{bars['pct_chg'][row]:g}, which disagree, as on many other rows. Save these columns with one adjustment."
        )
    bars.log_rows(quality_log, "rows whose pct_chg disagrees with close and preclose; preclose is used", disagrees)

    preclose = bars["preclose"]
    if not is_given.all():
        implied = np.where(is_raw_stock, implied.round(2), implied)
        implied = np.where(np.abs(implied / last_close - 1) < _PERCENT_ROUNDING, last_close, implied)
        preclose = np.where(is_given, preclose, implied)
    is_next_day = (bars["day"] - bars.shift(bars["day"], states["last_traded_day"]) == 1) & np.isfinite(last_close)
    _require_continuity(bars, preclose, last_close, is_next_day, is_raw)
    if {"adj_factor", "adj_close"} & bars.columns.keys():
        steps = _compute_factor_steps(bars, states, is_raw, last_close)
        preclose = _apply_factor_steps(bars, preclose, last_close, steps, is_next_day, quality_log)

    is_unknown = np.isnan(preclose) & np.isfinite(last_close)
    _require_return_source(bars, is_unknown, is_raw_stock, states)
    bars.log_rows(quality_log, "rows without preclose or pctChg; the last close is used", is_unknown & is_raw_stock)
    preclose = np.where(is_unknown, last_close, preclose)
    _require_adjusted_splits(bars, is_raw_stock & is_next_day & (preclose == last_close), last_close, states)
    return preclose


def _require_continuity(
    bars: Bars, preclose: np.ndarray, last_close: np.ndarray, is_next_day: np.ndarray, is_raw: np.ndarray
) -> None:
    """Preclose departs from the last close only on ex-dates, and in adjusted prices not even then."""
    is_checked = is_next_day & np.isfinite(preclose)
    departs = is_checked & _differ(preclose, last_close)
    systematic = _find_systematic_rows(bars, departs, is_checked, 4)
    if (systematic := systematic | _find_systematic_rows(bars, departs & ~is_raw, is_checked, 2)).any():
        row = int(systematic.argmax())
        column = next(name for name in ("preclose", "pct_chg", "change") if np.isfinite(bars[name][row]))
        raise InputError(
            f"{bars.describe_row(row)}: {column} {bars[column][row]:g} implies a previous close of "
            f"{preclose[row]:.6g}, but the previous row's close is {last_close[row]:g}, and other rows disagree too. "
            f"The prices and {column} are adjusted differently, or days are missing. Save unadjusted daily bars."
        )


def _apply_factor_steps(
    bars: Bars,
    preclose: np.ndarray,
    last_close: np.ndarray,
    steps: np.ndarray,
    is_next_day: np.ndarray,
    quality_log: DataQualityLog,
) -> np.ndarray:
    """The factor decides where no preclose is known, or where preclose merely repeats the last close."""
    factor_preclose = last_close / steps
    departs = _differ(preclose, factor_preclose) & (np.abs(preclose / factor_preclose - 1) > 0.002)
    uses_factor = np.isnan(preclose) | (departs & (preclose == last_close) & (steps > 1))
    is_applied_twice = uses_factor & is_next_day & (np.abs(bars["close"] / factor_preclose - 1) > LARGE_MOVE)
    if (is_applied_twice := is_applied_twice & (np.abs(steps - 1) > 0.1)).any():
        row = int(is_applied_twice.argmax())
        raise InputError(
            f"{bars.describe_row(row)}: the adjustment factor changes by {steps[row] - 1:.1%}, but close goes from "
            f"{last_close[row]:g} to {bars['close'][row]:g}. If the prices are already adjusted, pass --adjustflag."
        )
    kind = "rows whose adjustment factor disagrees with preclose or pct_chg; the factor is ignored"
    bars.log_rows(quality_log, kind, departs & ~uses_factor)
    return np.where(uses_factor, factor_preclose, preclose)


def _require_return_source(bars: Bars, is_unknown: np.ndarray, is_raw_stock: np.ndarray, states: np.ndarray) -> None:
    is_unknown_raw = is_unknown & is_raw_stock
    if (is_refused := is_unknown_raw & bars.repeat(bars.count(is_unknown_raw) > bars.row_counts // 10)).any():
        raise InputError(
            f"{bars.describe_row(int(is_refused.argmax()))} has raw prices with no preclose or pctChg and no "
            "adjustment factor, so dividends and splits would look like losses. Save it with one of those columns or, "
            "if the prices are already adjusted, say so with --adjustflag."
        )
    # Forward adjustment rescales all earlier prices at each ex-date, so the stored last close may be on another scale.
    rows = bars.starts[(states["raw_prices"] != RawPrices.EXACT) & (bars["follows_overlap"][bars.starts] != 1)]
    if len(rows := rows[is_unknown[rows] & (bars["adjustflag"][rows] != BACK_ADJUSTED)]):
        raise InputError(
            f"{bars.describe_row(rows[0])} has adjusted prices with no preclose or pctChg, so they cannot be joined to "
            "the stored ones. Include the stock's last stored day in the file."
        )


def _require_adjusted_splits(bars: Bars, is_plain_day: np.ndarray, last_close: np.ndarray, states: np.ndarray) -> None:
    """A fall beyond every limit, on a day that pct_chg does not mark as an ex-date, is a split that it missed."""
    rows = np.flatnonzero(is_plain_day & (bars["close"] < (1 - LARGE_MOVE) * last_close) & ~(bars["preclose"] > 0))
    first_days = np.where(states["first_traded_day"] == NO_DAY, bars["day"][bars.starts], states["first_traded_day"])
    for row in rows.tolist():
        security = np.searchsorted(bars.starts, row, side="right") - 1
        follows_suspension = row > bars.starts[security] and bars["date"][row] - bars["date"][row - 1] > 10
        if bars["day"][row] - first_days[security] >= 5 and not follows_suspension:
            raise InputError(
                f"{bars.describe_row(row)}: close falls from {last_close[row]:g} to {bars['close'][row]:g}, beyond any "
                "price limit, and neither pct_chg nor a factor shows an ex-date. Save the exchange's preclose too."
            )
