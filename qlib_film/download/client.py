"""Wrap the official client so that a query ends in bounded time, with all of its rows or an error."""

import io
import socket
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from types import SimpleNamespace
from typing import Any, Self

import baostock
import polars as pl
from baostock.common import contants as constants
from baostock.util import socketutil

from qlib_film.download.quota import QuotaExhausted, RequestQuota
from qlib_film.errors import InputError

ATTEMPTS = 5
BULK_BARS = "query_daily_history_k_AStock"
_SUCCESS, _LOGIN_EXPIRED, _BANNED = "0", "10001001", "10001011"
_ACCOUNT_CODES = ("10001002", "10001004", "10001005", "10001012")
_TRANSIENT_CODES = (_LOGIN_EXPIRED, "10002", "10005")


class _TransientError(Exception):
    """A failure that a fresh connection may cure."""


class RequestFailed(InputError):
    """One query failed on every attempt; others may still succeed."""


class RequestRefused(RequestFailed):
    """The server answered one query with an error, or with no rows where there must be some."""


class _GuardedSocket(socket.socket):
    """Adds a deadline: the official client blocks on a silent server and busy-loops on a closed connection."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds, self.deadline = seconds, 0.0
        self.settimeout(seconds)

    def send(self, data: Any, flags: int = 0) -> int:
        self.deadline = time.monotonic() + self.seconds
        self.settimeout(self.seconds)
        self.sendall(data)
        return len(data)

    def recv(self, size: int, flags: int = 0) -> bytes:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self.settimeout(left)
        if not (data := super().recv(size)):
            raise ConnectionResetError
        return data


def set_server_address(server: str) -> None:
    host, _, port = server.rpartition(":")
    if not (host and port.isdigit()):
        raise InputError(f"Write the server as HOST:PORT, not {server!r}.")
    constants.BAOSTOCK_SERVER_IP = constants.BAOSTOCK_VIP_SERVER_IP = host
    constants.BAOSTOCK_SERVER_PORT = int(port)


class Client:
    """Logs in on first use. After any fault it drops the connection, where a late reply may be waiting."""

    def __init__(self, quota: RequestQuota, timeout: float) -> None:
        self.quota, self.timeout, self.requests = quota, timeout, 0
        self._socket: _GuardedSocket | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._socket and not failure:
            with suppress(_TransientError, QuotaExhausted):
                self._request(baostock.logout)
        self._disconnect()

    def query(self, method: str, expected: dict[str, str] | None = None, **arguments: Any) -> pl.DataFrame:
        """All pages, as text. `expected` gives columns that must hold one value."""
        for attempt in range(ATTEMPTS):
            if attempt:
                # The server must see the old connection close before it sees a new one.
                time.sleep(self.timeout / 120 * 2**attempt)
            try:
                if not self._socket:
                    self._login()
                return self._fetch_rows(method, arguments, expected or {})
            except _TransientError as error:
                self._disconnect()
                reason = error
            except RequestRefused:
                raise
            except BaseException:
                self._disconnect()
                raise
        raise RequestFailed(f"BaoStock failed {ATTEMPTS} times on {method}{tuple(arguments.values())}: {reason}")

    def _disconnect(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None

    def _login(self) -> None:
        self._socket = guarded = _GuardedSocket(self.timeout)
        sockets = SimpleNamespace(socket=lambda *_: guarded, AF_INET=socket.AF_INET, SOCK_STREAM=socket.SOCK_STREAM)
        # login() creates its socket and reads from it in one call, and accepts neither a socket nor a timeout.
        socketutil.socket = sockets
        try:
            _require_success(self._request(baostock.login), is_login=True)
        finally:
            socketutil.socket = socket

    def _request(self, call: Callable[..., Any], **arguments: Any) -> Any:
        self.quota.consume()
        self.requests += 1
        try:
            with redirect_stdout(io.StringIO()):
                return call(**arguments)
        except (IndexError, KeyError, ValueError) as error:
            raise _TransientError(f"its reply was garbled ({error})") from None

    def _fetch_rows(self, method: str, arguments: dict[str, Any], expected: dict[str, str]) -> pl.DataFrame:
        result = _require_success(self._request(getattr(baostock, method), **arguments))
        rows = list(result.data)
        while method != BULK_BARS and len(result.data) == constants.BAOSTOCK_PER_PAGE_COUNT:
            page, result.cur_row_num = result.cur_page_num, len(result.data)
            self._request(result.next)
            if _require_success(result).cur_page_num != str(int(page) + 1):
                raise _TransientError(f"the reply broke off after page {page}")
            rows += result.data
        if any(len(row) != len(result.fields) for row in rows):
            raise _TransientError("its rows do not fit its columns")
        table = pl.DataFrame(rows, dict.fromkeys(result.fields, pl.String), orient="row")
        for column, value in expected.items():
            if rows and (column not in table.columns or (table[column] != value).any()):
                raise _TransientError(f"it answered with rows that are not for {value}")
        return table


def _require_success(result: Any, *, is_login: bool = False) -> Any:
    code = result.error_code
    if code == _BANNED:
        raise InputError(
            f"BaoStock has banned this address (code {code}), so nothing more was asked. A ban lasts six hours or "
            "more, and follows two connections or 50,000 requests a day. What was fetched is kept."
        )
    if code.startswith(_TRANSIENT_CODES):
        raise _TransientError(
            "no complete reply came" if code.startswith("10002") else f"code {code}, {result.error_msg}"
        )
    if code != _SUCCESS:
        error_type = InputError if is_login or code in _ACCOUNT_CODES else RequestRefused
        raise error_type(f"BaoStock refused the request with code {code}: {result.error_msg}")
    return result
