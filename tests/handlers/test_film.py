import pickle
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from qlib.data import D

from qlib_film.data.convert import convert
from qlib_film.errors import InputError
from qlib_film.handlers import FilmHandler
from qlib_film.market.codes import format_baostock_code
from tests.helpers import activate_directory, convert_tables, make_bars, make_film_dataset


def fetch_raw(**options):
    return FilmHandler(**options).fetch(data_key="raw")


def test_features_and_labels_equal_the_reference_on_real_data(shared):
    expected = pd.read_csv(shared / "market/expected_features.csv")
    decode = runpy.run_path(shared / "market/unpack.py")["decode"]
    codes = [format_baostock_code(code) for code in expected["instrument"].unique()]
    Path("files").mkdir()
    for part in (shared / "market").glob("bars-*.parquet"):
        for code, rows in pd.read_parquet(part, filters=[("code", "in", codes)]).groupby("code", observed=True):
            decode(code, rows).to_csv(f"files/{code}.csv")
    convert("files", "qlib")
    activate_directory("qlib")
    frame = fetch_raw(instruments="all", sampling=1, fundamentals=[])
    keys = list(zip(pd.to_datetime(expected["date"]), expected["instrument"], strict=True))
    np.testing.assert_allclose(frame.loc[keys], expected.iloc[:, 2:], rtol=1e-4, atol=2e-6)


def test_one_day_s_features_equal_those_of_a_long_period_bit_for_bit(reader):
    expressions = ["EMA($close, 120) / $close", "$close / Mean($close, 0)", "Mean(CSRank($turn), 5)"]
    options = {"instruments": "csi300", "window": 3, "features": ["ret5", *expressions], "fundamentals": "extended"}
    dataset = make_film_dataset(**options)
    whole, index = dataset.get_samples("test")
    day, _ = FilmHandler(**options, start_time="2020-12-31", sampling=1).get_samples(slice(None))
    last = whole.days[-1]
    assert index[last][0][0] == pd.Timestamp("2020-12-31") and day.context.any(dim=0).all()
    assert day.gather_windows(slice(None)).equal(whole.gather_windows(last)) and day.context.equal(whole.context[last])


def test_the_label_keeps_a_delisted_stock_s_last_price_and_suspensions_give_no_sample():
    convert_tables(
        a=make_bars("sh.600000", [10, 11, 11, 13, 14], tradestatus=[1, 1, 0, 1, 1]), b=make_bars("sh.600001", [10, 9])
    )
    labels = fetch_raw(instruments="all", sampling=1, horizon=2, features=["ret1"], fundamentals=[])["label"]
    assert labels.xs("SH600000", level=1).to_list() == pytest.approx([0.1, 2 / 11, np.nan, np.nan], nan_ok=True)
    assert labels.xs("SH600001", level=1).to_list() == pytest.approx([-0.1, 0])


def test_windows_hold_the_frame_s_rows_and_a_new_member_has_a_real_one(reader):
    dataset = make_film_dataset(instruments="csi300", sampling=1, window=5)
    samples, index = dataset.get_samples("valid")
    frame = dataset.prepare("valid", "feature")
    windows = samples.gather_windows(slice(None)).numpy()
    assert np.array_equal(np.hstack([windows[:, -1], samples.context]), frame) and index.equals(frame.index)
    is_first_stock = index.get_level_values("instrument") == index[0][1]
    assert np.array_equal(windows[is_first_stock][10], frame[is_first_stock].iloc[6:11, :12])
    joins = [
        (pd.Timestamp(reader.days[a]), code) for code, spans in reader.read_pool("csi300").items() for a, _ in spans
    ]
    new_members = [index.get_loc(key) for key in joins if key in index]
    assert new_members and windows[new_members].any(axis=2).mean() > 0.9


def test_memory_does_not_grow_with_the_window(reader):
    short, long = (FilmHandler(window=window).panel.values.nbytes for window in (10, 120))
    assert long < 1.1 * short


def test_an_expression_is_ranked_like_a_built_in_feature(reader):
    handler = FilmHandler(features=["hl_range"], extra_features={"own_range": "($high - $low) / $close"})
    frame = pickle.loads(pickle.dumps(handler)).fetch(col_set="feature")
    assert frame["own_range"].corr(frame["hl_range"]) > 0.9999 and frame["own_range"].abs().max() == 0.5


