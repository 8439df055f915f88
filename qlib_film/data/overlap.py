"""Handle the rows of an append that fall on days which the directory already holds."""

import numpy as np

from qlib_film.data.bars import Bars
from qlib_film.data.state import HistoryConflict, RawPrices
from qlib_film.data.tables import COPIED_FIELDS
from qlib_film.market.codes import decode_code
from qlib_film.market.reader import QlibDataReader

_TOLERANCE = 1e-4
_ROUNDING = {"amount": 100, "turn": 0.01}


def drop_stored_rows(bars: Bars, states: np.ndarray, previous: QlibDataReader, *, verify: bool) -> Bars:
    """The rows after each security's last stored row. `states` has one record per security of `bars`.

    Earlier rows raise HistoryConflict if they precede the stored history or, with `verify`, differ from it.
    """
    days = bars["day"]
    is_stored = days <= bars.repeat(states["last_row_day"])
    if not is_stored.any():
        return bars
    has_prices = bars["has_prices"] == 1
    if (is_earlier := has_prices & (days < bars.repeat(states["first_row_day"]))).any():
        raise HistoryConflict(f"{bars.describe_row(int(is_earlier.argmax()))} precedes the stored history")
    is_adjusted = bars.repeat(states["raw_prices"] != RawPrices.EXACT)
    if verify:
        _require_equal(bars.select(is_stored), is_adjusted[is_stored], previous)

    # Forward-adjusted prices may have been rescaled since; the repeated last day gives the new scale.
    is_anchor = is_adjusted & has_prices & (days == bars.repeat(states["last_traded_day"]))
    if is_anchor.any():
        is_anchored = bars.count(is_anchor) > 0
        states["growth"][is_anchored] *= states["close"][is_anchored] / bars["close"][is_anchor]
        for name in ("close", "adj_close"):
            states[name][is_anchored] = bars[name][is_anchor]
        bars = Bars(bars.columns | {"follows_overlap": bars.repeat(is_anchored)}, bars.files)
    return bars.select(~is_stored)


def _require_equal(bars: Bars, is_adjusted: np.ndarray, previous: QlibDataReader) -> None:
    codes, days = list(map(decode_code, bars.get_code_ids().tolist())), bars["day"]
    cells = bars.repeat(np.arange(len(codes))), days - days.min()

    def read_stored(field: str) -> np.ndarray:
        return previous.read_many(codes, field, days.min(), days.max() + 1)[cells]

    close, factor = read_stored("close"), read_stored("factor")
    was_traded = np.isfinite(close)
    is_traded = np.where(bars["has_prices"] == 1, bars.find_traded_rows(), was_traded)
    if (differs := is_traded != was_traded).any():
        row = int(differs.argmax())
        raise HistoryConflict(
            f"{bars.describe_row(row)} is {'traded' if is_traded[row] else 'suspended'}, unlike the stored day"
        )
    stored = {"close": np.where(is_adjusted, bars["close"], close / factor)}
    stored |= {name: read_stored(name) for name in COPIED_FIELDS if name in bars.columns}
    for name, values in stored.items():
        is_equal = np.abs(bars[name] - values) <= _TOLERANCE * np.abs(values) + _ROUNDING.get(name, 0)
        if (differs := was_traded & np.isfinite(bars[name]) & ~is_equal).any():
            row = int(differs.argmax())
            raise HistoryConflict(
                f"{bars.describe_row(row)} has {name} {bars[name][row]:.7g}, but the directory holds {values[row]:.7g}"
            )
