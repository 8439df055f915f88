import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from qlib_film.backtest.benchmark import Benchmark
from qlib_film.backtest.runner import run_backtest
from qlib_film.market.reader import QlibDataReader
from tests.backtest.support import TOP_RANK, make_config, make_scores
from tests.helpers import convert_tables, make_bars

FREE_TRADING = {"commission": 0, "min_commission": 0, "slippage": 0, "stamp_duty": False, "max_volume_share": None}
# An 8% fall on day 2, a 3% dividend on day 4, and on day 6 a bonus share for each share with a 1% dividend.
CLOSES = np.array([100, 100, 92, 100, 97, 100, 49.5, 50, 51, 50])
PRECLOSES = np.array([100, 100, 100, 92, 97, 97, 49.5, 49.5, 50, 51])
INDEX_LEVELS = CLOSES * np.where(np.arange(10) < 6, 10, 20)


def make_intraday_bars(code, closes, **columns):
    prices = {"open": closes * 1.02, "high": closes * 1.02, "amount": closes * 1.01 * 1e7, "turn": 1.0}
    return make_bars(code, closes, **prices | columns).with_columns(pl.col("open", "high").round(2))


@pytest.fixture
def index_reader():
    """SH000300 has the member SH600000 and no pool. SH000905 is the same index, with a pool."""
    reader = convert_tables(
        member=make_intraday_bars("sh.600000", CLOSES, preclose=PRECLOSES),
        csi300=make_intraday_bars("sh.000300", INDEX_LEVELS),
        csi500=make_intraday_bars("sh.000905", INDEX_LEVELS),
    )
    shutil.copy(reader.root / "instruments/all.txt", reader.root / "instruments/csi500.txt")
    return reader


def test_index_return_includes_cash_dividends_and_not_bonus_shares(index_reader):
    expected = np.append(0, (CLOSES / PRECLOSES - 1)[1:])
    for code, pool in [("SH000905", "csi500"), ("SH000300", None), ("SH600000", None)]:
        benchmark = Benchmark(index_reader, code)
        assert benchmark.pool == pool
        assert benchmark.compute_returns(range(10), 0, "close") == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("deal_price", ["close", "open", "vwap"])
def test_holding_the_benchmark_has_no_excess_return_on_any_start_date(index_reader, deal_price):
    exchange = FREE_TRADING | {"deal_price": deal_price}
    config = make_config(TOP_RANK, {"invested": 1}, benchmark="SH000905", exchange_kwargs=exchange)
    # An order sized on the eve of the bonus issue buys half the position, and the rest a day later.
    for date in np.delete(index_reader.days[:-1], 5):
        result = run_backtest(make_scores({date: "SH600000"}), config, index_reader)
        excess = result.report["return"] - result.report["bench"]
        # Orders are sized at the previous close, so a fall leaves cash for a day, which is a true cost.
        cash_drag = result.execution["cash_share"].shift(fill_value=0) * result.report["bench"]
        assert (excess + cash_drag).abs().max() < 0.002, date
        assert result.execution["cash_share"][1:].le(0.03).all()


def test_equal_weighted_benchmark_starts_at_its_members_deal_price(reader):
    members = [
        code for code, spans in reader.read_pool("csi_all").items() if any(a < 980 and b > 1020 for a, b in spans)
    ]
    day = int(np.searchsorted(reader.days, reader.days[1000].astype("datetime64[M]")))
    opens, closes = (reader.read_many(members, name, day, day + 1) for name in ("open", "close"))
    returns = Benchmark(reader, "CSI_ALL_EW").compute_returns(range(day - 1, day + 2), day, "open")
    next_return = reader.read("CSI_ALL_EW", "change", day + 1, day + 2)[0]
    assert returns[1] == pytest.approx(np.nanmean(closes / opens) - 1, rel=0.2)
    assert returns[[0, 2]] == pytest.approx([0, next_return], abs=1e-6)


def test_dividends_are_added_on_qlib_standard_data(index_reader):
    absent = shutil.ignore_patterns("*.json", "is_st.*", "vwap.*", "amount.*", "turn.*", ".qlib_film")
    reader = QlibDataReader(Path(shutil.copytree(index_reader.root, "standard", ignore=absent)))
    dividends = pd.Series(Benchmark(reader, "SH000905").compute_dividend_returns(range(1, 10)), range(1, 10))
    assert dividends[dividends.abs() > 1e-6].to_dict() == pytest.approx({4: 0.03, 6: 0.01}, abs=1e-6)
