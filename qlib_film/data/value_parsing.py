"""Parse dates and numbers in the formats that spreadsheets write, and refuse ambiguous values."""

from contextlib import suppress
from datetime import date

import polars as pl

from qlib_film.errors import InputError

EARLIEST, LATEST = date(1990, 1, 1), date(2099, 12, 31)
BLANKS = ["", "nan", "none", "null", "na", "n/a", "#n/a", "<na>", "nat", "-", "--"]
TOTAL_LABELS = ["total", "totals", "sum", "合计", "总计", "汇总", "小计"]
PERCENT_COLUMNS = ("pct_chg", "turn", "weight")

_DAYS_ALLOWED = range((EARLIEST - date(1970, 1, 1)).days, (LATEST - date(1970, 1, 1)).days + 1)
_SPREADSHEET_DAY_OF_1970 = 25569
_TIME_OF_DAY = r"[T ]\d{1,2}:\d{2}.*$"
_DATE_ORDERS = (
    ("%Y-%m-%d", "%Y%m%d", "%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y", "%d-%b-%y", "spreadsheet"),
    ("%m-%d-%Y", "%m-%d-%y"),
    ("%d-%m-%Y", "%d-%m-%y"),
    ("%y-%m-%d",),
)
_NUMBER_WORDS = {"true": "1", "false": "0", "是": "1", "否": "0", "inf": None, "-inf": None}
_POINT_NUMBER = r"^[+-]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?(e[+-]?\d+)?%?$"
_COMMA_NUMBER = r"^[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?(e[+-]?\d+)?%?$"


def make_cell_error(text: pl.Series, is_invalid: pl.Series, remedy: str) -> InputError:
    row = is_invalid.arg_true()[0]
    return InputError(f"data row {row + 1} has {text[row]!r} in column {text.name}. {remedy}")


def _parse_date_format(parts: pl.Series, date_format: str) -> pl.Series:
    if date_format == "spreadsheet":
        dates = (parts.str.extract(r"^(\d{5})$").cast(pl.Int32) - _SPREADSHEET_DAY_OF_1970).cast(pl.Date)
    else:
        dates = parts.str.to_date(date_format, strict=False, cache=False)
    days = dates.to_physical()
    # Far cheaper than the query below.
    if days.count() and days.min() in _DAYS_ALLOWED and days.max() in _DAYS_ALLOWED:
        return dates
    return dates.set(~dates.is_between(EARLIEST, LATEST).fill_null(True), None)


def parse_dates(text: pl.Series) -> pl.Series:
    """One order of day, month and year must fit the whole column, and no other."""
    iso = _parse_date_format(text, "%Y-%m-%d")
    if iso.null_count() == text.null_count():
        return iso
    distinct = text.unique()
    with suppress(InputError):
        return text.replace_strict(distinct, _parse_other_dates(distinct), return_dtype=pl.Date)
    return _parse_other_dates(text)  # Raises again, with the row number in `text`.


def _parse_other_dates(text: pl.Series) -> pl.Series:
    parts = text.str.replace(_TIME_OF_DAY, "").str.replace(r"^(\d{5}|\d{8})\.0$", "$1")
    parts = parts.str.replace_all(r"[^0-9A-Za-z]+", "-").str.strip_chars("-")
    plain, *others = (
        pl.select(pl.coalesce(_parse_date_format(parts, f) for f in forms)).to_series() for forms in _DATE_ORDERS
    )
    readings = [plain.fill_null(other).alias(text.name) for other in others]
    fitting = [dates for dates in readings if dates.null_count() == text.null_count()]
    if not fitting:
        closest = min(readings, key=pl.Series.null_count)
        raise make_cell_error(
            text, closest.is_null() & text.is_not_null(), "Write dates as YYYY-MM-DD, from 1990 to 2099."
        )
    for other in fitting[1:]:
        if (differs := fitting[0] != other).any():
            raise make_cell_error(text, differs, "The order of day and month is ambiguous; write dates as YYYY-MM-DD.")
    return fitting[0]


def _uses_decimal_comma(text: pl.DataFrame) -> bool:
    """One convention holds for a whole file; the numbers that fit only one decide."""
    point, comma = (text.select(pl.all().str.contains(pattern)) for pattern in (_POINT_NUMBER, _COMMA_NUMBER))
    only_point = sum(int((p & ~c).sum()) for p, c in zip(point, comma, strict=True))
    only_comma = sum(int((c & ~p).sum()) for p, c in zip(point, comma, strict=True))
    for column, fits in zip(text, comma if only_comma > only_point else point, strict=True):
        if not fits.all():
            raise make_cell_error(
                column, ~fits, "Expected a number, written like the others in the file, or an empty cell."
            )
        if only_point == only_comma and (has_comma := column.str.contains(",")).any():
            raise make_cell_error(column, has_comma, "The comma may mark decimals or thousands; save plain numbers.")
    return only_comma > only_point


def trim_cells(rows: pl.DataFrame) -> pl.DataFrame:
    """Normalise full-width characters, strip whitespace and a spreadsheet's ="..." guard, and set BLANKS to null."""
    cell = pl.col(pl.String).str.normalize("NFKC").str.strip_chars().str.replace(r'^="(.*)"$', "$1")
    return rows.with_columns(pl.when(~cell.str.to_lowercase().is_in(BLANKS)).then(cell))


def parse_numbers(text: pl.DataFrame) -> pl.DataFrame:
    cell = pl.all().str.normalize("NFKC").str.to_lowercase()
    cell = cell.str.replace_all(r"[\s'\u2019\u00a5]", "").str.replace("\u2212", "-")
    cell = cell.str.replace(r"^\((.*)\)$", "-$1").replace(_NUMBER_WORDS)
    text = text.select(cell)
    thousands, decimal = (".", ",") if _uses_decimal_comma(text) else (",", ".")
    columns = []
    for column in text:
        digits = column.str.replace_all(thousands, "", literal=True).str.replace(decimal, ".", literal=True)
        numbers = digits.str.strip_suffix("%").cast(pl.Float64, strict=False)
        if column.name not in PERCENT_COLUMNS:
            numbers = (numbers / 100).zip_with(digits.str.ends_with("%").fill_null(False), numbers)
        columns.append(numbers)
    return pl.DataFrame(columns)
