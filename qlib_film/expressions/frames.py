"""Qlib's `D.features`, computed by the engine on the active data directory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from qlib_film.errors import InputError, make_unknown_name_error
from qlib_film.expressions.fields import FieldReader
from qlib_film.expressions.panels import evaluate_rows, get_required_fields
from qlib_film.market.calendar import get_day_range
from qlib_film.market.indexing import build_membership_mask, list_members
from qlib_film.market.reader import Pool, QlibDataReader

# Qlib's standard data lacks this field, and Qlib's own feature sets read it as missing values.
_OPTIONAL_FIELD = "vwap"
_STOCKS_PER_BLOCK = 64


def resolve_instruments(reader: QlibDataReader, instruments: Any, start_time: Any, end_time: Any) -> Pool:
    """Return the pool for a pool's name, a list of codes, a `D.instruments` config or a `D.list_instruments` result."""
    if isinstance(instruments, dict) and "market" in instruments:
        if not instruments.get("filter_pipe"):
            return reader.read_pool(instruments["market"])
        from qlib.data import D

        instruments = D.list_instruments(instruments, start_time, end_time, as_list=False)
    if isinstance(instruments, str):
        return reader.read_pool(instruments)
    if not isinstance(instruments, dict):
        return {code: [(0, len(reader.days) - 1)] for code in instruments}
    ranges = {code: [get_day_range(reader.days, *span) for span in spans] for code, spans in instruments.items()}
    return {code: [(span[0], span[-1]) for span in spans if span] for code, spans in ranges.items()}


def find_qlib_rows(reader: QlibDataReader, pool: Pool, codes: list[str], start: int, stop: int) -> np.ndarray:
    """Return (codes, days): whether Qlib has a row, which it does for a member within its files, suspended or not."""
    has_row, fields = build_membership_mask(pool, codes, start, stop), FieldReader(reader, stop)
    for first in range(0, len(codes), _STOCKS_PER_BLOCK):
        stocks = slice(first, first + _STOCKS_PER_BLOCK)
        has_row[stocks] &= fields.read_block(codes[stocks], "close").build_extent_mask(start, stop)
    return has_row


def evaluate_expressions(
    instruments: Any, fields: Sequence[str], start_time: Any = None, end_time: Any = None, freq: str = "day"
) -> pd.DataFrame:
    """Return the float32 frame of `D.features`, indexed by instrument and datetime, with a column for each of `fields`.

    `instruments` may also be a pool's name. Cross-sectional operators run over each day's members.
    """
    # Imported here because importing Qlib takes seconds, and the rest of the engine does not need it.
    from qlib_film.qlib_adapter import get_active_reader

    if freq != "day":
        raise InputError(f"freq is {freq!r}; expected 'day', the only frequency that the engine supports.")
    if isinstance(fields, str) or not len(fields):
        raise InputError(f"fields is {fields!r}; expected a list with at least one expression.")
    fields, reader = list(fields), get_active_reader()
    required = {field for expression in fields for field in get_required_fields(expression)} - {_OPTIONAL_FIELD}
    pool = resolve_instruments(reader, instruments, start_time, end_time)
    if pool and not reader.has_field("close", list(pool)):
        raise make_unknown_name_error("instrument", next(iter(pool)), reader.read_pool("all"))
    if pool:
        reader.require_fields(sorted(required), list(pool), "Correct the expressions, or convert data that has them.")
    days = get_day_range(reader.days, start_time, end_time)
    days = days or range(0)
    codes = sorted(list_members(pool, days.start, days.stop))
    has_row = find_qlib_rows(reader, pool, codes, days.start, days.stop)
    stocks, columns = np.nonzero(has_row)
    row_indices = np.full(has_row.shape, -1, np.int32)
    row_indices[has_row] = np.arange(len(stocks), dtype=np.int32)
    values = np.empty((len(stocks), len(fields)), np.float32, order="F")
    evaluate_rows(reader, fields, codes, np.array(days), pool, row_indices, values)
    dates = pd.DatetimeIndex(reader.days[days.start : days.stop].astype("datetime64[us]"))
    index = pd.MultiIndex([codes, dates], [stocks, columns], names=["instrument", "datetime"], verify_integrity=False)
    return pd.DataFrame(values, index.remove_unused_levels(), fields, copy=False)