def test_learning_options_do_not_change_the_test_labels(reader):
    plain = make_film_dataset()
    other = make_film_dataset(
        learn_sampling=5, learn_horizons=[5], fundamentals=["profit_growth"], learn_requires="profit_growth"
    )
    assert other.prepare("test", "label").equals(plain.prepare("test", "label"))
    learned = other.prepare("train", data_key="learn")
    assert learned.index[0][0] > pd.Timestamp("2014-12-01")
    assert len(learned) > 2.5 * len(plain.prepare("train", data_key="learn")) and learned["label"].std() < 0.28


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizn": 5}, "Did you mean 'horizon'"),
        ({"instruments": "csi1000"}, "Available: all, csi100, csi300"),
        ({"fundamentals": ["yoy_ni"]}, "missing the fields yoy_ni"),
        ({"extra_features": {"peek": "Ref($close, -1)"}}, "looks 1 days ahead"),
        ({"extra_features": {"broken": "Mean($close"}}, "Feature broken: Invalid expression .* never closed"),
        ({"extra_features": {"x": "Delta($close,-20)/$close"}}, "Feature x: .* looks 20 days ahead"),
        ({"extra_features": {"x": "$$pe_ttm"}}, "Feature x: .* point-in-time"),
        ({"features": ["ret2O"]}, "Did you mean the built-in 'ret20'"),
        ({"fundamentals": ["ret5"]}, "ret5 twice"),
        ({"features": ["industry"]}, "is a category"),
        ({"unranked": ["ret6"]}, "Unknown feature in unranked"),
        ({"learn_neutralise": ["size"]}, "missing the fields size"),
        ({"learn_horizons": [40]}, "may not exceed"),
    ],
)
def test_invalid_options_are_refused(reader, options, message):
    with pytest.raises(InputError, match=message):
        make_film_dataset(**options)


def test_a_neutralised_training_label_is_the_residual_on_the_style(reader):
    plain, neutral = (
        make_film_dataset(fundamentals=["float_size"], **options)
        for options in ({}, {"learn_neutralise": ["float_size"]})
    )
    before, after = (data.prepare("train", data_key="learn").loc["2016-06-30"] for data in (plain, neutral))
    line = np.polyval(np.polyfit(before["float_size"], before["label"], 1), before["float_size"])
    np.testing.assert_allclose(after["label"], before["label"] - line, atol=1e-6)
    assert neutral.prepare("test").equals(plain.prepare("test"))


def test_the_industry_is_a_category(reader):
    dataset = make_film_dataset(window=1, fundamentals=["industry"], learn_neutralise=["industry", "Log($volume)"])
    plain = make_film_dataset(window=1, fundamentals=["Log($volume)"]).prepare("train", data_key="learn")
    plain, frame = plain.loc["2016-06-30"], dataset.prepare("train", data_key="learn").loc["2016-06-30"]
    industry = D.features(frame.index, ["$industry"], "2016-06-30", "2016-06-30")["$industry"].to_numpy()
    assert np.array_equal(frame["industry"], industry) and len(set(industry)) > 2
    design = np.column_stack([pd.get_dummies(industry), plain["Log($volume)"]]).astype(float)
    expected = plain["label"] - design @ np.linalg.lstsq(design, plain["label"])[0]
    np.testing.assert_allclose(frame["label"], expected, atol=1e-6)
    samples, _ = dataset.get_samples(slice("2016-06-30", "2016-06-30"))
    assert samples.context_names[1] == "industry_1"
    assert np.array_equal(samples.context, np.eye(len(samples.context_names))[industry.astype(int)])


def test_exposures_are_the_handler_s_features_or_ranked_expressions(reader):
    dataset = make_film_dataset(window=1, fundamentals=["float_size", "turn5"])
    frame = dataset.prepare("test").iloc[::-1]
    exposures, industry = dataset.handler.compute_exposures(frame.index, ["industry", "float_size", "1 * turn5"])
    assert np.array_equal(exposures[["float_size", "1 * turn5"]], frame[["float_size", "turn5"]])
    expected = D.features(frame.index.unique("instrument"), ["$industry"], "2019-01-01").swaplevel()
    assert np.array_equal(industry, expected["$industry"].reindex(frame.index), equal_nan=True)
    assert len(exposures.columns) == 2
    with pytest.raises(InputError, match="float_size"):
        dataset.handler.check_exposures(["float_siz"])


def test_market_wide_and_unranked_features_keep_their_values(reader):
    index_change = {"market": "Mask($change, 'SH000300')"}
    options = {"extra_features": index_change, "fundamentals": [{"regime": "CSMean(ret5)"}, "turn5"]}
    handler = FilmHandler(start_time="2020-12-31", features="ret5", unranked=["turn5"], **options)
    frame, raw = handler.fetch(), handler.fetch(data_key="raw")
    assert (frame["market"] == reader.read("SH000300", "change", 0, len(reader.days))[-1]).all()
    np.testing.assert_allclose(frame["regime"], raw["ret5"].mean(), rtol=1e-5)
    assert frame["turn5"].equals(raw["turn5"].fillna(0)) and frame["ret5"].max() == 0.5


