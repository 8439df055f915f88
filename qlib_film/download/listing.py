"""Fetch the calendar, the security list and the last day with bars, from which a download is planned."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from datetime import date, timedelta
from typing import NamedTuple

from qlib_film.data.store import Store
from qlib_film.download.client import Client
from qlib_film.errors import InputError
from qlib_film.market.codes import is_a_share, parse_code

MARKET_INDEX = "sh.000001"


class ListingPeriod(NamedTuple):
    listed: str
    delisted: str


@dataclass(frozen=True)
class Listing:
    """Dates are ISO text. `days` are the trading days from the store's start to the last one with bars."""

    days: list[str]
    periods: dict[str, ListingPeriod]
    is_current: bool
    """Whether the last day is the server's latest, whose bars may still be arriving."""

    def get_listed_days(self, code: str) -> range:
        """Indices into `days`. An index has them all."""
        listed = self.periods.get(code, ListingPeriod("", "9"))
        return range(bisect_left(self.days, listed.listed), bisect_right(self.days, listed.delisted))


def fetch_listing(client: Client, store: Store, start: str, end: date | None) -> Listing:
    today = date.today()
    known = store.read("calendar")
    # The exchange may change the holidays that are still to come.
    since = store.read_ledger("calendar").get(start, start) if known.height else start
    calendar = client.query("query_trade_dates", start_date=since, end_date=f"{today.year + 1}-12-31")
    store.add("calendar", calendar, ["calendar_date"])
    securities = client.query("query_stock_basic")
    store.add("securities", securities, ["code"])
    if not securities.height or not (calendar := store.read("calendar")).height:
        raise InputError("BaoStock sent an empty calendar or security list. Try again later.")

    # The exchange's date may be a day ahead of this machine's.
    last = str(min(end or date.max, today + timedelta(days=1)))
    days = [day for day, is_open in calendar.iter_rows() if is_open == "1" and start <= day <= last]
    for first in dict.fromkeys(days[-20:][:1] + days[:1]):
        probe = client.query(
            "query_history_k_data_plus", code=MARKET_INDEX, fields="date", start_date=first, end_date=last
        )
        if probe.height:
            days = days[: bisect_right(days, probe["date"][-1])]
            store.write_ledger("calendar", {start: days[-1]})
            rows = securities.filter(type="1").select("code", "ipoDate", "outDate").iter_rows()
            periods = {
                code: ListingPeriod(ipo, out or "9") for code, ipo, out in rows if is_a_share(parse_code(code) or "")
            }
            return Listing(days, periods, is_current=end is None or end >= today - timedelta(days=1))
    raise InputError(f"BaoStock has no bars from {start} to {last}. Change the dates.")
