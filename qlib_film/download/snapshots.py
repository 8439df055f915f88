"""Fetch index members week by week, and industries quarter by quarter."""

from collections.abc import Iterator
from datetime import date

from qlib_film.data.store import Store
from qlib_film.download.client import Client
from qlib_film.download.failures import FailureLog
from qlib_film.download.listing import Listing

_INDUSTRY_PAGES = 3


def _get_period(table: str, day: str) -> str:
    when = date.fromisoformat(day)
    return f"{when.year}Q{(when.month + 2) // 3}" if table == "industry" else "{}W{}".format(*when.isocalendar())


class SnapshotFetcher:
    """`tables` are BaoStock's index names, or "industry"."""

    def __init__(self, client: Client, store: Store, listing: Listing, failures: FailureLog, tables: list[str]) -> None:
        self.client, self.store, self.failures = client, store, failures
        self.pending: list[tuple[str, str]] = []
        for table in tables:
            # Each period's last day so far. An index's current week is asked for again as it goes on.
            ends = {_get_period(table, day): day for day in listing.days}
            fetched = store.read_ledger(table)
            if table == "industry":
                fetched |= {ends.get(_get_period(table, day), day): "" for day in fetched}
            self.pending += [
                (table, day) for day in dict.fromkeys([listing.days[0], *ends.values()]) if day not in fetched
            ]

    def count_requests(self) -> int:
        return sum(_INDUSTRY_PAGES if table == "industry" else 1 for table, _ in self.pending)

    def fetch(self) -> Iterator[None]:
        for table, day in self.pending:
            is_industry = table == "industry"
            with self.failures.record(f"the {table} list of {day}"):
                rows = self.client.query("query_stock_industry" if is_industry else f"query_{table}_stocks", date=day)
                self.store.add(f"{'' if is_industry else 'members/'}{table}/{day[:4]}", rows, ["updateDate", "code"])
                self.store.write_ledger(table, {day: ""})
            yield
