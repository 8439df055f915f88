from pathlib import Path

import numpy as np
import polars as pl
import pytest

from qlib_film.data.check import check_directory
from qlib_film.data.simulate import simulate
from qlib_film.errors import InputError
from tests.helpers import convert_tables, make_bars


def test_each_planted_fault_is_found():
    profit = pl.DataFrame({"code": "sh.600000", "pubDate": "2020-01-03", "statDate": "2019-09-30", "netProfit": 1.0})
    reader = convert_tables(
        jump=make_bars("sh.600000", [10] * 20 + [11.5] * 20),
        impossible=make_bars("sh.600001", [10] * 40, high=[9.0] + [10.0] * 39),
        gap=make_bars("sh.600002", [10] * 40, tradestatus=[1] * 5 + [0] * 25 + [1] * 10),
        index=make_bars("sh.000300", [4000] * 30),
        profit=profit,
    )
    report = check_directory(reader.root, today=np.datetime64("2020-06-01"))
    found = {kind.split(",")[0]: examples for kind, examples in report.findings.examples.items()}
    assert found == {
        "stale calendar": ["it ends on 2020-02-28, 94 days ago"],
        "stale benchmarks": ["SH000300 ends on 2020-02-14"],
        "jumps beyond the price limit": ["SH600000 2020-02-03"],
        "impossible bars": ["SH600001 2020-01-06"],
        "gaps of over 20 trading days": ["SH600002 2020-02-17"],
    }
    assert report.coverage == {2020: pytest.approx(40 / 95)}


def test_the_simulated_market_is_sound_and_has_every_event(market, market_directory):
    findings = check_directory(market_directory, today=np.datetime64("2021-01-01")).findings.counts
    assert all(kind.startswith("gaps of over") for kind in findings)
    kept = pl.col("preclose") / pl.col("close").shift().over("code")
    events = market.bars.select(split=kept < 0.6, dividend=kept.is_between(0.9, 0.99), st=pl.col("isST") == 1)
    assert all(column.any() for column in events) and (market.bars["tradestatus"] == 0).any()
    assert market.securities["outDate"].count() and market.securities["ipoDate"].n_unique() > 1
    assert market.profit.select((pl.col("pubDate").diff().over("code").dt.total_days() < 0).any()).item()


def test_simulation_is_seeded_and_overwrites_nothing():
    first, again, other = (simulate(stocks=20, first_year=2020, last_year=2020, seed=seed) for seed in (1, 1, 2))
    assert first.bars.equals(again.bars) and not first.bars.equals(other.bars)
    first.write(Path("out"))
    with pytest.raises(InputError, match="not empty"):
        other.write(Path("out"))
