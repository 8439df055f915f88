"""Causality, independence of what is loaded, and the operators that Qlib lacks."""

import random

import numpy as np
import pandas as pd
import pytest

from qlib_film.errors import InputError
from qlib_film.expressions import engine, evaluate_panel
from qlib_film.market.indexing import build_membership_mask
from qlib_film.market.reader import QlibDataReader


def evaluate(reader, expressions, start=0, stop=None, codes=None, **options):
    codes = codes or list(reader.read_pool("all"))
    stop = stop or len(reader.days)
    return evaluate_panel(reader, expressions, codes, start, stop, reader.read_pool("some"), **options)


def assert_matches(reader, expected, atol=1e-6):
    """`expected` maps expressions to frames of days by stocks. Days outside a stock's files must be NaN."""
    pool = reader.read_pool("all")
    is_listed = build_membership_mask(pool, list(pool), 0, len(reader.days))
    for actual, (expression, frame) in zip(evaluate(reader, list(expected)), expected.items(), strict=True):
        assert np.isfinite(actual).mean() > 0.3, expression
        values = np.where(is_listed, np.asarray(frame, float).T, np.nan)
        np.testing.assert_allclose(actual, values, rtol=1e-4, atol=atol, err_msg=expression)


@pytest.fixture(scope="module")
def random_panel(gapped_directory, generate_expression):
    generator, reader = random.Random(1), QlibDataReader(gapped_directory)
    expressions = [generate_expression(generator, 1 + number % 3, False) for number in range(120)]
    panel = evaluate(reader, expressions)
    assert np.isfinite(panel).mean() > 0.5
    return reader, expressions, panel


def test_deleting_the_future_changes_no_bit(random_panel, truncated_directory):
    _, expressions, panel = random_panel
    np.testing.assert_array_equal(evaluate(QlibDataReader(truncated_directory), expressions), panel[:, :, :101])


@pytest.mark.parametrize(("start", "stop"), [(41, 97), (131, 132), (159, 160)])
def test_the_first_day_loaded_changes_no_bit(random_panel, start, stop):
    reader, expressions, panel = random_panel
    np.testing.assert_array_equal(evaluate(reader, expressions, start, stop), panel[:, :, start:stop])


def test_sampled_days_and_a_subset_of_stocks_change_no_bit(random_panel):
    reader, expressions, panel = random_panel
    days = np.arange(50, 160, 7)
    actual = evaluate(reader, expressions, codes=["SH600007", "SH600001"], days=days)
    np.testing.assert_array_equal(actual, panel[:, [7, 1]][:, :, days])


def test_the_size_of_the_working_set_changes_no_bit(random_panel, monkeypatch):
    limits = {"_MAX_STOCKS_PER_BLOCK": 5, "_CELLS_PER_CROSS_SECTION": 800, "_CELLS_PER_TASK": 300}
    for name, value in (limits | {"_CROSS_SECTIONS_PER_PASS": 2, "_FIELD_CACHE_BYTES": 3000}).items():
        monkeypatch.setattr(engine, name, value)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    reader, expressions, panel = random_panel
    np.testing.assert_array_equal(evaluate(reader, expressions[:60]), panel[:60])


def test_days_outside_the_calendar_unknown_stocks_and_missing_fields_are_nan(gapped):
    panel = evaluate(gapped, ["1 + 0 * $close", "$absent"], -2, 163, ["SH600000", "SH609999"])
    assert np.isfinite(panel).sum(axis=2).tolist() == [[160, 0], [0, 0]] and np.isnan(panel[..., [0, 1, -3]]).all()


def test_an_unknown_index_is_named(gapped):
    with pytest.raises(InputError, match=r"no instrument 'SH000905'.* SH000300"):
        evaluate(gapped, ["$close / Mask($close, 'SH000905')"])


