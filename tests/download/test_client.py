"""The real client against each of the service's faults."""

import pytest

from qlib_film.data.simulate import simulate
from qlib_film.download import quota as quota_module
from qlib_film.download.client import ATTEMPTS, Client, set_server_address
from qlib_film.download.quota import QuotaExhausted, acquire_request_quota
from qlib_film.errors import InputError
from tests.fake_server import FakeBaoStockServer

BARS = "query_history_k_data_plus"
FAULTS = ["stall", "close", "reset", "late", "garbled", "wrong stock", "10001001", "10005001"]


@pytest.fixture(scope="module")
def long_market():
    return simulate(stocks=20, first_year=2002, last_year=2020)


@pytest.fixture
def server(long_market):
    with FakeBaoStockServer(long_market, "2020-12-31") as server:
        set_server_address(server.address)
        yield server


@pytest.fixture
def client(server):
    with acquire_request_quota(1000) as quota, Client(quota, timeout=1) as client:
        yield client


def fetch_closes(client, code="sh.600000", end="2020-12-31"):
    rows = client.query(
        BARS, {"code": code}, code=code, fields="date,code,close", start_date="2002-01-01", end_date=end
    )
    return rows["close"].cast(float).to_list()


def fail_once(fault, applies):
    left = [fault]
    return lambda request: left.pop() if left and applies(request) else None


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_page_two_still_gives_every_row_of_the_right_stock(server, client, fault):
    server.fault = fail_once(fault, lambda request: request.page == 2)
    for code in ("sh.600000", "sz.000001"):
        expected = server.bars[code,]["close"].to_list()
        assert len(expected) > 4500
        assert fetch_closes(client, code) == expected
    assert len(server.get_requests("login")) == 2
    assert server.max_open_count == 1


@pytest.mark.parametrize("fault", ["stall", "close", "reset"])
def test_a_fault_at_login_is_survived(server, client, fault):
    server.fault = fail_once(fault, lambda request: request.method == "login")
    assert len(fetch_closes(client)) == server.bars["sh.600000",].height


def test_a_lasting_fault_is_a_clear_failure(server, client):
    server.fault = lambda request: "close" if request.page == 2 else None
    with pytest.raises(InputError, match=r"failed 5 times.*broke off after page 1"):
        fetch_closes(client)
    assert len(server.get_requests("login")) == ATTEMPTS


def test_exactly_one_full_page(server, client):
    assert len(fetch_closes(client, end=str(server.bars["sh.600000",]["date"][1999]))) == 2000


def test_a_ban_stops_at_once(server, client):
    server.fault = lambda request: "10001011"
    with pytest.raises(InputError, match="banned"):
        fetch_closes(client)
    assert len(server.requests) == 1


def test_every_request_is_counted_and_remembered_for_a_day(server, monkeypatch):
    with acquire_request_quota(7) as quota, Client(quota, 1) as client:
        fetch_closes(client)
    with acquire_request_quota(7) as quota, Client(quota, 1) as client, pytest.raises(QuotaExhausted):
        fetch_closes(client)
    assert len(server.requests) == 7
    tomorrow = quota_module._get_minute() + 24 * 60 + 1
    monkeypatch.setattr(quota_module, "_get_minute", lambda: tomorrow)
    with acquire_request_quota(7) as quota:
        assert quota.remaining == 7
