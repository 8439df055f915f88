"""Convert traded bars to Qlib's price fields."""

from typing import NamedTuple

import numpy as np

from qlib_film.data import consistency
from qlib_film.data.bars import Bars
from qlib_film.data.quality_log import DataQualityLog
from qlib_film.data.raw_prices import estimate_scale
from qlib_film.data.special_treatment import infer_st_status
from qlib_film.data.state import NO_DAY, RawPrices
from qlib_film.data.tables import PRICES
from qlib_film.data.units import Columns, compute_vwap, is_in_range

DERIVED_FIELDS = (*PRICES, "factor", "change", "volume", "vwap", "is_st")


class AdjustedBars(NamedTuple):
    fields: Columns
    is_ex_date: np.ndarray
    """Whether preclose departs from the last traded close."""


def adjust_bars(bars: Bars, states: np.ndarray, quality_log: DataQualityLog) -> AdjustedBars:
    """Compute DERIVED_FIELDS for the traded rows `bars`, and advance `states`, which has one record per security."""
    is_raw = consistency.classify_prices(bars, states)
    preclose = consistency.resolve_preclose(bars, states, bars.repeat(is_raw), quality_log)
    close, is_new = bars["close"], states["last_traded_day"] == NO_DAY
    scale = np.ones(len(bars))
    for security in np.flatnonzero(~is_raw).tolist():
        stock = bars.select(rows := bars.get_rows(security))
        consistency.require_proportional_adjustment(stock)
        estimates = estimate_scale(stock, states[security])
        is_known = np.isfinite(estimates[0]) and states["raw_prices"][security] != RawPrices.UNKNOWN
        scale[rows] = estimates if is_known else 1
        states["raw_prices"][security] = RawPrices.APPROXIMATE if is_known else RawPrices.UNKNOWN

    # The ratio is exactly 1 except on ex-dates, so this compounds close / preclose without accumulating rounding.
    growth = bars.shift(close, states["close"]) / preclose
    is_ex_date = np.abs(growth - 1) > 1e-3
    growth[bars.starts] = np.where(is_new, 1 / scale[bars.starts], growth[bars.starts] * states["growth"])
    for start, end in zip(bars.starts.tolist(), bars.ends.tolist(), strict=True):
        np.multiply.accumulate(growth[start : end + 1], out=growth[start : end + 1])

    factor = growth * scale
    fields = {name: bars[name] * growth for name in PRICES}
    fields |= {"factor": factor, "change": close / preclose - 1, "volume": bars["volume"] / factor}
    vwap = np.where(bars.is_index, np.nan, compute_vwap(bars.columns)) * factor
    fields["vwap"] = np.clip(vwap, fields["low"], fields["high"])
    fields["is_st"] = infer_st_status(bars, bars["is_st"], preclose, scale, states)

    is_large_move = np.abs(fields["change"]) > consistency.LARGE_MOVE
    is_large_move[bars.starts[is_new]] = False  # A listing day has no limit.
    is_outside = np.isfinite(vwap) & ~is_in_range(vwap, fields)
    for kind, mask in {
        f"moves beyond {consistency.LARGE_MOVE:.0%}, kept": is_large_move,
        "rows with amount / volume outside the day's range; vwap is clipped to it": is_outside,
        "traded rows with amount 0; vwap is missing": bars["amount"] == 0,
        "rows with a close outside low and high, kept": (close < bars["low"]) | (close > bars["high"]),
        "rows without isST or a name history; ST status is inferred from the 5% limit, which finds it late and "
        "never on ChiNext or STAR": np.isnan(bars["is_st"]) & ~bars.is_index,
    }.items():
        bars.log_rows(quality_log, kind, mask)

    states["first_traded_day"][is_new] = bars["day"][bars.starts[is_new]]
    states["last_traded_day"], states["growth"] = bars["day"][bars.ends], growth[bars.ends]
    for name in ("close", "adj_factor", "adj_close"):
        states[name] = bars[name][bars.ends]
    return AdjustedBars(fields, is_ex_date)
