"""Parse the contents of a file into a typed table whose `code` column holds integer ids."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import polars as pl

from qlib_film.data import value_parsing
from qlib_film.data.columns import MARKET_COLUMNS, Column, require_distinct_columns, resolve_columns
from qlib_film.data.headers import find_header, read_rows, split_line
from qlib_film.data.tables import BARS, CALENDAR, DAILY_VALUES, SPANS, TableSchema, identify_table
from qlib_film.errors import InputError
from qlib_film.market.codes import encode_code, find_code_in_file_name, has_exchange, parse_code

EXTRA_PREFIX = "extra:"
"""Marks a DAILY_VALUES column that no schema defines; it stays text."""

# What pandas and yfinance write above a date index.
_INDEX_HEADER = re.compile(r"|unnamed: ?0|index|__index_level_0__|price", re.IGNORECASE)
_YFINANCE_SUBHEADER = re.compile(rb"(?:(?:Ticker|Date)\W[^\n]*\n){2}")
_ADJUSTFLAG_TITLES = {"后复权": 1, "前复权": 2, "不复权": 3}


class Layout(NamedTuple):
    schema: TableSchema
    columns: tuple[Column, ...]
    separator: str = ""
    has_header: bool = True
    adjustflag: int | None = None
    """As stated in a title line."""

    def get_column_names(self) -> list[str]:
        """One distinct name per column; those of unused columns start with an underscore."""
        names: list[str] = []
        for index, column in enumerate(self.columns):
            is_extra = self.schema is DAILY_VALUES and not column.name and not _INDEX_HEADER.fullmatch(column.header)
            name = EXTRA_PREFIX + re.sub(r"\W+", "_", column.header.lower()).strip("_") if is_extra else column.name
            is_used = name and name not in names and (is_extra or name in self.schema.columns)
            names.append(str(name) if is_used else f"_{index}")
        return names


def make_layout(headers: Sequence[str], separator: str = "") -> Layout | None:
    columns = resolve_columns(headers, MARKET_COLUMNS)
    names = {column.name for column in columns if column.name}
    # Words in a title are not column names, unless nearly all of them are.
    if not columns or (separator == " " and len(names) < 0.75 * len(columns)):
        return None
    if "date" not in names and names & {"close", "code"} and not (len(names) > 1 and _is_dated(names)):
        index = next((index for index, cell in enumerate(headers) if _INDEX_HEADER.fullmatch(cell.strip())), None)
        if index is not None and ("close" in names or names == {"code"}):
            columns = (*columns[:index], Column(headers[index], "date", None), *columns[index + 1 :])
            names.add("date")
    schema = identify_table(names)
    if not schema:
        return None
    if schema is DAILY_VALUES and "close" not in names:
        # Without prices, `factor` and `change` are a user's own columns.
        is_own = [column.header.strip().lower() in ("factor", "change") for column in columns]
        columns = tuple(c._replace(name=None) if own else c for c, own in zip(columns, is_own, strict=True))
    require_distinct_columns(columns, schema.columns)
    return Layout(schema, columns, separator)


def _is_dated(names: set[str]) -> bool:
    return any(name.endswith("_date") or name == "start" for name in names)


@lru_cache(maxsize=256)
def _parse_header(line: str) -> Layout | None:
    for separator, cells in split_line(line):
        if layout := make_layout(cells, separator):
            return layout
        if len(cells) == 3 and parse_code(cells[0]):
            with suppress(InputError):
                value_parsing.parse_dates(pl.Series(cells[1:]))
                return Layout(SPANS, resolve_columns(SPANS.marks, MARKET_COLUMNS), separator, has_header=False)
    return None


def _parse_specific_header(line: str) -> Layout | None:
    layout = _parse_header(line)
    return layout if layout and layout.has_header and layout.schema is not DAILY_VALUES else None


def find_layout(text: bytes) -> tuple[Layout, bytes] | None:
    """The layout of the table in `text` and its rows, or None if it holds no known table."""
    found = find_header(text, _parse_header)
    if not found:
        return None
    if found[0].schema is DAILY_VALUES:  # A title such as `Date,2021-03-01` also matches that schema.
        found = find_header(text, _parse_specific_header) or found
    layout, title, body = found
    if layout.has_header:
        body = body.partition(b"\n")[2]
        if subheader := _YFINANCE_SUBHEADER.match(body):
            body = body[subheader.end() :]
    adjustflag = next((flag for word, flag in _ADJUSTFLAG_TITLES.items() if word.encode() in title), None)
    return layout._replace(adjustflag=adjustflag), body


def read_text_rows(layout: Layout, bodies: Sequence[bytes]) -> pl.DataFrame:
    names = layout.get_column_names()
    used = [name for name in names if not name.startswith("_")]
    try:
        schema = {name: pl.Float64 if name in layout.schema.numbers else pl.String for name in names}
        return read_rows(bodies, layout.separator, schema, used)
    except pl.exceptions.ComputeError:
        return read_rows(bodies, layout.separator, dict.fromkeys(names, pl.String), used)


def select_frame_rows(layout: Layout, frame: pl.DataFrame) -> pl.DataFrame:
    named = zip(frame.columns, layout.get_column_names(), strict=True)
    return pl.DataFrame([frame[header].alias(name) for header, name in named if not name.startswith("_")])


def parse_table(layout: Layout, rows: pl.DataFrame, name: str) -> pl.DataFrame:
    """Convert the cells of one file, dropping empty rows, footnotes, totals and repeated headers if it has any."""
    try:
        return convert_cells(layout, rows, [name], [rows.height])
    except InputError:
        rows = value_parsing.trim_cells(rows).filter(pl.sum_horizontal(pl.all().is_not_null()) > 1)
        date_name = layout.schema.dates[0]
        header = next(column.header for column in layout.columns if column.name == date_name)
        rows = rows.filter(pl.col(date_name).cast(pl.String).ne_missing(header.strip()))
        labels = pl.col(rows.select(date_name, pl.col("^code$")).columns).cast(pl.String).str.to_lowercase()
        rows = rows.filter(~pl.any_horizontal(labels.is_in(value_parsing.TOTAL_LABELS)).fill_null(False))
        return convert_cells(layout, rows, [name], [rows.height])


def convert_cells(layout: Layout, rows: pl.DataFrame, names: list[str], row_counts: list[int]) -> pl.DataFrame:
    """Convert the rows of the files `names`, which contributed `row_counts` rows each."""
    table, types = layout.schema, rows.schema
    columns = [_parse_date_column(rows[name]) for name in table.dates if name in types]
    if table in (BARS, DAILY_VALUES) and columns[0].has_nulls():
        row = columns[0].is_null().arg_true()[0]
        raise InputError(f"data row {row + 1} has no date. Fill it in or delete the row.")
    numbers = [name for name in table.numbers if name in types]
    if text_numbers := [name for name in numbers if types[name] == pl.String]:
        columns += value_parsing.parse_numbers(rows[text_numbers]).get_columns()
    columns += [rows[name].cast(pl.Float64) for name in numbers if types[name] not in (pl.String, pl.Float64)]
    columns += [rows[name].cast(pl.String).str.strip_chars() for name in table.texts if name in types]
    if table is not CALENDAR:
        columns += _parse_code_column(rows, names, row_counts, mark_bare=table in (BARS, DAILY_VALUES))
    units = [pl.col(c.name) * c.unit for c in layout.columns if c.name in ("volume", "amount") and c.unit]
    return rows.with_columns(columns).with_columns(units if table in (BARS, DAILY_VALUES) else [])


def _parse_date_column(column: pl.Series) -> pl.Series:
    return column.dt.date() if column.dtype.is_temporal() else value_parsing.parse_dates(column.cast(pl.String))


def _parse_code_column(rows: pl.DataFrame, names: list[str], row_counts: list[int], mark_bare: bool) -> list[pl.Series]:
    """The `code` column and, with `mark_bare`, `is_bare`: whether the code was written without its exchange."""
    if "code" in rows.columns:
        text = rows["code"].cast(pl.String)
        runs = text.rle().struct
        spellings, run_lengths = runs.field("value"), runs.field("len").to_numpy()
        distinct = spellings.unique()
        codes = [parse_code(spelling or "") for spelling in distinct]
        if None in codes:
            is_bad = text.eq_missing(distinct[codes.index(None)])
            raise value_parsing.make_cell_error(text, is_bad, "Expected a code such as sh.600000.")
        indices = spellings.replace_strict(distinct, np.arange(len(distinct)), return_dtype=pl.Int64).to_numpy()
        texts = distinct.to_list()
    else:
        codes, texts = [find_code_in_file_name(name) for name in names], names
        if None in codes:
            raise InputError(
                "it has no code column, and no code in its name. Add the column, or name it sh.600000.csv."
            )
        indices, run_lengths = np.arange(len(names)), np.array(row_counts)
    ids = np.array([encode_code(str(code)) for code in codes], np.int32)
    columns = [pl.Series("code", ids[indices.astype(int)].repeat(run_lengths))]
    if mark_bare and (is_bare := np.array([not has_exchange(text) for text in texts], bool)).any():
        columns.append(pl.Series("is_bare", is_bare[indices].repeat(run_lengths)))
    return columns
