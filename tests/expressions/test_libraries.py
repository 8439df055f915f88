"""Each built-in feature against its definition in pandas, on one stock's traded days."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from qlib_film.errors import InputError
from qlib_film.expressions import LIBRARIES, evaluate_panel, get_library

FIELDS = "open high low close vwap volume factor change turn pe_ttm pb_mrq ps_ttm net_profit net_profit_ttm roe_ttm"
REPORT_FIELDS = "roe_avg np_margin gp_margin net_profit eps_ttm"


def mean(values, window):
    return values.rolling(window).mean()


def std(values, window):
    return values.rolling(window).std(ddof=0)


def take_at_last_report(reported, values):
    """Return `values` of the last day, within 240, on which `reported` changed."""
    result, changes = [], np.flatnonzero(reported.diff().abs() > 0)
    for day in range(len(values)):
        recent = changes[(changes <= day) & (changes > day - 240)]
        result.append(values.iloc[recent[-1]] if len(recent) else np.nan)
    return pd.Series(result, values.index)


def compute_growth(current, previous):
    return (current - previous) / (current.abs() + previous.abs())


def compute_expected(bars):
    close, change, turn, profit = bars.close, bars.change, bars.turn, bars.net_profit_ttm
    gap, bar_range, float_value = bars.open / close.shift(), bars.high / bars.low - 1, close * bars.volume / turn * 100
    ratios = {name: getattr(bars, name).shift() * (1 + change) for name in ("pe_ttm", "pb_mrq", "ps_ttm")}
    surprise, day = take_at_last_report(profit, profit.diff()), pd.Series(range(len(close)), close.index)
    gains, losses = mean(change.clip(lower=0), 14), mean(-change.clip(upper=0), 14)
    shares, centred = bars.volume * bars.factor, lambda values: values - values.mean()
    by_window = {
        ("ret", 5, 20, 60, 120): close.pct_change,
        ("vol", 20, 60, 240): lambda n: std(change, n),
        ("turn", 1, 5, 20, 240): lambda n: mean(turn, n),
        ("overnight", 1, 20, 120): lambda n: mean(np.log(gap), n),
        ("intraday", 1, 5, 20, 120): lambda n: mean(np.log(close) - np.log(bars.open), n),
        ("gap_size", 20): lambda n: mean((gap - 1).abs(), n),
        ("vwap_gap", 1, 5, 20, 60): lambda n: mean(close / bars.vwap, n) - 1,
        ("vwap_place", 20): lambda n: mean((bars.high + bars.low) / bars.vwap, n),
        ("range", 5, 20): lambda n: mean(bar_range, n),
        ("range_spread", 20): lambda n: std(bar_range, n),
        ("upper_shadow", 20): lambda n: mean(bars.high / np.maximum(bars.open, close), n),
        ("lower_shadow", 20): lambda n: mean(np.minimum(bars.open, close) / bars.low, n),
        ("max_ret", 20): lambda n: change.rolling(n, min_periods=1).max(),
        ("skew", 60): lambda n: change.rolling(n).apply(lambda x: (centred(x) ** 3).mean() / x.std() ** 3, raw=True),
        ("below_high", 20, 240): lambda n: close / close.rolling(n, min_periods=1).max(),
        ("calm_ret", 120): lambda n: mean(change / (bar_range + 0.02), n),
        ("busy_ret", 20, 60): lambda n: (change * turn).rolling(n).sum() / turn.rolling(n).sum(),
        ("turn_surge", 60, 240): lambda n: mean(turn, {60: 5, 240: 20}[n]) / mean(turn, n),
        ("turn_spread", 20, 60): lambda n: std(turn, n) / mean(turn, n),
        ("price_turn", 20, 60): lambda n: np.log(close).rolling(n).corr(turn),
        ("ret_turn", 20): lambda n: change.rolling(n).corr(turn),
        ("turn_then_ret", 60): lambda n: change.rolling(n).corr(turn.shift()),
        ("amount_spread", 20): lambda n: std(close * bars.volume, n),
        ("illiquidity", 20): lambda n: mean(change.abs() / close / bars.volume, n),
    }
    return {
        **{f"{name}{n}": function(n) for (name, *windows), function in by_window.items() for n in windows},
        **{name: getattr(bars, name) for name in REPORT_FIELDS.split()},
        **ratios,
        "ret1": change,
        "pct_chg": change * 100,
        "ma5_20": mean(close, 5) / mean(close, 20) - 1,
        "ma20_60": mean(close, 20) / mean(close, 60) - 1,
        "volume_ratio": shares / mean(shares, 20).shift(),
        "hl_range": (bars.high - bars.low) / close,
        "rsi14": 100 * gains / (gains + losses),
        "momentum": close.pct_change(220).shift(20),
        "float_size": np.log(float_value),
        "price": close / bars.factor,
        "earnings_yield": 1 / ratios["pe_ttm"],
        "book_yield": 1 / ratios["pb_mrq"],
        "sales_yield": 1 / ratios["ps_ttm"],
        "earnings_yield_change": (1 / ratios["pe_ttm"]).diff(60),
        "profit_growth": compute_growth(profit, profit.shift(240)),
        "profit_surprise": surprise / float_value,
        "quarter_growth": compute_growth(profit, take_at_last_report(profit, profit.shift())),
        "roe_surprise": take_at_last_report(bars.roe_ttm, bars.roe_ttm.diff()),
        "margin_change": bars.gp_margin.diff(240),
        "report_gap": take_at_last_report(bars.net_profit, bars.low / close.shift()),
        "report_age": day - take_at_last_report(bars.net_profit, day),
    }


def test_every_film_and_extended_feature_has_its_expected_value(reader):
    codes, day_count = list(reader.read_pool("all")), len(reader.days)
    is_traded = np.isfinite(reader.read_many(codes, "close", 0, day_count))
    code = codes[np.argmax((is_traded[:, 1:] & ~is_traded[:, :-1]).sum(axis=1))]
    fields = {name: reader.read(code, name, 0, day_count) for name in f"{FIELDS} {REPORT_FIELDS}".split()}
    traded = pd.DataFrame(fields, dtype=float).dropna(subset="close")
    assert traded.index.diff().max() > 1
    expected = pd.DataFrame(compute_expected(SimpleNamespace(**traded))).reindex(range(day_count))
    assert set(expected) == {*get_library("film"), *get_library("extended")}
    for name, actual in zip(expected, evaluate_panel(reader, list(expected), [code], 0, day_count), strict=True):
        assert expected[name].nunique() > 5, name
        tolerance = 1e-3 if name == "skew60" else 1e-5  # Its standard deviation is padded by 1e-6.
        np.testing.assert_allclose(actual[0], expected[name], 3e-4, tolerance * expected[name].std(), err_msg=name)


def test_alpha101_against_pandas(reader):
    pool, days = reader.read_pool("all"), (600, 700)
    codes = [code for code in pool if np.isfinite(reader.read(code, "close", *days)).all()]
    open_, high, low, close, volume, vwap = (
        pd.DataFrame(reader.read_many(codes, name, *days).T.astype(float))
        for name in ("open", "high", "low", "close", "volume", "vwap")
    )
    change, step = pd.DataFrame(reader.read_many(codes, "change", *days).T.astype(float)), close.diff()

    def rank(frame):
        return frame.rank(axis=1, pct=True)

    index_of_max = close.rolling(30).apply(np.argmax, raw=True)
    base = close.where(change >= 0, change.rolling(20).std())
    expected = {
        "alpha001": rank(base.rolling(5).apply(np.argmax, raw=True)) - 0.5,
        "alpha006": -open_.rolling(10).corr(volume),
        "alpha009": step.where((step.rolling(5).min() > 0) | (step.rolling(5).max() < 0), -step),
        "alpha022": -high.rolling(5).corr(volume).diff(5) * rank(close.rolling(20).std()),
        "alpha054": -(low - close) * open_**5 / ((low - high) * close**5),
        "alpha057": -(close - vwap) / ((2 * rank(index_of_max) + rank(index_of_max).shift()) / 3),
        "alpha101": (close - open_) / (high - low + 0.001),
    }
    panel = dict(
        zip(LIBRARIES["alpha101"], evaluate_panel(reader, list(LIBRARIES["alpha101"]), codes, *days), strict=True)
    )
    for name, values in expected.items():
        np.testing.assert_allclose(panel[name].T[40:], values[40:], rtol=1e-3, atol=1e-4, err_msg=name)
    assert (
        len(panel) == 101 and [name for name, values in panel.items() if np.ptp(values[np.isfinite(values)]) == 0] == []
    )


def test_libraries_share_no_name():
    names = [name for library in LIBRARIES.values() for name in library]
    assert len(names) == len(set(names))
    with pytest.raises(InputError, match="Did you mean 'alpha158'"):
        get_library("alpha185")
