"""Normalise the bars of one file: codes without an exchange, units, and Qlib's own CSV convention."""

import numpy as np
import polars as pl

from qlib_film.data.columns import SHARES, get_vendor_units
from qlib_film.data.table_parser import Layout
from qlib_film.data.tables import BARS, PRICES, VALUATION_FIELDS
from qlib_film.data.units import RAW, Columns, find_off_tick_rows, infer_units
from qlib_film.errors import InputError
from qlib_film.market.codes import encode_code, find_code_in_file_name, has_exchange

# Nothing is computed from these columns, so they are held in the precision that Qlib stores.
_SINGLE_PRECISION = (*VALUATION_FIELDS, "turn", "is_st", "tradestatus", "adjustflag")
_SH_INDICES, _SZ_STOCKS, _SZ_INDICES = map(encode_code, ("SH000000", "SZ000000", "SZ399000"))
_CSI300 = 300  # No stock has this number.
_MIN_INDEX_LEVEL, _MIN_INDEX_AMOUNT, _MIN_INDEX_VOLUME = 400, 1e10, 1e9


def find_index_rows(code_ids: np.ndarray) -> np.ndarray:
    thousands = code_ids // 1000
    return (thousands == _SH_INDICES // 1000) | (thousands == _SZ_INDICES // 1000)


def convert_to_columns(layout: Layout, rows: pl.DataFrame, adjustflag: int | None) -> Columns:
    """Writable arrays. `has_prices` is 1 on the rows of a file with a bar's prices, and is absent for other files."""
    names = [name for name in (*BARS.columns, "is_bare") if name in rows.columns]
    columns = {}
    for name in names:
        values = rows[name].cast(pl.Float32) if name in _SINGLE_PRECISION else rows[name]
        columns[name] = values.to_numpy(writable=True)
        if name in BARS.numbers:
            columns[name][np.isinf(columns[name])] = np.nan
    if layout.schema is BARS:
        columns["has_prices"] = np.ones(rows.height, np.float32)
        if flag := layout.adjustflag or adjustflag:
            flags = columns.setdefault("adjustflag", np.full(rows.height, np.nan, np.float32))
            flags[np.isnan(flags)] = flag
    return columns


def normalise_file(columns: Columns, layout: Layout, name: str) -> None:
    """Change `columns`, the rows of the file `name`, in place."""
    if "is_bare" in columns:
        _resolve_bare_indices(columns, name)
    units = get_vendor_units(layout.columns)
    if layout.schema is BARS:
        if any(column.header.strip().lower() == "factor" for column in layout.columns):
            _restore_raw_prices(columns)
        is_index = find_index_rows(columns["code"])
        stocks = {key: values[~is_index] for key, values in columns.items()} if is_index.any() else columns
        if len(stocks["code"]):
            units = infer_units(stocks, units, float(stocks["adjustflag"][0]) if "adjustflag" in stocks else None)
        if "volume" in columns and not (is_blank := np.isnan(columns["volume"])).all():
            columns["volume"][is_blank] = 0
    for key, unit in (units or SHARES)._asdict().items():
        if key in columns and unit != 1:
            columns[key] *= unit


def _resolve_bare_indices(columns: Columns, name: str) -> None:
    """A bare 000905 is a Shenzhen stock or a Shanghai index; the file name or the size of the values decides."""
    code_ids = columns["code"]
    is_ambiguous = columns["is_bare"] & (code_ids // 1000 == _SZ_STOCKS // 1000)
    named_code = find_code_in_file_name(name) if has_exchange(name) else None
    for number in (np.unique(code_ids[is_ambiguous]) % 1000).tolist():
        if named_code and int(named_code[2:]) == number:
            is_index = named_code.startswith("SH")
        else:
            is_index = number == _CSI300 or _has_index_values(columns, is_ambiguous & (code_ids % 1000 == number))
        if is_index:
            code_ids[is_ambiguous & (code_ids == _SZ_STOCKS + number)] = _SH_INDICES + number


def _has_index_values(columns: Columns, rows: np.ndarray) -> bool:
    if "open" not in columns or not columns["close"][rows].min() > _MIN_INDEX_LEVEL:
        return False
    if "adjustflag" in columns and columns["adjustflag"][rows][0] == RAW:
        return True
    for name, minimum in {"amount": _MIN_INDEX_AMOUNT, "volume": _MIN_INDEX_VOLUME}.items():
        if name in columns and np.median(columns[name][rows]) > minimum:
            return True
    if "amount" in columns or "adjustflag" in columns:
        return False
    number = f"{columns['code'][rows][0] % 1000:06}"
    raise InputError(
        f"the code {number} with prices above {_MIN_INDEX_LEVEL} may be the index SH{number} or the back-adjusted "
        f"stock SZ{number}. Put the exchange in the code column or the file name."
    )


def _restore_raw_prices(columns: Columns) -> None:
    """Qlib's own CSV files hold price * factor and volume / factor."""
    factor = columns["adj_factor"]
    raw = {name: columns[name] / np.where(factor > 0, factor, np.nan) for name in PRICES}
    if find_off_tick_rows(columns).mean() > 0.5 and find_off_tick_rows(raw).mean() < 0.1:
        for name, prices in raw.items():
            columns[name][:] = prices.round(2)
        if "volume" in columns:
            columns["volume"][:] = (columns["volume"] * factor).round()
