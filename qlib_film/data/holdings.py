"""Read an account's holdings as brokers and trading terminals export them."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import polars as pl

from qlib_film.data.columns import HOLDINGS_COLUMNS, Column, require_distinct_columns, resolve_columns
from qlib_film.data.files import Content, name_file_in_errors, read_contents
from qlib_film.data.headers import find_header, read_rows, split_line
from qlib_film.data.value_parsing import TOTAL_LABELS, trim_cells
from qlib_film.errors import InputError
from qlib_film.market.codes import is_a_share, parse_code

_HONG_KONG_CODE = re.compile(r"'?0\d{4}|\d{4,5}\.HK|HK\W?\d{4,5}", re.IGNORECASE)
_HONG_KONG_MARKET = re.compile(r"港|HK", re.IGNORECASE)
# A share count is an integer, so a separator before three digits groups thousands.
_SHARE_COUNT = re.compile(r"(\d{1,3}(?:[,' ]\d{3})+|\d+)(?:\.0*|,00?)?股?|\d(?:\.\d+)?e\+?\d\d?", re.IGNORECASE)


class Holdings(NamedTuple):
    shares: dict[str, int]
    sellable: dict[str, int]
    """By code; equal to `shares` if the file has no such column."""
    ignored: list[str]
    """Funds, bonds and other securities that are not Shanghai or Shenzhen A shares."""


def read_holdings(path: Path | str) -> Holdings:
    """Rows of one stock are summed. A stock's row that cannot be read raises InputError."""
    path = Path(path).expanduser()
    shares: Counter[str] = Counter()
    sellable: Counter[str] = Counter()
    ignored = []
    with name_file_in_errors(path):
        tables = [rows for content in read_contents(path) if (rows := _read_table(content)) is not None]
        if not tables:
            raise InputError("it holds no table with a code column and a shares column, such as 证券代码 and 股票余额.")
        for rows in tables:
            for row_number, row in enumerate(rows.iter_rows(named=True), 1):
                if not _is_position(row):
                    continue
                code = _parse_position_code(row, row_number)
                if not is_a_share(code):
                    ignored.append(code)
                    continue
                counts = [_parse_share_count(row, name, row_number) for name in ("shares", "sellable") if name in row]
                shares[code] += counts[0]
                sellable[code] += min(counts)
    held = {code: count for code, count in shares.items() if count}
    return Holdings(held, {code: sellable[code] for code in held}, list(dict.fromkeys(ignored)))


def _resolve_holdings_columns(headers: list[str]) -> tuple[Column, ...] | None:
    columns = resolve_columns(headers, HOLDINGS_COLUMNS)
    if not {"code", "shares"} <= {column.name for column in columns}:
        return None
    require_distinct_columns(columns, ("code", "shares", "sellable"))
    return columns


def _parse_header(line: str) -> tuple[str, tuple[Column, ...]] | None:
    for separator, cells in split_line(line):
        if columns := _resolve_holdings_columns(cells):
            return separator, columns
    return None


def _read_table(content: Content) -> pl.DataFrame | None:
    """The known columns, as trimmed text."""
    if isinstance(content.data, pl.DataFrame):
        columns, rows = _resolve_holdings_columns(content.data.columns), content.data.cast(pl.String)
    elif found := find_header(b"".join(content.data), _parse_header):
        (separator, columns), _, text = found
        header, _, body = text.partition(b"\n")
        schema = {str(index): pl.String for index in range(len(columns))}
        rows = read_rows([body.replace(header + b"\n", b"\n")], separator, schema, list(schema))
    else:
        return None
    named = {column.name: values for column, values in zip(columns or (), rows, strict=False) if column.name}
    return trim_cells(pl.DataFrame(named)) if named else None


def _is_position(row: dict[str, str | None]) -> bool:
    """False for an empty row, a footnote and a total."""
    if parse_code(row["code"] or ""):
        return True
    return bool(row["shares"]) and not any((cell or "").lower().rstrip(":") in TOTAL_LABELS for cell in row.values())


def _parse_position_code(row: dict[str, str | None], row_number: int) -> str:
    text = row["code"] or ""
    if text and (_HONG_KONG_CODE.fullmatch(text) or _HONG_KONG_MARKET.search(row.get("market") or "")):
        return "HK" + re.sub(r"\D", "", text).zfill(5)
    if code := parse_code(text):
        return code
    raise InputError(f"data row {row_number} has the code {text!r}. Expected a code such as 600000 or 600000.SH.")


def _parse_share_count(row: dict[str, str | None], name: str, row_number: int) -> int:
    text = row[name] or ""
    if match := _SHARE_COUNT.fullmatch(text):
        return int(re.sub(r"\D", "", match[1])) if match[1] else round(float(text))
    raise InputError(
        f"data row {row_number} has {text or 'no value'} in the {name} column for {row['code']}. "
        "Expected a whole number from 0."
    )
