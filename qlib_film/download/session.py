"""One run of the downloader: plan, then fetch in the order that lets training start soonest."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Protocol

from qlib_film.console import log_info, make_progress_bar
from qlib_film.data.store import Store, open_store, read_settings
from qlib_film.defaults import DAILY_BUDGET, TIMEOUT_SECONDS
from qlib_film.download.bars import BarFetcher
from qlib_film.download.client import Client, set_server_address
from qlib_film.download.failures import FailureLog
from qlib_film.download.listing import Listing, fetch_listing
from qlib_film.download.quota import QuotaExhausted, acquire_request_quota
from qlib_film.download.reports import ReportFetcher
from qlib_film.download.scope import Scope
from qlib_film.download.snapshots import SnapshotFetcher
from qlib_film.errors import InputError, format_names

MAX_FAILED_SHARE = 0.05
"""If the bars of more stocks than this fail, the store is not fit to convert."""


class Fetcher(Protocol):
    def count_requests(self) -> int: ...

    def fetch(self) -> Iterator[None]: ...


@dataclass(frozen=True)
class Connection:
    """`server` is HOST:PORT, in place of BaoStock's own; `timeout` is the seconds allowed for one reply."""

    budget: int = DAILY_BUDGET
    timeout: float = TIMEOUT_SECONDS
    server: str | None = None


@dataclass
class DownloadResult:
    store: Path
    requests: int = 0
    last_day: str | None = None
    """Set once the stocks have their bars."""
    stopped: str | None = None

    def __str__(self) -> str:
        bars = f"Bars in {self.store} run to {self.last_day}." if self.last_day else f"{self.store} still lacks bars."
        rest = f" {self.stopped} Run the command again later to fetch the rest." if self.stopped else ""
        return f"Made {self.requests:,} requests. {bars}{rest}"


class IncompleteDownload(InputError):
    """Some requests failed, and all the others were stored."""

    def __init__(self, result: DownloadResult, failures: FailureLog) -> None:
        super().__init__(f"Could not fetch {failures}. {result} Run the command again to retry the failed requests.")
        self.result = result


def download(
    store: Path | str,
    *,
    pool: list[str] | None = None,
    start: date | None = None,
    end: date | None = None,
    tables: list[str] | None = None,
    reports: bool = True,
    plan_only: bool = False,
    connection: Connection | None = None,
) -> DownloadResult:
    """Fetch what the store lacks. Choices add to those of earlier downloads into it."""
    root, connection = Path(store).expanduser(), connection or Connection()
    stored = read_settings(root)
    scope, result = Scope.widen(stored, pool, start, tables), DownloadResult(root)
    failures = FailureLog()
    if connection.server:
        set_server_address(connection.server)
    with (
        acquire_request_quota(connection.budget) as quota,
        open_store(root) as opened,
        Client(quota, connection.timeout) as client,
    ):
        # An empty scope marks the directory as a store, without committing it to a choice that may yet be refused.
        opened.save_settings(stored or {"pool": []})
        try:
            listing = fetch_listing(client, opened, scope.start, end)
            session = _Session(client, opened, scope, listing, failures, reports)
            session.log_plan()
            if not plan_only:
                opened.save_settings(scope.to_settings())
                session.run(result)
        except QuotaExhausted as spent:
            result.stopped = str(spent)
    result.requests = client.requests
    if failures.reasons:
        raise IncompleteDownload(result, failures)
    return result


class _Session:
    def __init__(
        self, client: Client, store: Store, scope: Scope, market: Listing, failures: FailureLog, reports: bool
    ) -> None:
        self.client, self.store, self.scope, self.listing = client, store, scope, market
        self.failures = failures
        self.tables = scope.tables if reports else []
        if unknown_codes := [code for code in scope.pool if "." in code and code not in market.periods]:
            raise InputError(f"BaoStock lists no stock {format_names(unknown_codes)}. Check the codes.")
        self.members = SnapshotFetcher(client, store, market, failures, scope.indices)
        self.industries = SnapshotFetcher(client, store, market, failures, ["industry"])

    @cached_property
    def _stock_fetchers(self) -> tuple[BarFetcher, ReportFetcher]:
        members = {code for index in self.scope.indices for code in self.store.list_codes(f"members/{index}")}
        chosen = self.listing.periods if "all" in self.scope.pool else {*members, *self.scope.pool}
        stocks = sorted(self.listing.periods.keys() & chosen, key=lambda code: (code not in members, code))
        context = self.client, self.store, self.listing, stocks, self.failures
        return BarFetcher(*context), ReportFetcher(*context, self.tables)

    def log_plan(self) -> None:
        (bars, reports), quota = self._stock_fetchers, self.client.quota
        counts = {"members": self.members.count_requests(), "bars": bars.count_requests()}
        counts |= {"industries": self.industries.count_requests(), "reports": reports.count_requests()}
        total, days = sum(counts.values()), self.listing.days
        log_info(f"Plan for {len(bars.stocks):,} stocks, {days[0]} to {days[-1]}: {total:,} requests")
        log_info("  " + ", ".join(f"{name} {count:,}" for name, count in counts.items()))
        if self.members.pending and "all" not in self.scope.pool:
            log_info("  Members not yet known will add their bars and reports; the plan is shown again once they are.")
        later = math.ceil(max(total - quota.remaining, 0) / quota.limit)
        log_info(
            f"  {quota.remaining:,} of {quota.limit:,} requests are left today"
            + f"; {later} more days needed" * bool(later)
        )

    def _fetch(self, name: str, fetcher: Fetcher) -> None:
        if cost := fetcher.count_requests():
            before = self.client.requests
            with make_progress_bar() as bar:
                task = bar.add_task(f"Fetching {name}", total=cost)
                for _ in fetcher.fetch():
                    bar.update(task, completed=min(self.client.requests - before, cost))

    def run(self, result: DownloadResult) -> None:
        self._fetch("members", self.members)
        if self.members.pending and "all" not in self.scope.pool:
            self.members.pending = []
            del self._stock_fetchers
            self.log_plan()
        elif len(self.members.pending) > len(self.scope.indices):
            del self._stock_fetchers  # A first download learns the members, whose reports come first.
        bars, reports = self._stock_fetchers
        self._fetch("bars", bars)
        ends = (bars.covered[code][1] for code in bars.stocks if code in bars.covered)
        if len(self.failures.reasons.keys() & bars.stocks) <= MAX_FAILED_SHARE * len(bars.stocks) + 1:
            result.last_day = max(ends, default=None)
        self._fetch("industries", self.industries)
        self._fetch("reports", reports)
