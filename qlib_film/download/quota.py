"""BaoStock's two rules, kept across processes and restarts: one connection, and a number of requests a day."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from qlib_film.errors import InputError

QUOTA_DIRECTORY = "~/.qlib/qlib_film"
SERVICE_LIMIT = 50_000
_MINUTES_PER_DAY = 24 * 60


class QuotaExhausted(Exception):
    pass


def _get_minute() -> int:
    return int(time.time() // 60)


class RequestQuota:
    """Counts over the last 24 hours, since nobody knows when BaoStock's day begins."""

    def __init__(self, database: sqlite3.Connection, limit: int) -> None:
        self._database, self.limit = database, limit
        database.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL;"
            "CREATE TABLE IF NOT EXISTS requests (minute INTEGER PRIMARY KEY, count INTEGER)"
        )

    @property
    def remaining(self) -> int:
        query = "SELECT total(count) FROM requests WHERE minute >= ?"
        return max(self.limit - int(self._database.execute(query, [_get_minute() - _MINUTES_PER_DAY]).fetchone()[0]), 0)

    def consume(self) -> None:
        """Call before each request, so that a kill can only overcount."""
        if not self.remaining:
            raise QuotaExhausted(f"The budget of {self.limit:,} requests in 24 hours is spent.")
        query = "INSERT INTO requests VALUES (?, 1) ON CONFLICT (minute) DO UPDATE SET count = count + 1"
        self._database.execute(query, [_get_minute()])


@contextmanager
def acquire_request_quota(limit: int) -> Iterator[RequestQuota]:
    """This user's one budget, whatever the store."""
    if not 0 < limit < SERVICE_LIMIT:
        raise InputError(f"BaoStock bans an address at {SERVICE_LIMIT:,} requests a day. Choose a smaller --budget.")
    directory = Path(QUOTA_DIRECTORY).expanduser()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / "baostock.lock", timeout=0).acquire()
    except Timeout:
        raise InputError("Another command is using BaoStock, which allows one connection. Wait for it.") from None
    with lock, closing(sqlite3.connect(directory / "requests.db", isolation_level=None)) as database:
        yield RequestQuota(database, limit)
