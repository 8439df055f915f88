"""Download and update against the fake server."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from qlib_film.data.convert import convert
from qlib_film.data.publish import Transaction
from qlib_film.data.simulate import simulate
from qlib_film.download.bars import INDICES
from qlib_film.download.client import BULK_BARS
from qlib_film.download.session import Connection, download
from qlib_film.errors import InputError
from qlib_film.market.codes import format_baostock_code
from qlib_film.market.reader import QlibDataReader
from qlib_film.production.update import update
from tests.fake_server import FakeBaoStockServer
from tests.helpers import read_file_contents, run_command

START, BARS, PROFIT = date(2019, 1, 1), "query_history_k_data_plus", "query_profit_data"
SHORT = {"start": date(2019, 10, 21), "tables": ["none"]}
TWO = ["sh.600000", "000001"]


@pytest.fixture(scope="module")
def small_market():
    return simulate(stocks=30, first_year=2019, last_year=2019, seed=3)


@pytest.fixture
def server(small_market):
    with FakeBaoStockServer(small_market, "2019-11-15") as server:
        yield server


def run_download(server, store="store", budget=40_000, **options):
    return download(store, **{"start": START} | options, connection=Connection(budget, 5, server.address))


def run_update(server, store="store", to="qlib"):
    server.requests.clear()
    return update(store, to, connection=Connection(server=server.address))


def convert_new_download(server, name, **options):
    run_download(server, f"{name}_store", **options)
    convert(f"{name}_store", name)
    return read_file_contents(name)


def test_a_download_converts_like_the_same_market_saved_as_files(server, small_market):
    server.today = date(2019, 12, 31)
    small_market.write(Path("files"))
    convert("files", "saved")
    fetched, saved = convert_new_download(server, "fetched"), read_file_contents("saved")
    stocks = [path for path in saved if path.parts[0] == "features" and not path.parts[1].startswith("sh000")]
    assert len(stocks) > 600
    assert not [path for path in [*stocks, Path("instruments/csi300.txt")] if fetched[path] != saved[path]]


def test_bars_come_first_and_then_the_reports_of_index_members(server, small_market):
    run_download(server, pool=["csi300", *small_market.securities["code"]])
    methods = [request.method for request in server.requests]
    assert BARS not in methods[methods.index(PROFIT) :]
    members = set(small_market.members["hs300"].filter(pl.col("updateDate") <= server.today)["code"])
    is_member = [request.arguments[0] in members for request in server.get_requests(PROFIT)]
    assert is_member == sorted(is_member, reverse=True) and len(set(is_member)) == 2


def test_the_plan_gives_the_cost_before_anything_is_fetched(server, capsys):
    run_download(server, pool=TWO, plan_only=True)
    assert "reports 20" in capsys.readouterr().err
    assert not server.get_requests(PROFIT)
    run_download(server, pool=TWO)
    assert len(server.get_requests(PROFIT)) == 20
    assert "Fetching reports" in capsys.readouterr().err


def test_a_rerun_asks_only_for_unpublished_quarters(server):
    server.today = date(2019, 10, 9)
    run_download(server, pool=TWO)
    server.requests.clear()
    run_download(server)
    assert {request.arguments[1:] for request in server.get_requests(PROFIT)} == {("2019", "3")}


def test_a_spent_budget_stops_cleanly_and_a_rerun_fetches_the_rest(server):
    result = run_download(server, budget=200)
    assert "budget" in result.stopped and len(server.requests) == 200
    run_download(server)
    assert len(server.get_requests(PROFIT)) == len(set(server.get_requests(PROFIT)))
    convert("store", "resumed")
    assert read_file_contents("resumed") == convert_new_download(server, "whole")


def test_a_second_command_is_refused_and_ctrl_c_exits_cleanly(server):
    reached = threading.Event()
    server.fault = lambda request: (reached.set() or "stall") if request.method == PROFIT else None
    arguments = ["download", "store", "--start", "2019-01-01", "--server", server.address]
    with subprocess.Popen([sys.executable, "-m", "qlib_film", *arguments], stderr=subprocess.PIPE, text=True) as first:
        assert reached.wait(120)
        second = run_command("qlib-film", "download", "other", "--server", server.address)
        first.send_signal(signal.SIGINT)
        assert "Traceback" not in first.communicate(timeout=30)[1]
    assert second.returncode == 1 and "one connection" in second.stderr
    assert server.max_open_count == 1
    server.fault, server.requests = lambda request: None, []
    run_download(server)
    assert all(request.arguments[0] in INDICES for request in server.get_requests(BARS)) and server.get_requests(PROFIT)


def test_updates_use_bulk_calls_and_equal_a_fresh_conversion(server, small_market):
    """The stretch holds a listing, a resumption, a dividend and an index review."""
    listed = small_market.securities["ipoDate"].max()
    days = small_market.calendar.filter(is_trading_day=1)["calendar_date"].to_list()
    steps = days[min(days.index(listed), 122) - 2 : max(days.index(listed), 122) + 4 : 3]
    server.today = steps[0]
    run_download(server)
    convert("store", "qlib")
    before = read_file_contents("qlib")
    for server.today in steps[1:]:
        run_download(server, reports=False)
    server.today = days[days.index(server.today) + 2]
    run_update(server)
    assert len(server.get_requests(BULK_BARS)) == 2
    assert all(request.arguments[0] in INDICES for request in server.get_requests(BARS))
    after = read_file_contents("qlib")
    assert after == convert_new_download(server, "fresh")
    assert all(
        after[path].startswith(old) for path, old in before.items() if path.name in ("close.day.bin", "factor.day.bin")
    )

    reader = QlibDataReader(Path("qlib"))
    new = small_market.bars.with_columns(last=pl.col("close").shift().over("code"))
    ex_date = new.filter(pl.col("date").is_between(steps[1], server.today), pl.col("preclose") < pl.col("last")).row(
        0, named=True
    )
    day = days.index(ex_date["date"])
    close = reader.read(ex_date["code"].replace(".", ""), "close", day - 1, day + 1)
    assert 100 * (close[1] / close[0] - 1) == pytest.approx(ex_date["pctChg"], abs=1e-4)
    pool = reader.read_pool("csi300")
    assert {first for spans in pool.values() for first, _ in spans} == {0, 122}
    listed = small_market.bars.filter(date=server.today)["code"]
    current = set(small_market.members["hs300"].filter(updateDate=days[122])["code"]) & set(listed)
    assert {
        format_baostock_code(code) for code, spans in pool.items() if spans[-1][1] == len(reader.days) - 1
    } == current


def test_an_update_before_the_day_s_bars_names_the_real_last_date(server):
    run_download(server, **SHORT)
    server.today, server.bars_until = date(2019, 11, 18), date(2019, 11, 15)
    result, summary = run_update(server)
    assert "run to 2019-11-15" in str(result) and summary.days[-1] == np.datetime64("2019-11-15")
    assert len(server.get_requests(BARS)) < 10
    server.bars_until = None
    assert run_update(server)[1].days[-1] == np.datetime64("2019-11-18")


def test_an_earlier_start_extends_each_history(server):
    run_download(server, start=date(2019, 11, 1), tables=["none"])
    run_download(server, **SHORT)
    convert("store", "qlib")
    assert read_file_contents("qlib") == convert_new_download(server, "fresh", **SHORT)


def test_an_index_pool_fetches_its_members_only(server, small_market):
    run_download(server, pool=["CSI300"], tables=["none"])
    members = small_market.members["hs300"].filter(pl.col("updateDate") <= server.today)["code"]
    summary = convert("store", "qlib")
    assert len(summary.stocks) == members.n_unique() and "csi500" not in summary.pools


def test_a_full_disk_leaves_the_old_directory(server, monkeypatch):
    before = convert_new_download(server, "qlib", **SHORT)
    server.today = date(2019, 11, 20)

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for target in ((os, "fsync"), (Transaction, "finish")):
        with monkeypatch.context() as patch, pytest.raises(OSError, match="space"):
            patch.setattr(*target, raise_disk_full)
            run_update(server, "qlib_store")
        assert read_file_contents("qlib") == before
    run_update(server, "qlib_store")
    assert read_file_contents("qlib") == convert_new_download(server, "fresh", **SHORT)


def test_an_update_never_shrinks_a_directory(server):
    before = convert_new_download(server, "qlib", **SHORT)
    run_download(server, pool=TWO)
    with pytest.raises(InputError, match="holds data that the source lacks"):
        run_update(server)
    assert read_file_contents("qlib") == before


def test_adjusted_rows_in_a_store_are_refused(server, small_market):
    with FakeBaoStockServer(
        replace(small_market, bars=small_market.bars.with_columns(adjustflag=2)), "2019-06-28"
    ) as adjusting:
        run_download(adjusting, pool=TWO)
    with pytest.raises(InputError, match="mixes raw and adjusted"):
        run_update(server)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pool": ["csi30"]}, "Did you mean 'csi300'"),
        ({"tables": ["growht"]}, "'growth'"),
        ({"pool": ["sh.601999"]}, "no stock"),
    ],
)
def test_a_mistake_is_named_and_not_remembered(server, options, message):
    with pytest.raises(InputError, match=message):
        run_download(server, **options)
    assert run_download(server, pool=TWO).last_day == "2019-11-15"


def test_other_directories_and_newer_stores_are_left_alone(server):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not a qlib_film store"):
        run_download(server, "mine")
    Path("mine/qlib_film_store.json").write_text(json.dumps({"format": 2}))
    for action in (lambda: run_download(server, "mine"), lambda: convert("mine", "qlib")):
        with pytest.raises(InputError, match="newer"):
            action()


def is_bars_request(request, code):
    return request.method == BARS and request.arguments[0] == code


def test_an_empty_reply_is_asked_for_again(server):
    faults = ["empty"]
    server.fault = lambda request: faults.pop() if faults and is_bars_request(request, "sh.600000") else None
    assert convert_new_download(server, "retried", **SHORT) == convert_new_download(server, "clean", **SHORT)


@pytest.mark.parametrize(("fault", "reason"), [("empty", "twice sent no bars"), ("10004011", "code 10004011")])
def test_one_failing_stock_is_named_and_blocks_no_other(server, fault, reason):
    server.fault = lambda request: fault if is_bars_request(request, "sh.600000") else None
    with pytest.raises(InputError, match=f"sh.600000 .*{reason}"):
        run_download(server, **SHORT)
    with pytest.raises(InputError, match=f"sh.600000 .*{reason}.*holds the rest"):
        run_update(server)
    stock_count = len(QlibDataReader(Path("qlib")).read_pool("all"))
    server.fault = lambda request: None
    assert len(run_update(server)[1].stocks) == stock_count + 1
    assert read_file_contents("qlib") == convert_new_download(server, "fresh", **SHORT)


def test_a_refused_bulk_call_is_named_and_stocks_are_fetched_singly(server, capsys):
    convert_new_download(server, "qlib", **SHORT)
    server.today, server.fault = date(2019, 11, 18), lambda request: "10004020" if request.method == BULK_BARS else None
    run_update(server, "qlib_store")
    assert BULK_BARS in capsys.readouterr().err
    server.fault = lambda request: None
    assert read_file_contents("qlib") == convert_new_download(server, "fresh", **SHORT)


@pytest.mark.parametrize("bulk_fault", [None, "10004020"])
def test_a_day_waits_for_both_exchanges(server, bulk_fault):
    server.fault = lambda request: bulk_fault if request.method == BULK_BARS else None
    server.shenzhen_until = date(2019, 11, 14)
    assert run_download(server, **SHORT).last_day == "2019-11-14"
    assert str(run_update(server)[1].days[-1]) == "2019-11-14"
    server.shenzhen_until = None
    summary = run_update(server)[1]
    assert summary.added_day_count == 1 and summary.traded_row_count > 25


def test_update_migrates_a_directory_of_format_1(server):
    expected = convert_new_download(server, "qlib", **SHORT)
    shutil.rmtree("qlib/.qlib_film")
    manifest = json.loads(Path("qlib/qlib_film.json").read_text())
    keys = ("fields", "empty_fields", "pools", "indices", "industries", "stocks", "raw_prices")
    Path("qlib/qlib_film.json").write_text(json.dumps({"format": 1} | {key: manifest[key] for key in keys}))
    run_update(server, "qlib_store")
    assert read_file_contents("qlib") == expected
