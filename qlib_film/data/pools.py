"""The whole-market pools and their equal-weighted benchmark, from what was known on each day."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from qlib_film.data.delisting import DELISTING_PERIOD_DAYS, find_delisting_starts
from qlib_film.data.quality_log import DataQualityLog
from qlib_film.data.series import get_series_path, read_series
from qlib_film.data.tables import PRICES
from qlib_film.data.units import Columns
from qlib_film.market.calendar import Calendar
from qlib_film.market.codes import decode_code

BENCHMARK = "CSI_ALL_EW"
MARKET_POOLS = ("all", "csi_all", "csi_all_annual")
MIN_TRADED_DAYS = 60
_INITIAL_LEVEL = 1000.0


class MarketPools(NamedTuple):
    pools: dict[str, pl.DataFrame]
    """Spans of code id, first and last day."""
    benchmark: Columns


def build_market_pools(
    root: Path,
    calendar: Calendar,
    stocks: np.ndarray,
    delisting_dates: dict[int, np.datetime64 | None],
    quality_log: DataQualityLog,
    first_logged_day: int,
) -> MarketPools:
    """Read the series under `root` for `stocks`, the state records of the stocks that have traded.

    A stock whose rows stop is logged only if its last row is on `first_logged_day` or later.
    """
    day_count = len(calendar.days)
    month_ends, year_ends = (np.flatnonzero(calendar.find_period_ends(unit)[:-1]) for unit in "MY")
    # Month m follows month_ends[m]; the days up to the first month-end belong to none.
    month_lengths = np.diff(month_ends, append=day_count - 1)
    growth_sums, member_counts = np.zeros(day_count), np.zeros(len(month_ends))
    spans: dict[str, list[tuple[int, int, int]]] = {name: [] for name in MARKET_POOLS}
    for code_id, first_row_day, last_row_day in stocks[["code", "first_row_day", "last_row_day"]].tolist():
        code = decode_code(code_id)
        days, close, is_member, is_delisting = _read_membership(root, code, calendar.days)
        has_evidence = is_delisting or last_row_day > days[-1]  # BaoStock ends a history with a suspended row.
        last_day = last_row_day if has_evidence else day_count - 1
        if code_id in delisting_dates:
            date = delisting_dates[code_id]
            last_day = day_count - 1 if date is None else max(days[-1], calendar.days.searchsorted(date, "right") - 1)
        if first_logged_day <= last_row_day < last_day == day_count - 1:
            kind = "stocks kept as suspended, as their rows stop with no evidence of delisting"
            quality_log.add(kind, f"{code} after {calendar.days[last_row_day]}")
        elif first_logged_day <= last_day < day_count - 1 and code_id not in delisting_dates:
            kind = "stocks taken as delisted, as their rows end suspended or in a delisting period"
            quality_log.add(kind, f"{code} {calendar.days[last_day]}")

        # Membership on days that the stock traded; it has none at a period's end while suspended.
        traded_member = np.zeros(day_count, bool)
        traded_member[days] = is_member
        spans["all"].append((code_id, first_row_day, last_day))
        spans["csi_all"] += _make_spans(code_id, is_member, days, last_day)
        spans["csi_all_annual"] += _make_spans(code_id, traded_member[year_ends], year_ends + 1, last_day)

        is_held = traded_member[month_ends]
        if len(held := is_held.nonzero()[0]):
            months = slice(held[0], held[-1] + 1)
            filled = close.repeat(np.append(days[1:], day_count) - days)
            scales = (is_held[months] / filled[month_ends[months] - days[0]].astype(float)).repeat(
                month_lengths[months]
            )
            start = month_ends[held[0]] + 1
            growth_sums[start : start + len(scales)] += filled[start - days[0] :][: len(scales)] * scales
            member_counts += is_held
    schema = {"code": pl.Int32, "first": pl.Int64, "last": pl.Int64}
    pools = {name: pl.DataFrame(rows, schema, orient="row") for name, rows in spans.items() if rows}
    return MarketPools(pools, _compound_benchmark(growth_sums, member_counts, month_ends, month_lengths))


def _read_membership(root: Path, code: str, calendar: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
    """The traded days, with their closes and membership of csi_all, and whether they end in a delisting period."""
    get_path = partial(get_series_path, root, code)
    first_day, close = read_series(get_path("close"))
    offsets = np.isfinite(close).nonzero()[0]
    days, close, is_st = offsets + first_day, close[offsets], read_series(get_path("is_st"))[1][offsets] == 1
    is_member = ~is_st
    is_member[:MIN_TRADED_DAYS] = False
    starts = find_delisting_starts(
        code, days, calendar, close, is_st, lambda row: read_series(get_path("factor"))[1][offsets[row]]
    )
    for row in starts:
        is_member[row : row + DELISTING_PERIOD_DAYS] = False
    return days, close, is_member, bool(starts) and starts[-1] + DELISTING_PERIOD_DAYS >= len(days)


def _make_spans(code_id: int, is_member: np.ndarray, days: np.ndarray, last_day: int) -> list[tuple[int, int, int]]:
    """`is_member[i]` holds from `days[i]` until the next of `days`, and at most until `last_day`."""
    edges = days[1:][is_member[1:] != is_member[:-1]].tolist()
    if len(days) and is_member[0]:
        edges.insert(0, int(days[0]))
    stops = [*edges[1::2], last_day + 1]
    return [
        (code_id, first, min(stop - 1, last_day))
        for first, stop in zip(edges[::2], stops, strict=False)
        if first <= last_day
    ]


def _compound_benchmark(
    growth_sums: np.ndarray, member_counts: np.ndarray, month_ends: np.ndarray, month_lengths: np.ndarray
) -> Columns:
    """Equal money in each member at a month-end, held for the month."""
    level = np.full(len(growth_sums), _INITIAL_LEVEL)
    for month_end, length, count in zip(month_ends, month_lengths, member_counts, strict=True):
        month = slice(month_end + 1, month_end + 1 + length)
        level[month] = level[month_end] * (growth_sums[month] / count if count else 1)
    change = level / np.append(level[0], level[:-1]) - 1
    return dict.fromkeys(PRICES, level) | {"factor": np.ones_like(level), "change": change}
