"""A loopback server that speaks BaoStock's wire protocol, serves a simulated market, and fails on request."""

import json
import socket
import socketserver
import struct
import threading
import zlib
from contextlib import suppress
from datetime import date
from typing import NamedTuple

import polars as pl

END = b"<![CDATA[]]>\n"
HEADER_LENGTH = 21


class Request(NamedTuple):
    method: str
    page: int
    arguments: tuple


def make_frame(kind, fields):
    body = "\x01".join(map(str, fields))
    if kind in ("96", "99"):
        packed = zlib.compress(body.encode(), 1)
        return f"00.9.00\x01{kind}\x01{len(packed):010d}".encode() + packed + b"\x010\n" + END
    message = f"00.9.00\x01{kind}\x01{len(body):010d}{body}".encode()
    return message + f"\x01{zlib.crc32(message)}".encode() + END


def format_records(rows):
    if rows.is_empty():
        return ""
    return json.dumps({"record": rows.select(pl.all().cast(pl.String).fill_null("")).rows()})


class FakeBaoStockServer(socketserver.ThreadingTCPServer):
    """Serves what was known on `today`. `fault(request)` may name a way to fail that request."""

    daemon_threads = True

    def __init__(self, market, today):
        super().__init__(("127.0.0.1", 0), Handler)
        self.market, self.today, self.fault = market, date.fromisoformat(today), lambda request: None
        self.bars_until, self.requests, self.open, self.max_open_count = None, [], [], 0
        self.shenzhen_until = None
        self.bars = market.bars.partition_by("code", as_dict=True)
        self.reports = {
            (row["code"], str(row["statDate"])): n for n, row in enumerate(market.profit.iter_rows(named=True))
        }
        self.address = f"127.0.0.1:{self.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def get_requests(self, method):
        return [request for request in self.requests if request.method == method]

    def register_connection(self, connection):
        def is_open(other):
            try:
                return bool(other.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
            except OSError as error:
                return isinstance(error, BlockingIOError)

        self.open = [*filter(is_open, self.open), connection]
        self.max_open_count = max(self.max_open_count, len(self.open))

    def select_rows(self, method, arguments):
        market, today = self.market, self.today
        if method == "query_history_k_data_plus":
            code, fields, start, end = arguments[:4]
            dates = pl.col("date").is_between(date.fromisoformat(start), min(date.fromisoformat(end), today))
            return self.bars.get((code,), market.bars[:0]).filter(dates).select(fields.split(","))
        if method == "query_daily_history_k_AStock":
            day = date.fromisoformat(arguments[0])
            rows = market.bars.filter(pl.col("date") == day, ~pl.col("code").str.starts_with("sh.000"))
            return rows if day <= (self.bars_until or today) else rows[:0]
        if method == "query_trade_dates":
            start, year_end = date.fromisoformat(arguments[0]), date(today.year, 12, 31)
            return market.calendar.filter(pl.col("calendar_date").is_between(start, year_end))
        if method == "query_stock_basic":
            rows = market.securities.filter(pl.col("ipoDate") <= today)
            return rows.with_columns(pl.when(pl.col("outDate") <= today).then("outDate"))
        if method == "query_profit_data":
            code, year, quarter = arguments
            row = self.reports.get((code, f"{year}-{('03-31', '06-30', '09-30', '12-31')[int(quarter) - 1]}"))
            return market.profit[:0] if row is None or market.profit["pubDate"][row] > today else market.profit[row]
        if method.endswith("_data"):
            return market.profit[:0]
        rows = market.industry if method == "query_stock_industry" else market.members[method.split("_")[1]]
        rows = rows.filter(pl.col("updateDate") <= min(date.fromisoformat(arguments[-1]), today))
        return rows.filter(pl.col("updateDate") == pl.col("updateDate").max())

    def make_reply(self, kind, request, size, fault):
        method, page, arguments = request
        kind, head = f"{int(kind) + 1:02d}", ["0", "success", method, "anonymous"]
        if method in ("login", "logout"):
            return make_frame(kind, [*head, "20200101000000"])
        rows = self.select_rows(method, arguments)
        if self.shenzhen_until and {"code", "date"} <= set(rows.columns):
            rows = rows.filter(~pl.col("code").str.starts_with("sz") | (pl.col("date") <= self.shenzhen_until))
        if fault == "empty":
            rows = rows[:0]
        columns = ",".join(rows.columns)
        if not size:
            return make_frame(kind, [*head, format_records(rows), columns])
        head += [page, size, format_records(rows.slice((page - 1) * size, size))]
        if method == "query_history_k_data_plus":
            return make_frame(kind, [*head, arguments[0], columns, *arguments[2:]])
        return make_frame(kind, [*head, *arguments, columns])


class Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        self.server.register_connection(self.connection)
        self.late = b""
        with suppress(OSError):
            for line in self.rfile:
                if not self.answer_request(line.decode()):
                    break

    def answer_request(self, line):
        """Whether to go on reading."""
        method, _, *rest = line[HEADER_LENGTH:].split("\x01")[:-1]
        paged = method.startswith("query_") and not method.startswith("query_daily")
        request = Request(method, int(rest[0]), tuple(rest[2:])) if paged else Request(method, 1, tuple(rest))
        self.server.requests.append(request)
        fault = self.server.fault(request)
        if fault == "wrong stock":
            request = request._replace(arguments=("sh.600001", *request.arguments[1:]))
        reply = self.server.make_reply(line.split("\x01")[1], request, int(rest[1]) if paged else None, fault)
        if fault == "late":
            self.late = reply
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()
        elif fault == "close":
            self.wfile.write(reply[: len(reply) // 2])
        elif fault == "garbled":
            self.wfile.write(reply[:30] + END)
        elif fault and fault.isdigit():
            self.wfile.write(make_frame("04", [fault, "refused"]))
        elif fault != "stall":
            self.wfile.write(self.late or reply)
            self.late = self.late and reply
        return fault not in ("reset", "close")
