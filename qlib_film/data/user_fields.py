"""Turn a user's table of date, code and values into fields, with an availability lag."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from qlib_film.data.adjust import DERIVED_FIELDS
from qlib_film.data.quality_log import DataQualityLog
from qlib_film.data.reports import TRAILING_YEAR
from qlib_film.data.source import TablePart
from qlib_film.data.table_parser import EXTRA_PREFIX
from qlib_film.data.tables import COPIED_FIELDS, REPORT_FIELDS
from qlib_film.data.timelines import Timeline, apply_renames, make_timeline
from qlib_film.data.value_parsing import parse_numbers, trim_cells
from qlib_film.defaults import FIELD_LAG
from qlib_film.errors import InputError
from qlib_film.market.codes import decode_code

USER_FIELDS_DIRECTORY = "user_fields"
_RESERVED_NAMES = {*DERIVED_FIELDS, *COPIED_FIELDS, *REPORT_FIELDS, *TRAILING_YEAR.values(), "industry"}
# The default max_age in trading days, by the usual number of calendar days between a stock's rows.
_MAX_AGE_BY_SPACING = {4: 1, 10: 5, 45: 23, 135: 130, np.inf: 260}


class FieldTiming(NamedTuple):
    lag: int
    """Trading days from a row's date to the first day that shows it; 0 is the date itself."""
    max_age: int
    """The number of trading days that show a row, unless a later one replaces it."""


def collect_user_fields(parts: list[TablePart], quality_log: DataQualityLog) -> dict[str, pl.DataFrame]:
    """Each numeric column that no schema defines, as rows of code, date and value."""
    frames = defaultdict(list)
    for part in parts:
        if set(part.rows.columns) <= {"code", "date", "file", "is_bare"}:
            quality_log.add("files skipped, as they have dates and codes but no values", part.name)
        for column in (name for name in part.rows.columns if name.startswith(EXTRA_PREFIX)):
            name = column.removeprefix(EXTRA_PREFIX)
            try:
                if name in _RESERVED_NAMES or not name.isidentifier():
                    raise InputError("the name is that of a built-in field or starts with a digit; rename the column")
                frames[name].append(
                    part.rows.select("code", "date", value=_parse_values(part.rows[column].alias(name)))
                )
            except InputError as error:
                quality_log.add("columns skipped", f"{name} in {part.name} ({error})")
    fields = {}
    for name, rows in ((name, pl.concat(parts).unique()) for name, parts in frames.items() if parts):
        if (duplicates := rows.filter(rows.select("code", "date").is_duplicated()).sort("code", "date")).height:
            code_id, date, _ = duplicates.row(0)
            quality_log.add("columns skipped", f"{name} (it has two values for {decode_code(code_id)} on {date})")
        elif rows["value"].count():
            fields[name] = rows
    return fields


def _parse_values(cells: pl.Series) -> pl.Series:
    if cells.dtype.is_temporal() or cells.dtype.is_nested():
        raise InputError(f"expected numbers, found {cells.dtype}")
    values = None
    with suppress(pl.exceptions.PolarsError):
        values = cells.cast(pl.String if cells.dtype == pl.Categorical else cells.dtype).cast(pl.Float32)
    if values is None:
        values = parse_numbers(trim_cells(cells.cast(pl.String).to_frame())).to_series().cast(pl.Float32)
    return values.set(~values.is_finite().fill_null(True), None)


def choose_timing(rows: pl.DataFrame, stored: FieldTiming | None, lag: int | None, max_age: int | None) -> FieldTiming:
    """An explicit `lag` or `max_age` overrides the stored timing, which overrides the defaults."""
    if stored is None:
        spacing = rows.select(pl.col("date").diff().over("code").dt.total_days().median()).item() or 0
        stored = FieldTiming(FIELD_LAG, next(age for limit, age in _MAX_AGE_BY_SPACING.items() if spacing <= limit))
    return FieldTiming(stored.lag if lag is None else lag, max_age or stored.max_age)


def build_user_timeline(
    name: str, rows: pl.DataFrame, timing: FieldTiming, renamed: dict[int, int], days: np.ndarray
) -> Timeline:
    rows = apply_renames(rows, renamed, ["date"])
    dates = rows["date"].to_numpy()
    starts = np.searchsorted(days, dates, side="right") + timing.lag - 1 if timing.lag else np.searchsorted(days, dates)
    # Before the calendar's first day, weekdays stand in for trading days; they may only hasten expiry.
    is_early = dates < days[0]
    stops = starts + timing.max_age
    stops[is_early] -= np.busday_count(dates[is_early] + bool(timing.lag), days[0])
    return replace(make_timeline(rows, ["value"], starts, stops), fields=[name])
