"""Fetch the bars that the store lacks: a day at a time where that is cheaper, else a stock at a time."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import polars as pl

from qlib_film.console import log_info
from qlib_film.data.store import Store
from qlib_film.data.tables import BAR_NUMBERS
from qlib_film.download.client import BULK_BARS, Client, RequestFailed, RequestRefused
from qlib_film.download.failures import FailureLog
from qlib_film.download.listing import MARKET_INDEX, Listing

INDICES = (MARKET_INDEX, "sh.000016", "sh.000300", "sh.000852", "sh.000903", "sh.000905", "sh.000906", "sz.399317")
PAGE_ROWS = 2000
# This close to the last day, a missing row may only be late.
RECENT_DAYS = 5
# A bulk reply holds the whole market, and takes about as long as this many single stocks.
STOCKS_PER_BULK_CALL = 5
# A day is complete once each exchange has rows for this share of its listed stocks.
MIN_COMPLETE_SHARE = 0.9
PROBED_STOCKS = 3

_STOCK_FIELDS = ",".join(["date", "code", *BAR_NUMBERS.split()])
_INDEX_FIELDS = "date,code,open,high,low,close,preclose,volume,amount,pctChg"


class BarFetcher:
    """The ledger gives each security one unbroken range of dates, which grows at either end."""

    def __init__(self, client: Client, store: Store, listing: Listing, stocks: list[str], failures: FailureLog) -> None:
        self.client, self.store, self.listing, self.stocks = client, store, listing, stocks
        self.failures = failures
        self._bulk_replies: dict[int, pl.DataFrame] = {}
        self._has_bulk_call = True
        self._gaps: dict[str, list[range]] = {}
        self.covered = {code: dates.split() for code, dates in store.read_ledger("bars").items()}
        self.stop = len(listing.days)

    def _find_gaps(self, code: str) -> list[range]:
        if code not in self._gaps:
            self._gaps[code] = self._compute_gaps(code)
        return self._gaps[code]

    def _compute_gaps(self, code: str) -> list[range]:
        days, listed = self.listing.days, self.listing.get_listed_days(code)
        gaps = [range(listed.start, min(listed.stop, self.stop))]
        if code in self.covered:
            first, last = self.covered[code]
            gaps = [range(listed.start, bisect_left(days, first)), range(bisect_right(days, last), gaps[0].stop)]
        return [gap for gap in gaps if gap]

    def _choose_bulk_days(self) -> range:
        tails = Counter(
            gaps[-1].start for code in self.stocks if code in self.covered and (gaps := self._find_gaps(code))
        )
        for first, count in tails.most_common(1):
            if first and (self.stop - first) * STOCKS_PER_BULK_CALL <= count:
                return range(first, self.stop)
        return range(0)

    def count_requests(self) -> int:
        bulk = self._choose_bulk_days()
        gaps = [gap for code in self.stocks for gap in self._find_gaps(code) if gap.start not in bulk]
        gaps += [gap for code in INDICES for gap in self._find_gaps(code)]
        return len(bulk) + sum(len(gap) // PAGE_ROWS + 1 for gap in gaps)

    def fetch(self) -> Iterator[None]:
        """Yields after each reply is stored."""
        if self.listing.is_current and any(self._find_gaps(code) for code in self.stocks):
            self._exclude_incomplete_days()
        for day in self._choose_bulk_days():
            self._fetch_day(day)
            yield
        for code in [*INDICES, *self.stocks]:
            for gap in self._find_gaps(code):
                with self.failures.record(code):
                    self._fetch_range(code, gap)
                yield

    def _exclude_incomplete_days(self) -> None:
        """The server may have one exchange's bars before the other's; such a day is not stored."""
        days = self.listing.days
        while self.stop > max(len(days) - RECENT_DAYS, 0) and (exchange := self._find_missing_exchange(self.stop - 1)):
            self.stop -= 1
            self._gaps.clear()
            log_info(f"BaoStock lacks the {exchange}.* bars of {days[self.stop]}, so that day is not fetched yet.")

    def _find_missing_exchange(self, day: int) -> str | None:
        date, rows = self.listing.days[day], self._query_day(day)
        served = set(rows["code"]) if rows is not None and rows.height else set()
        for exchange in ("sh", "sz"):
            periods = self.listing.periods.items()
            listed = [code for code, p in periods if code.startswith(exchange) and p.listed <= date < p.delisted]
            if rows is None:
                is_complete = not listed or any(self._has_row(code, date) for code in listed[:PROBED_STOCKS])
            else:
                is_complete = len(served.intersection(listed)) >= int(MIN_COMPLETE_SHARE * len(listed))
            if not is_complete:
                return exchange
        return None

    def _has_row(self, code: str, date: str) -> bool:
        with suppress(RequestRefused):
            return self._query_range(code, date, date).height > 0
        return False

    def _query_day(self, day: int) -> pl.DataFrame | None:
        """None if the bulk call fails, after which stocks are fetched one by one."""
        if self._has_bulk_call and day not in self._bulk_replies:
            date = self.listing.days[day]
            try:
                self._bulk_replies[day] = self.client.query(BULK_BARS, {"date": date}, date=date)
            except RequestFailed as error:
                self._has_bulk_call = False
                log_info(f"The bulk call {BULK_BARS} failed for {date} ({error}). Fetching one stock at a time.")
        return self._bulk_replies.get(day)

    def _query_range(self, code: str, first: str, last: str) -> pl.DataFrame:
        fields = _INDEX_FIELDS if code in INDICES else _STOCK_FIELDS
        arguments = {"code": code, "fields": fields, "start_date": first, "end_date": last, "adjustflag": "3"}
        return self.client.query("query_history_k_data_plus", {"code": code}, **arguments)

    def _mark_covered(self, codes: list[str], first: str, last: str) -> None:
        for code in codes:
            dates = [first, last, *self.covered.get(code, ())]
            self.covered[code] = [min(dates), max(dates)]
            self._gaps.pop(code, None)
        self.store.write_ledger("bars", {code: " ".join(self.covered[code]) for code in codes})

    def _fetch_day(self, day: int) -> None:
        date, rows = self.listing.days[day], self._query_day(day)
        self._bulk_replies.pop(day, None)
        if rows is not None and rows.height:
            due_codes = [code for code in self.stocks if (gaps := self._find_gaps(code)) and gaps[-1].start == day]
            rows = rows.filter(pl.col("code").is_in(due_codes))
            self.store.add(f"bars/days/{date[:7]}", rows, ["code", "date"])
            self._mark_covered(rows["code"].to_list(), date, date)

    def _fetch_range(self, code: str, gap: range) -> None:
        days = self.listing.days
        first, last = days[gap[0]], days[gap[-1]]
        if code in self.covered and last < self.covered[code][0]:
            last = self.covered[code][0]  # Keeps the range unbroken, even past the listing's last day.
        settled = min(last, days[max(len(days) - 1 - RECENT_DAYS, 0)])
        # An index may have no bars that early, and a delisted stock none in its last days.
        delisted = self.listing.periods[code].delisted if code not in INDICES else ""
        has_ended = delisted <= last
        needs_rows = code not in INDICES and first <= settled and not (has_ended and code in self.covered)
        rows = self._query_range(code, first, last)
        if needs_rows and not rows.height and not (rows := self._query_range(code, first, last)).height:
            raise RequestRefused(f"BaoStock twice sent no bars from {first} to {last}, when the stock was listed")
        self.store.add(f"bars/{code}", rows, ["date"])
        ends = list(rows["date"][-1:]) if rows.height else []
        if code not in INDICES and has_ended:
            ends.append(settled)
        if ends and max(ends) >= first:
            self._mark_covered([code], first, max(ends))
