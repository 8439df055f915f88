"""One market, saved in each vendor's layout, gives the same returns, raw prices and volumes, or a refusal."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from qlib_film.data.convert import convert
from qlib_film.errors import InputError
from qlib_film.market.reader import QlibDataReader

PRICES = ["open", "high", "low", "close"]
DAY_COUNT, SPLIT_DAY, DIVIDEND_DAY = 60, 20, 41
CLOSE, PRECLOSE, VOLUME, AMOUNT, FACTOR = map(pl.col, ["close", "preclose", "volume", "amount", "adj_factor"])


def make_truth(seed):
    random = np.random.default_rng(seed)
    close, preclose = np.empty((2, DAY_COUNT))
    price = random.uniform(8, 60)
    for day in range(DAY_COUNT):
        preclose[day] = round(price * {SPLIT_DAY: 1 / 1.5, DIVIDEND_DAY: 0.97}.get(day, 1), 2)
        price = close[day] = round(preclose[day] * (1 + random.normal(0, 0.018)), 2)
    open_ = (preclose * (1 + random.normal(0, 0.004, DAY_COUNT))).round(2)
    high = (np.maximum(open_, close) * (1 + random.uniform(0.001, 0.01, DAY_COUNT))).round(2)
    low = (np.minimum(open_, close) * (1 - random.uniform(0.001, 0.01, DAY_COUNT))).round(2)
    volume = random.integers(10_000, 90_000, DAY_COUNT) * 100.0
    columns = {"date": np.busday_offset("2022-03-01", np.arange(DAY_COUNT)), "open": open_, "high": high, "low": low}
    columns |= {"close": close, "preclose": preclose, "volume": volume}
    columns["amount"] = (volume * (low + (high - low) * random.uniform(0.35, 0.65, DAY_COUNT))).round(2)
    return pl.DataFrame(columns | {"adj_factor": np.cumprod(np.append(3.7, close[:-1] / preclose[1:]))})


def scale_prices(rows, scale, decimals, names=(*PRICES, "preclose")):
    return rows.with_columns((pl.col(name) * scale).round(decimals) for name in names)


def get_percent(decimals):
    return (100 * (CLOSE / PRECLOSE - 1)).round(decimals)


def format_tushare(rows):
    return rows.select(
        *PRICES,
        ts_code=pl.lit("600000.SH"),
        trade_date=pl.col("date").dt.strftime("%Y%m%d"),
        pre_close=PRECLOSE,
        pct_chg=get_percent(4),
        vol=VOLUME / 100,
        amount=AMOUNT / 1000,
    ).reverse()


def format_akshare(rows):
    names = {"date": "日期", "open": "开盘", "close": "收盘", "high": "最高", "low": "最低", "amount": "成交额"}
    extra = {
        "成交量": VOLUME / 100,
        "振幅": pl.lit(1.0),
        "涨跌幅": get_percent(2),
        "涨跌额": (CLOSE - PRECLOSE).round(2),
    }
    return rows.select(*names, **extra).rename(names)


FORWARD = FACTOR / FACTOR.last()
LAYOUTS = {
    "tushare": format_tushare,
    "tushare in shares": lambda rows: format_tushare(rows).with_columns(pl.col("vol") * 100),
    "tushare renamed": lambda rows: format_tushare(rows).drop("ts_code").rename({"vol": "volume"}),
    "tushare forward-adjusted": lambda rows: format_tushare(scale_prices(rows, FORWARD, 4)),
    "akshare": format_akshare,
    "akshare back-adjusted": lambda rows: format_akshare(scale_prices(rows, FACTOR, 4)),
    "units in headers": lambda rows: rows.select(
        "date", *PRICES, **{"昨收": PRECLOSE, "成交量(万手)": VOLUME / 1e6, "成交额\uff08亿元\uff09": AMOUNT / 1e8}
    ),
    "lots": lambda rows: rows.drop("adj_factor").with_columns(VOLUME / 100),
    "lots and ten thousands": lambda rows: rows.drop("adj_factor").with_columns(VOLUME / 100, AMOUNT / 1e4),
    "fraction": lambda rows: rows.with_columns(pct_chg=get_percent(4) / 100).drop("preclose", "adj_factor"),
    "change in yuan": lambda rows: rows.with_columns(change=CLOSE - PRECLOSE).drop("preclose", "adj_factor"),
    "factor": lambda rows: rows.drop("preclose"),
    "factor beside a shifted close": lambda rows: rows.with_columns(preclose=CLOSE.shift()),
    "yahoo": lambda rows: rows.select("date", *PRICES, "volume", (CLOSE * FORWARD).round(6).alias("Adj Close")),
    "qlib": lambda rows: scale_prices(rows, FACTOR / 50, 7).select(
        "date", *PRICES, volume=VOLUME / (FACTOR / 50), factor=FACTOR / 50
    ),
    "back-adjusted with two decimals": lambda rows: scale_prices(rows, FACTOR * 3, 2).drop("adj_factor"),
    "forward-adjusted beside its factor": lambda rows: scale_prices(rows, FORWARD, 4).drop("preclose"),
    "forward-adjusted in lots": lambda rows: scale_prices(rows, FORWARD, 4).with_columns(VOLUME / 100, adjustflag=2),
    "unnamed date": lambda rows: rows.drop("adj_factor").rename({"date": ""}),
}


def convert_files(encoding="utf-8", **tables):
    Path("files").mkdir(exist_ok=True)
    for name, rows in tables.items():
        Path("files", f"{name}.csv").write_bytes(rows.write_csv().encode(encoding))
    convert("files", "qlib")
    reader = QlibDataReader(Path("qlib"))
    return lambda field, code="SH600000": reader.read(code, field, 0, len(reader.days))


def assert_matches(read, truth):
    close, factor = read("close"), read("factor")
    assert close[1:] / close[:-1] == pytest.approx((truth["close"] / truth["preclose"]).to_numpy()[1:], abs=2e-4)
    assert close / factor == pytest.approx(truth["close"].to_numpy(), rel=3e-4)
    assert read("volume") * factor == pytest.approx(truth["volume"].to_numpy(), rel=1e-5)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, seed):
    truth = make_truth(seed)
    read = convert_files(["utf-8", "gbk"][seed], sh600000=LAYOUTS[layout](truth))
    assert_matches(read, truth)
    if layout not in ("yahoo", "qlib"):
        assert read("amount") == pytest.approx(truth["amount"].to_numpy(), rel=1e-5)


def test_columns_may_be_spread_over_files():
    truth = make_truth(0)
    read = convert_files(
        prices_600000=truth.select("date", *PRICES),
        factor_600000=truth.select("date", "adj_factor"),
        volume_600000=truth.select("date", VOLUME / 100, AMOUNT),
        ratios_600000=truth.select("date", "close", peTTM=CLOSE * 2),
    )
    assert_matches(read, truth)
    assert read("pe_ttm") == pytest.approx(2 * truth["close"].to_numpy())


def test_a_history_may_change_vendor():
    truth = make_truth(0)
    assert_matches(convert_files(sh600000=format_akshare(truth[:30]), later=format_tushare(truth[25:])), truth)


def subtract_dividends(rows, yuan):
    return rows[DIVIDEND_DAY + 1 :].drop("adj_factor").with_columns((pl.col(*PRICES, "preclose") - yuan).round(2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: scale_prices(rows, FORWARD, 4, PRICES), "on 2022-03-02 .*preclose .* previous row's close"),
        (lambda rows: rows.with_columns(pct_chg=-get_percent(4)), "close .*, preclose .* and pct_chg .* disagree"),
        (lambda rows: subtract_dividends(rows, rows["low"].min() / 2), "subtracting dividends"),
        (lambda rows: subtract_dividends(rows, rows["close"][-1]), "Prices below 0"),
        (lambda rows: scale_prices(rows, FACTOR, 2).with_columns(adjustflag=3), "marked as raw.*amount / volume"),
        (lambda rows: scale_prices(rows, FACTOR, 2).select("date", *PRICES, FACTOR), "already adjusted"),
        (lambda rows: rows.select("date", *PRICES, pct_chg=100 * CLOSE.pct_change()), "beyond any price limit"),
    ],
)
def test_bars_that_contradict_themselves_are_refused(change, message):
    with pytest.raises(InputError, match=f"SH600000.*{message}"):
        convert_files(sh600000=change(make_truth(0)))


def test_one_false_percentage_is_reported_and_ignored():
    truth = make_truth(0)
    percent = pl.when(pl.int_range(DAY_COUNT) == 7).then(9.0).otherwise(get_percent(4))
    assert_matches(convert_files(sh600000=truth.with_columns(pctChg=percent)), truth)
    assert "preclose is used: SH600000 2022-03-10" in str(convert("files", "qlib"))


def test_a_bare_code_is_an_index_only_with_an_index_s_values():
    stock = make_truth(0).drop("adj_factor").with_columns(code=pl.lit("000905"))
    index = scale_prices(stock, pl.lit(200), 2).with_columns(AMOUNT * 1000, VOLUME * 1000)
    read = convert_files(stock=stock, index=index)
    assert read("close", "SZ000905")[0] == pytest.approx(stock["close"][0])
    assert read("close", "SH000905")[0] == pytest.approx(index["close"][0])
    with pytest.raises(InputError, match="index SH000905 or the back-adjusted stock SZ000905"):
        convert_files(index=index.drop("amount", "volume"))


def test_a_tdx_title_states_the_adjustment():
    truth = make_truth(0)[DIVIDEND_DAY:]
    rows = truth.select(pl.col("date").dt.strftime("%m/%d/%Y"), *PRICES, "volume", "amount")
    body = rows.write_csv(separator="\t", include_header=False)
    text = f"600000 样本 日线 前复权\n  日期\t 开盘\t 最高\t 最低\t 收盘\t 成交量\t 成交额\n{body}数据来源:通达信\n"
    Path("files").mkdir()
    Path("files/SH#600000.txt").write_bytes(text.replace("\n", "\r\n").encode("gbk"))
    assert_matches(convert_files(), truth)
