"""Evaluate expressions to arrays, and answer questions about them."""

import difflib
from collections.abc import Sequence

import numpy as np

from qlib_film.errors import InputError
from qlib_film.expressions import operators
from qlib_film.expressions.engine import Consumer, Evaluator
from qlib_film.expressions.graph import Source, sort_topologically
from qlib_film.expressions.kernels import scatter_rows
from qlib_film.expressions.libraries import NAMED_EXPRESSIONS
from qlib_film.expressions.parser import parse_expression
from qlib_film.market.reader import Pool, QlibDataReader


def get_required_fields(expression: str) -> list[str]:
    """Return the fields that `expression` reads from each stock. Raises InputError if it is invalid.

    >>> get_required_fields("CSRank(turn20) * Corr($change, Mask($amount, 'SH000300'), 60)")
    ['turn', 'change']
    """
    nodes = sort_topologically([parse_expression(expression)], lambda node: node.operation is Source.INSTRUMENT)
    return [str(node.detail) for node in nodes if node.operation is Source.FIELD]


def is_market_wide(expression: str) -> bool:
    """Return whether `expression` is equal for all stocks by construction, like an index's return."""
    return parse_expression(expression).operation is Source.MARKET


def is_category(expression: str) -> bool:
    """Return whether `expression` is the industry, whose numbers are labels."""
    return operators.is_category(parse_expression(expression))


def check_expressions(reader: QlibDataReader, expressions: dict[str, str], codes: list[str], remedy: str) -> None:
    """Raise InputError, naming the feature, if an expression is invalid or needs a field that the data lacks."""
    users: dict[str, str] = {}
    for name, expression in expressions.items():
        try:
            users = dict.fromkeys(get_required_fields(expression), name) | users
        except InputError as error:
            raise InputError(f"Feature {name}: {error}" if name != expression else str(error)) from None
    if missing := [field for field in users if not reader.has_field(field, codes)]:
        name = users[missing[0]]
        is_word = expressions[name].isidentifier() and expressions[name] not in NAMED_EXPRESSIONS
        nearest = difflib.get_close_matches(expressions[name], NAMED_EXPRESSIONS, n=1) if is_word else []
        hint = f" Did you mean the built-in {nearest[0]!r}?" if nearest else ""
        reader.require_fields(missing, codes, f"Feature {name} needs {missing[0]}.{hint} {remedy}")


def evaluate_blocks(
    reader: QlibDataReader,
    expressions: Sequence[str],
    codes: Sequence[str],
    days: np.ndarray,
    pool: Pool | None,
    consume: Consumer,
) -> None:
    """Pass the values on `days`, increasing calendar indices, to `consume`. Days outside the calendar are NaN."""
    roots, days = [parse_expression(expression) for expression in expressions], np.asarray(days, np.int64)
    if (np.diff(days) <= 0).any():
        raise ValueError("days must be strictly increasing.")
    first, stop = np.searchsorted(days, [0, len(reader.days)]).tolist()
    for outside in (slice(0, first), slice(stop, len(days))):
        if day_count := outside.stop - outside.start:
            missing = np.full((1, len(codes), day_count), np.nan)
            for index in range(len(roots)):
                consume(np.array([index]), outside, slice(0, len(codes)), missing)

    def consume_shifted(indices: np.ndarray, columns: slice, stocks: slice, values: np.ndarray) -> None:
        consume(indices, slice(first + columns.start, first + columns.stop), stocks, values)

    if roots and len(codes) and first < stop:
        Evaluator(reader, list(codes), days[first:stop], pool).run(roots, consume_shifted)


def evaluate_panel(
    reader: QlibDataReader,
    expressions: Sequence[str],
    codes: Sequence[str],
    start: int,
    stop: int,
    pool: Pool | None = None,
    *,
    days: np.ndarray | None = None,
) -> np.ndarray:
    """Return float32 (expressions, codes, days) for the calendar indices from `start` up to `stop`.

    `days`, increasing calendar indices, limits the result to those days. `pool` gives the members for cross-sectional
    operators, whether or not they are in `codes`; by default the members are `codes`. A missing field is NaN.
    """
    days = np.arange(start, stop) if days is None else days
    panel = np.empty((len(expressions), len(codes), len(days)), np.float32)

    def store(indices: np.ndarray, columns: slice, stocks: slice, values: np.ndarray) -> None:
        is_all = len(indices) == len(panel)
        panel[slice(None) if is_all else indices, stocks, columns] = values

    evaluate_blocks(reader, expressions, codes, days, pool, store)
    return panel


def evaluate_rows(
    reader: QlibDataReader,
    expressions: Sequence[str],
    codes: Sequence[str],
    days: np.ndarray,
    pool: Pool | None,
    row_indices: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out` (rows, expressions). `row_indices` (codes, days) gives each cell's row, or -1 to skip the cell."""

    def store(indices: np.ndarray, columns: slice, stocks: slice, values: np.ndarray) -> None:
        scatter_rows(values, np.ascontiguousarray(row_indices[stocks, columns], np.int64), indices, out)

    evaluate_blocks(reader, expressions, codes, days, pool, store)
