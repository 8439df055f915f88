"""Fetch quarterly reports, which BaoStock serves one stock-quarter at a time."""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import date, timedelta

from qlib_film.data.store import Store
from qlib_film.download.client import Client
from qlib_film.download.failures import FailureLog
from qlib_film.download.listing import Listing

FIRST_YEAR = 2007
_QUARTER_ENDS = ("03-31", "06-30", "09-30", "12-31")
# The report in force on a stock's first day, and the trailing year behind it, end up to this long before.
_LEAD = timedelta(days=580)
# After this long, a report that has not appeared never will.
_MAX_PUBLICATION_DELAY = timedelta(days=365)


class ReportFetcher:
    """In the order of `tables`, then of `stocks`."""

    def __init__(
        self, client: Client, store: Store, listing: Listing, stocks: list[str], failures: FailureLog, tables: list[str]
    ) -> None:
        self.client, self.store, self.failures, days = client, store, failures, listing.days
        self.settled = str(date.fromisoformat(days[-1]) - _MAX_PUBLICATION_DELAY)
        periods = [f"{year}-{end}" for year in range(FIRST_YEAR, int(days[-1][:4]) + 1) for end in _QUARTER_ENDS]
        self.fetched = {table: store.read_ledger(table) for table in tables}
        self.pending: list[tuple[str, str, str]] = []
        for table in tables:
            for code in stocks:
                if listed := listing.get_listed_days(code):
                    first, last = str(date.fromisoformat(days[listed[0]]) - _LEAD), days[listed[-1]]
                    due = set(periods[bisect_left(periods, first) : bisect_left(periods, last)])
                    due.difference_update(self.fetched[table].get(code, "").split())
                    self.pending += [(table, code, period) for period in sorted(due)]

    def count_requests(self) -> int:
        return len(self.pending)

    def fetch(self) -> Iterator[None]:
        for table, code, period in self.pending:
            if (subject := f"{code}'s {table} reports") not in self.failures.reasons:
                with self.failures.record(subject):
                    self._fetch_report(table, code, period)
            yield

    def _fetch_report(self, table: str, code: str, period: str) -> None:
        arguments = {"code": code, "year": period[:4], "quarter": int(period[5:7]) // 3}
        rows = self.client.query(f"query_{table}_data", {"code": code, "statDate": period}, **arguments)
        self.store.add(f"reports/{table}/{code}", rows, ["statDate"])
        if rows.height or period < self.settled:
            self.fetched[table][code] = f"{self.fetched[table].get(code, '')} {period}"
            self.store.write_ledger(table, {code: self.fetched[table][code]})
