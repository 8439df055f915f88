"""The input tables, identified by their columns."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from qlib_film.errors import InputError

REPORT_TABLES = {
    "profit": "roeAvg npMargin gpMargin netProfit epsTTM MBRevenue totalShare liqaShare",
    "growth": "YOYEquity YOYAsset YOYNI YOYEPSBasic YOYPNI",
    "operation": "NRTurnRatio NRTurnDays INVTurnRatio INVTurnDays CATurnRatio AssetTurnRatio",
    "balance": "currentRatio quickRatio cashRatio YOYLiability liabilityToAsset assetToEquity",
    "cash_flow": "CAToAsset NCAToAsset tangibleAssetToAsset ebitToInterest CFOToOR CFOToNP CFOToGr",
    "dupont": "dupontROE dupontAssetStoEquity dupontAssetTurn dupontPnitoni dupontNitogr dupontTaxBurden "
    "dupontIntburden dupontEbittogr",
}
BAR_NUMBERS = (
    "open high low close preclose volume amount adjustflag turn tradestatus pctChg peTTM pbMRQ psTTM pcfNcfTTM isST"
)
VALUATION_FIELDS = ("pe_ttm", "pb_mrq", "ps_ttm", "pcf_ncf_ttm")
PRICES = ("open", "high", "low", "close")
COPIED_FIELDS = ("amount", "turn", "is_st", *VALUATION_FIELDS)
"""Bar columns that are stored without adjustment."""

_ACRONYM_RUNS = {"YOYNI": "yoy_ni", "YOYPNI": "yoy_pni", "YOYEPSBasic": "yoy_eps_basic"}


def make_field_name(column: str) -> str:
    """The field name of a BaoStock column.

    >>> [make_field_name(column) for column in ("pcfNcfTTM", "MBRevenue", "YOYNI")]
    ['pcf_ncf_ttm', 'mb_revenue', 'yoy_ni']
    """
    return _ACRONYM_RUNS.get(column) or re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", column).lower()


def _make_field_names(columns: str) -> tuple[str, ...]:
    return tuple(map(make_field_name, columns.split()))


@dataclass(frozen=True)
class TableSchema:
    """A file holds this table if it has all of `marks`."""

    name: str
    marks: tuple[str, ...]
    dates: tuple[str, ...]
    numbers: tuple[str, ...] = ()
    texts: tuple[str, ...] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        return ("code", *self.dates, *self.numbers, *self.texts)


_BAOSTOCK_BAR_FIELDS = _make_field_names(BAR_NUMBERS)
BARS = TableSchema("bars", ("date", *PRICES), ("date",), (*_BAOSTOCK_BAR_FIELDS, "change", "adj_factor", "adj_close"))
DAILY_VALUES = TableSchema("daily values", ("date",), ("date",), BARS.numbers)
"""Dated values without a bar's prices: further bar columns, or a user's own."""
REPORTS = tuple(
    TableSchema(name, ("pub_date", "stat_date"), ("pub_date", "stat_date"), _make_field_names(columns))
    for name, columns in REPORT_TABLES.items()
)
REPORT_FIELDS = frozenset(name for table in REPORTS for name in table.numbers)
CALENDAR = TableSchema("calendar", ("calendar_date", "is_trading_day"), ("calendar_date",), ("is_trading_day",))
SECURITIES = TableSchema("securities", ("code", "ipo_date"), ("ipo_date", "out_date"), texts=("name",))
INDUSTRY = TableSchema("industry", ("code", "update_date", "industry"), ("update_date",), texts=("industry",))
NAME_HISTORY = TableSchema("name_history", ("code", "name", "start", "change_reason"), ("start",), texts=("name",))
WEIGHTS = TableSchema("weights", ("code", "date", "weight"), ("date",), ("weight",), ("index_code",))
CONSTITUENTS = TableSchema("constituents", ("code", "date", "index_code"), ("date",), texts=("index_code",))
SNAPSHOTS = TableSchema("snapshots", ("code", "update_date"), ("update_date",))
SPANS = TableSchema("spans", ("code", "start", "end"), ("start", "end"), texts=("name",))

_MARKED_TABLES = (BARS, CALENDAR, SECURITIES, INDUSTRY, NAME_HISTORY, WEIGHTS, CONSTITUENTS, SNAPSHOTS, SPANS)
COLUMN_NAMES = frozenset(name for table in (*_MARKED_TABLES, *REPORTS) for name in (*table.columns, *table.marks))
_BAOSTOCK_FIELDS = {name.replace("_", ""): name for name in (*_BAOSTOCK_BAR_FIELDS, *REPORT_FIELDS)}


def get_canonical_name(header: str) -> str | None:
    """The field name of a numeric BaoStock column, whatever its letter case and spacing."""
    return _BAOSTOCK_FIELDS.get(re.sub(r"[\W_]", "", header.lower()))


def identify_table(names: Collection[str]) -> TableSchema | None:
    """The schema that matches the column `names`, or None. Raises if a required column is missing."""
    present = set(names)
    reports = [table for table in REPORTS if present & set(table.numbers)]
    if reports and present & set(reports[0].marks):
        table = reports[0]
    elif len(present & set(PRICES)) >= 2:
        table = BARS
    else:
        return next((table for table in (*_MARKED_TABLES, DAILY_VALUES) if present >= set(table.marks)), None)
    if missing := [name for name in table.marks if name not in present]:
        raise InputError(
            f"it looks like a {table.name} table but has no {' or '.join(missing)} column. "
            "Save it again with that column, or move it out of the directory."
        )
    return table
