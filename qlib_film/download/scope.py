"""What a store is meant to hold."""

from dataclasses import asdict, dataclass
from datetime import date
from typing import Any, Self

from qlib_film.data.members import INDEX_NAMES
from qlib_film.data.tables import REPORT_TABLES
from qlib_film.errors import InputError, make_unknown_name_error
from qlib_film.market.codes import format_baostock_code, is_a_share, parse_code

FIRST_DAY = "2007-01-01"
_INDEX_BY_NAME = {pool: index for index, pool in INDEX_NAMES.items()} | {index: index for index in INDEX_NAMES}


def _parse_pool_entry(text: str) -> str:
    if text.lower() in ("all", "csi_all"):
        return "all"
    if text.lower() in _INDEX_BY_NAME:
        return _INDEX_BY_NAME[text.lower()]
    if (code := parse_code(text)) and is_a_share(code):
        return format_baostock_code(code)
    raise make_unknown_name_error("pool or stock", text, ["all", *INDEX_NAMES.values(), "a code such as sh.600000"])


@dataclass(frozen=True)
class Scope:
    """`pool` holds "all", BaoStock's index names and stock codes. A store's scope only ever widens."""

    pool: list[str]
    start: str
    tables: list[str]

    @classmethod
    def widen(
        cls, stored: dict[str, Any], pool: list[str] | None, start: date | None, tables: list[str] | None
    ) -> Self:
        for table in tables or ():
            if table not in (*REPORT_TABLES, "none"):
                raise make_unknown_name_error("report table", table, [*REPORT_TABLES, "none"])
        if start and start > date.today():
            raise InputError(f"--start {start} is in the future.")
        requested = {*stored.get("tables", ["profit"] * (tables != ["none"])), *(tables or ())}
        return cls(
            pool=sorted({*stored.get("pool", ()), *map(_parse_pool_entry, pool or ())}) or ["all"],
            start=min((str(day) for day in (stored.get("start"), start) if day), default=FIRST_DAY),
            tables=[table for table in REPORT_TABLES if table in requested],
        )

    @property
    def indices(self) -> list[str]:
        """Only those whose members all get bars, since part of an index would pass for the whole."""
        return [index for index in INDEX_NAMES if index in self.pool or "all" in self.pool]

    def to_settings(self) -> dict[str, Any]:
        return asdict(self)