def test_a_library_adds_the_names_that_are_not_listed(reader):
    handler = FilmHandler(features=["ret1", "turn5"], fundamentals=["roeAvg", "extended", "film"])
    assert handler.fundamentals[:2] == ["roe_avg", "ret60"] and len(handler.fundamentals) == 20 + 55 - 2
    assert set(FilmHandler(features=["turn5"], fundamentals=["pe_ttm"]).required_fields) == {"turn", "pe_ttm", "change"}


def test_fundamentals_are_winsorised_and_window_features_are_not():
    convert_tables(bars=pl.concat(make_bars(f"sh.{600000 + n}", [10, 10], volume=1000.0 + n) for n in range(201)))
    options = {"features": [{"series": "$volume"}], "fundamentals": [{"context": "$volume"}]}
    frame = FilmHandler(instruments="all", sampling=1, **options).fetch().loc["2020-01-07"].iloc[[0, 2, 3, -3, -1]]
    assert frame["series"].to_list() == pytest.approx([-0.5, -0.49, -0.485, 0.49, 0.5])
    assert frame["context"].to_list() == pytest.approx([-0.495, -0.495, -0.485, 0.495, 0.495])


def test_a_next_day_label_trains_only_on_stocks_that_can_be_bought():
    closes = {
        "sh.600000": [10, 10, 10, 10.2, 10.3, 10.4],
        "sh.600001": [10, 10, 10, 11, 12, 12],  # It opens at the limit on the entry day.
        "sh.600002": [10, 10, 10, 10, 10.5, 10.5],  # It is suspended on the entry day.
        "sh.600003": [10, 10, 10, 10, 9.5, 9.5],  # It is suspended on the exit day.
    }
    statuses = {"sh.600002": [1, 1, 1, 0, 1, 1], "sh.600003": [1, 1, 1, 1, 1, 0]}
    convert_tables(
        **{code: make_bars(code, values, tradestatus=statuses.get(code, 1)) for code, values in closes.items()}
    )
    handler = FilmHandler(
        instruments="all", sampling=1, horizon=2, label_price="open", features="ret1", fundamentals=[]
    )
    labels, learned = (handler.fetch(data_key=key).loc["2020-01-08", "label"] for key in ("infer", "learn"))
    assert handler.label_span == (1, 3)
    assert labels.to_list() == pytest.approx([10.4 / 10.2 - 1, 1 / 11, np.nan, -0.05], nan_ok=True, abs=1e-6)
    assert learned.to_dict() == {"SH600000": 0.5, "SH600003": -0.5}


def test_the_training_label_mixes_the_rank_with_the_standardised_return(reader):
    dataset = make_film_dataset(window=1, fundamentals=[], learn_return_weight=0.25)
    learned, returns = (dataset.prepare("train", "label", key).loc["2016-06-30", "label"] for key in ("learn", "infer"))
    rank = (returns.rank() - 1) / (len(returns) - 1) - 0.5
    score = ((returns - returns.mean()) / returns.std(ddof=0)).clip(-3, 3) / 12**0.5
    np.testing.assert_allclose(learned, 0.75 * rank + 0.25 * score, atol=1e-6)


def test_options_stored_by_release_0_2_0_keep_their_ranked_inputs(reader):
    stored = {"instruments": "csi_all", "start_time": "2020-12-31", "end_time": None, "features": ["ret1"]}
    stored |= {"fundamentals": ["industry"], "extra_features": {"market": "Mask($change, 'SH000300')"}}
    handler = FilmHandler()
    handler.options.__setstate__({"__dict__": stored})
    frame = handler.fetch(col_set="feature")
    assert list(frame) == ["ret1", "market", "industry"] and not frame["market"].any()
    assert 0 < frame["industry"].max() <= 0.5 and handler.label_span == (0, 20)


def test_the_training_label_averages_the_horizons_ranks_among_the_day_s_samples(reader):
    options = {"window": 1, "features": "ret1", "fundamentals": [], "end_time": "2016-12-31"}
    learned = FilmHandler(**options, learn_horizons=[5]).fetch(data_key="learn")["label"]
    days = [FilmHandler(**options, horizon=days).fetch()["label"].groupby(level="datetime") for days in (5, 20)]
    short, long = ((day.rank() - 1) / (day.transform("count") - 1) - 0.5 for day in days)
    np.testing.assert_allclose(learned, (short + long) / 2, atol=1e-6)