def test_cross_sections_equal_pandas_over_the_members(gapped, read_wide):
    close, volume, industry = map(read_wide, ("close", "volume", "industry"))
    is_member = build_membership_mask(gapped.read_pool("some"), list(close), 0, len(close)).T
    members = close.where(is_member)
    stacked = members.stack()
    groups = stacked.groupby([stacked.index.get_level_values(0), industry.stack().reindex(stacked.index)])

    def compute_residuals(has_dummies):
        result = members * np.nan
        for day in close.index:
            rows = pd.DataFrame({"y": members.loc[day], "x": volume.loc[day], "group": industry.loc[day]})
            rows = rows.dropna() if has_dummies else rows.assign(group=0).dropna()
            design = np.column_stack([rows["x"] / 1e4, pd.get_dummies(rows["group"])]).astype(float)
            result.loc[day, rows.index] = rows["y"] - design @ np.linalg.lstsq(design, rows["y"])[0]
        return result

    assert_matches(
        gapped,
        {
            "CSRank($close)": members.rank(axis=1, pct=True),
            "Mean(CSRank($close), 3)": members.rank(axis=1, pct=True).rolling(3, min_periods=1).mean(),
            "CSZScore($close)": members.sub(members.mean(axis=1), axis=0).div(members.std(axis=1), axis=0),
            "CSScale(10 - $close)": (10 - members).div((10 - members).abs().sum(axis=1), axis=0),
            "$close - CSMean($close)": close.sub(members.mean(axis=1), axis=0),
            "GroupRank($close, $industry)": groups.rank(pct=True).unstack().reindex_like(close),
            "GroupDemean($close, $industry)": (stacked - groups.transform("mean")).unstack().reindex_like(close),
            "CSResidual($close, $volume)": compute_residuals(False),
            "CSResidual($close, $volume, $industry)": compute_residuals(True),
        },
    )


def test_weighted_windows_equal_numpy(gapped, read_wide):
    x, y = read_wide("change").iloc[:, [0, *range(4, 12)]], read_wide("close").iloc[:, [0, *range(4, 12)]]
    expressions = ["EWMean($close, 11, 4)", "EWCov($change, $close, 11, 4)", "EWStd($close, 11, 4)"]
    expressions += ["Beta($close, $change, 11, 4)", "Beta($close, $change, 11)", "DecayLinear($close, 11)"]
    panel = evaluate(gapped, expressions, codes=list(x))
    for stock, day in [(stock, day) for stock in range(9) for day in range(10, 160, 13)]:
        a, b = x.iloc[day - 10 : day + 1, stock].to_numpy(), y.iloc[day - 10 : day + 1, stock].to_numpy()
        if (known := np.isfinite(a)).sum() > 1:
            a, b, weights = a[known], b[known], 0.5 ** (np.arange(10, -1, -1)[known] / 4)
            covariance = np.cov(a, b, aweights=weights, ddof=0)
            expected = [np.average(b, weights=weights), covariance[0, 1], covariance[1, 1] ** 0.5]
            expected += [np.polyfit(a, b, 1, w=weights**0.5)[0], np.polyfit(a, b, 1)[0]]
            expected.append(np.average(b, weights=np.arange(1, 12)[known]))
            np.testing.assert_allclose(panel[:, stock, day], expected, rtol=1e-4, atol=1e-6)


def test_traded_windows_events_and_the_valuation_lag(gapped, read_wide):
    close, change, ratio = map(read_wide, ("close", "change", "pe_ttm"))

    def over_traded_days(frame, function):
        return frame.apply(lambda column: function(column.dropna())).reindex_like(frame)

    lagged = over_traded_days(ratio, lambda values: values.where(values != 0).shift()) * (1 + change)
    day_numbers = (close * 0).fillna(0).add(close.index, axis=0)
    assert_matches(
        gapped,
        {
            "Traded(Mean($close, 5))": over_traded_days(close, lambda values: values.rolling(5, min_periods=1).mean()),
            "Ref(ret5, 2)": over_traded_days(close, lambda values: values.pct_change(5)).shift(2),
            "FullMean($close, 4)": close.rolling(4).mean(),
            "FullStd($change, 4)": change.rolling(4).std(ddof=0),
            "ValueWhen($change > 0.02, $close, 6)": close.where(change > 0.02).ffill(limit=5),
            "DaysSince($change > 0.02, 6)": day_numbers - day_numbers.where(change > 0.02).ffill(limit=5),
            "-Exp(FillNa($change, 1)) + SignedPower($change, 2)": change * change.abs() - np.exp(change.fillna(1)),
            "FillNa($close, 7)": close.fillna(7),
            "pe_ttm": lagged,
            "$pe_ttm": ratio.shift() * (1 + change),
            "Feature('PE_TTM')": ratio.shift() * (1 + change),
        },
    )
