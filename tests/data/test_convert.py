"""Conversions with worked answers, read back through stock Qlib."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from qlib.contrib.data.handler import Alpha158, Alpha360
from qlib.data import D

from qlib_film.data import bar_buffer, files
from qlib_film.data.convert import convert
from qlib_film.data.simulate import simulate
from qlib_film.errors import InputError
from qlib_film.market.reader import QlibDataReader
from tests.helpers import convert_tables, make_bars, read_file_contents, run_successfully

NAN = np.nan


def read_series(code, field):
    return D.features([code], [field]).iloc[:, 0].to_list()


def test_a_split_and_a_suspension():
    rows = make_bars(
        "sh.600000",
        [10, 11, 11, 6, 6.6],
        preclose=[10, 10, 11, 5.5, 6],
        tradestatus=[1, 1, 0, 1, 1],
        volume=[100, 200, 0, 400, 100],
        amount=[1000, 2200, 0, 2400, 660],
    )
    convert_tables(a=rows)
    expected = {
        "$close": [10, 11, NAN, 12, 13.2],
        "$factor": [1, 1, NAN, 2, 2],
        "$close/$factor": [10, 11, NAN, 6, 6.6],
        "$volume*$factor": [100, 200, NAN, 400, 100],
        "$change": [0, 0.1, NAN, 1 / 11, 0.1],
        "$vwap": [10, 11, NAN, 12, 13.2],
    }
    for field, values in expected.items():
        assert read_series("SH600000", field) == pytest.approx(values, nan_ok=True), field


def test_reports_show_after_publication_and_the_period_never_goes_back():
    profit = pl.DataFrame(
        [
            ("sh.600000", "2020-01-07", "2019-06-30", 1.0),
            ("sh.600000", "2020-01-11", "2019-12-31", 3.0),  # A Saturday.
            ("sh.600000", "2020-01-14", "2019-09-30", 2.0),
        ],
        ["code", "pubDate", "statDate", "roeAvg"],
        orient="row",
    )
    reader = convert_tables(a=make_bars("sh.600000", [10] * 420), profit=profit)
    roe = reader.read("SH600000", "roe_avg", 0, 420)
    assert roe[:9] == pytest.approx([NAN, NAN, 1, 1, 1, 3, 3, 3, 3], nan_ok=True)
    assert str(reader.days[np.isfinite(roe)][-1]) == "2021-07-09"


def test_the_trailing_year_and_fundamentals_are_plain_fields(market, reader):
    rows = market.profit.filter(code="sh.600000")
    profit = {str(period): value for period, value in rows.select("statDate", "netProfit").iter_rows()}
    day = D.features(["SH600000"], ["$net_profit_ttm"], "2017-12-01", "2017-12-31").dropna().iloc[-1, 0]
    assert day == pytest.approx(profit["2017-09-30"] + profit["2016-12-31"] - profit["2016-09-30"])
    # Stored exactly like a price, and so as quick to load.
    sizes = {(reader.root / f"features/sh600000/{name}.day.bin").stat().st_size for name in ("close", "roe_avg")}
    assert len(sizes) == 1


def test_a_bar_on_a_closed_day_is_reported_and_left_out():
    Path("files").mkdir()
    make_bars("sh.600000", [10, 10, 10]).write_csv("files/a.csv")
    Path("files/days.csv").write_text("calendar_date,is_trading_day\n2020-01-06,1\n2020-01-07,0\n2020-01-08,1\n")
    summary = convert("files", "qlib")
    assert summary.days.astype(str).tolist() == ["2020-01-06", "2020-01-08"]
    assert "market was closed or no stock has a bar: SH600000 2020-01-07" in str(summary)


def test_pools_keep_delisted_stocks_but_no_index_and_no_old_code():
    volume = list(range(1000, 1080))
    reader = convert_tables(
        index=make_bars("sh.000300", [4000] * 80),
        bank=make_bars("sz.000001", [10] * 80),
        delisted=make_bars("sh.600001", [10] * 71, tradestatus=[1] * 70 + [0]),
        old=make_bars("sz.000022", [5] * 65, volume=volume[:65]),
        new=make_bars("sz.001872", [5] * 80, volume=volume),
    )
    assert reader.read_pool("csi_all") == {"SH600001": [(60, 70)], "SZ000001": [(60, 79)], "SZ001872": [(60, 79)]}
    assert "SH000300" not in reader.read_pool("all")


def test_the_benchmark_holds_last_month_s_members():
    late = make_bars("sh.600002", [10] * 10 + [90] * 10, start="2020-04-20")
    reader = convert_tables(
        a=make_bars("sh.600000", [10] * 87 + [12] * 8), b=make_bars("sh.600001", [10] * 87 + [9] * 8), c=late
    )
    assert reader.read("CSI_ALL_EW", "close", 86, 88) == pytest.approx([1000, 1050])


def test_qlib_s_own_handlers_read_the_directory(reader):
    options = {"instruments": ["SH600000", "SZ000001"], "start_time": "2016-01-01", "end_time": "2016-12-31"}
    close = D.features(options["instruments"], ["$close"], "2016-01-01", "2016-12-31").swaplevel().sort_index()
    for handler in (Alpha158, Alpha360):
        frame = handler(**options, infer_processors=[], learn_processors=[]).fetch(col_set="feature")
        assert frame["VWAP0"][close["$close"].notna()].notna().all()
    prices = D.features(D.instruments("all"), ["$low", "$vwap", "$high", "$factor"]).dropna(how="all")
    assert prices["$vwap"].between(prices["$low"], prices["$high"]).all() and prices["$factor"].notna().all()


GOOD = make_bars("sh.600000", [10, 11, 12])


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (None, "does not exist"),
        ({"notes": pl.DataFrame({"a": [1], "b": [2]})}, "No daily bars"),
        ({"a": GOOD.drop("close")}, "has no close column"),
        (
            {"a": GOOD, "b": make_bars("sh.600000", [10, 11.5])},
            r"Conflicting duplicate rows for SH600000 on 2020-01-07.*a.csv",
        ),
        ({"a": GOOD.with_columns(adjustflag=pl.Series([3, 2, 2]))}, "mixes raw and adjusted"),
        ({"a": GOOD.drop("preclose")}, "no preclose or pctChg"),
        ({"a": GOOD.drop("code")}, "no code column"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_the_directory_alone(tables, message):
    convert_tables(a=GOOD)
    before = read_file_contents("qlib")
    for name, rows in (tables or {}).items():
        Path("bad").mkdir(exist_ok=True)
        rows.write_csv(f"bad/{name}.csv")
    with pytest.raises(InputError, match=message):
        convert("bad", "qlib")
    assert read_file_contents("qlib") == before


def test_a_directory_that_we_did_not_write_is_never_overwritten():
    convert_tables(a=GOOD)
    Path("qlib/qlib_film.json").unlink()
    with pytest.raises(InputError, match="did not write it"):
        convert("qlib_files", "qlib")


def test_a_user_s_own_pool_and_a_new_field_survive_together():
    convert_tables(a=GOOD)
    Path("qlib/instruments/mine.txt").write_text("SH600000\t2020-01-06\t2020-01-07\n")
    before = read_file_contents("qlib/features")
    reader = convert_tables(a=GOOD.with_columns(turn=1.5))
    assert reader.read_pool("mine") == {"SH600000": [(0, 1)]} and read_series("SH600000", "$turn") == [1.5] * 3
    assert before.items() <= read_file_contents("qlib/features").items()


def test_the_script_takes_the_command_s_arguments(pytestconfig):
    convert_tables(a=GOOD)
    output = run_successfully(
        "python", pytestconfig.rootpath / "scripts/convert_baostock.py", "qlib_files", "--to", "again"
    )
    assert "1, with 3 traded days" in output and read_file_contents("again") == read_file_contents("qlib")


def test_the_annual_pool_is_fixed_at_the_previous_year_end():
    """Both stocks change their ST status on 2020-03-02, in opposite directions."""
    day_count, change = 500, 195
    reader = convert_tables(
        a=make_bars("sh.600000", [10] * day_count, "2019-06-03", isST=[0] * change + [1] * (day_count - change)),
        b=make_bars("sh.600001", [10] * day_count, "2019-06-03", isST=[1] * change + [0] * (day_count - change)),
    )
    pool = reader.read_pool("csi_all_annual")
    assert {code: [tuple(reader.days[list(span)].astype(str)) for span in spans] for code, spans in pool.items()} == {
        "SH600000": [("2020-01-01", "2020-12-31")],
        "SH600001": [("2021-01-01", "2021-04-30")],
    }


@pytest.mark.parametrize(
    ("code", "was_st", "suspension_days", "prices", "is_excluded"),
    [
        ("sh.600001", 1, 20, (3.0, 2.7), True),
        ("sh.600001", 1, 20, (3.0, 3.3), False),  # A relisting.
        ("sh.600001", 1, 6, (3.0, 2.7), False),  # An ordinary end of special treatment.
        ("sh.600001", 0, 220, (3.0, 2.7), False),
        ("sz.300001", 0, 220, (3.0, 2.7), True),
        ("sz.300001", 0, 20, (0.8, 0.72), True),
        ("sz.300001", 0, 20, (10.0, 9.0), False),
    ],
)
def test_a_delisting_period_is_recognised_on_its_first_day(code, was_st, suspension_days, prices, is_excluded):
    resumption = 70 + suspension_days
    rows = make_bars(
        code,
        [prices[0]] * resumption + [prices[1]] * 40,
        "2019-01-07",
        tradestatus=[1] * 70 + [0] * suspension_days + [1] * 40,
        isST=[was_st] * resumption + [0] * 40,
    )
    first_day = convert_tables(a=rows).read_pool("csi_all")[code.replace(".", "").upper()][-1][0]
    assert (first_day == resumption + 30) if is_excluded else (first_day <= resumption)


def test_a_stock_is_delisted_only_on_evidence():
    ends_suspended = {"tradestatus": [1, 1, 1, 0]}
    securities = pl.DataFrame(
        {"code": ["sh.600001", "sh.600002"], "code_name": ["甲", "乙"], "ipoDate": "2000-01-04"}
    ).with_columns(outDate=pl.Series([None, "2020-01-10"]))
    reader = convert_tables(
        complete=make_bars("sh.600000", [10] * 8),
        listed=make_bars("sh.600001", [10] * 4, **ends_suspended),
        delisted=make_bars("sh.600002", [10] * 4),
        stopped=make_bars("sh.600003", [10] * 4),
        placeholder=make_bars("sh.600004", [10] * 4, **ends_suspended),
        securities=securities,
    )
    assert [spans[0][1] for spans in reader.read_pool("all").values()] == [7, 7, 4, 7, 3]
    assert reader.security_names == {"SH600001": "甲", "SH600002": "乙"}
    assert "no evidence of delisting: SH600001 after 2020-01-09, SH600003" in str(convert("qlib_files", "qlib"))


def test_beijing_stocks_are_left_out_by_name():
    convert_tables(a=GOOD, b=make_bars("920002", [10] * 3), c=make_bars("430047.BJ", [10] * 3))
    summary = convert("qlib_files", "qlib")
    assert summary.stocks == ["SH600000"] and "Beijing codes are not supported: BJ430047, BJ920002" in str(summary)


def test_st_status_without_the_column_comes_from_the_name_history_or_the_limit():
    closes = [10, 10.1, 9.6, 9.7, 9.8, 10.7, 10.8]  # Locked 5% down on day 2, and beyond 5% on day 5.
    names = pl.DataFrame(
        {"ts_code": "600001.SH", "name": ["样本", "*ST样本", "样本"], "start_date": [20000104, 20200107, 20200109]}
    )
    reader = convert_tables(
        **{code: make_bars(code, closes).drop("isST") for code in ("sh.600000", "sh.600001", "sz.300001")},
        history=names.with_columns(change_reason=pl.lit("其他")),
    )
    assert reader.read_many(["SH600000", "SH600001", "SZ300001"], "is_st", 0, 7).tolist() == [
        [0, 0, 1, 1, 1, 0, 0],
        [0, 1, 1, 0, 0, 0, 0],
        [0] * 7,
    ]
    assert "ST status is inferred from the 5% limit" in str(convert("qlib_files", "qlib"))


def test_index_weights_give_the_pool_and_skip_a_truncated_snapshot():
    rows = [
        ("600000.SH", 20200106, 60.0),
        ("000001.SZ", 20200106, 40.0),
        ("600000.SH", 20200107, 60.0),
        ("600000.SH", 20200108, 70.0),
        ("600999.SH", 20200108, 30.0),
    ]
    weights = pl.DataFrame(rows, ["con_code", "trade_date", "weight"], orient="row")
    reader = convert_tables(
        a=GOOD, b=make_bars("sz.000001", [10] * 3), w=weights.with_columns(index_code=pl.lit("000905.SH"))
    )
    assert reader.read_pool("csi500") == {"SH600000": [(0, 2)], "SZ000001": [(0, 1)]}
    frame = reader.read_index_weights("csi500")
    assert frame.index.strftime("%d").tolist() == ["06", "08"]
    assert frame.fillna(0).to_dict("list") == {"SH600000": [0.6, 0.7], "SH600999": [0, 0.3], "SZ000001": [0.4, 0]}
    assert reader.read_index_weights("csi300") is None


def test_industry_names_ignore_spaces_and_an_infinite_report_value_is_missing():
    codes = ["sh.600000", "sh.600001", "sh.600002"]
    convert_tables(
        bars=pl.concat(make_bars(code, [10] * 3) for code in codes),
        industry=pl.DataFrame({"updateDate": "2020-01-03", "code": codes, "industry": ["银行", " 银行\u3000", "钢铁"]}),
        profit=pl.DataFrame(
            {"code": codes, "pubDate": "2020-01-03", "statDate": "2019-09-30", "roeAvg": [1, np.inf, 2.0]}, strict=False
        ),
    )
    assert "infinite value, taken as missing: SH600001 2019-09-30 roe_avg" in str(convert("qlib_files", "qlib"))
    reader = QlibDataReader(Path("qlib"))
    codes = ["SH600000", "SH600001", "SH600002"]
    assert reader.read_many(codes, "industry", 0, 1).ravel().tolist() == [1, 1, 0]
    assert reader.read_many(codes, "roe_avg", 0, 1).ravel() == pytest.approx([1, NAN, 2], nan_ok=True)


def test_spilling_to_disk_and_small_batches_change_nothing(monkeypatch):
    market = simulate(stocks=20, first_year=2020, last_year=2020)
    market.write(Path("files"))
    convert("files", "in_memory")
    replace(market, bars=market.bars[:0]).write(Path("by_date"))
    market.bars.sort("date").write_csv("by_date/bars.csv")
    monkeypatch.setattr(files, "BLOCK_BYTES", 100_000)
    for name, value in {"MAX_MEMORY_BYTES": 200_000, "CHUNK_ROWS": 500, "BATCH_ROWS": 1000}.items():
        monkeypatch.setattr(bar_buffer, name, value)
    convert("by_date", "spilled")
    assert read_file_contents("spilled") == read_file_contents("in_memory")
