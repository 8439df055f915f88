from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from qlib_film.errors import InputError
from qlib_film.market.reader import QlibDataReader
from qlib_film.risk import STYLE_NAMES, compute_bias_statistics, load_risk_model
from tests.risk.helpers import assert_snapshots_equal, make_planted_market


def test_factor_and_specific_returns_sum_to_each_return(planted, planted_model):
    for day in (30, 500, 650):
        returns = planted.fields["close"][:, day] / planted.fields["close"][:, day - 1] - 1
        exposures = planted_model.get_exposures(day - 1, planted.codes)
        explained = exposures @ planted_model.get_factor_returns(day, day + 1).iloc[0]
        np.testing.assert_allclose(
            explained + planted_model.get_specific_returns(day, planted.codes), returns, atol=1e-6
        )


def test_the_planted_structure_is_recovered(planted, planted_model):
    snapshot = planted_model.get_snapshot(799, planted.codes)
    assert snapshot.style_names == STYLE_NAMES[:8]
    assert snapshot.exposures[:, 9:].argmax(axis=1).tolist() == [0, 1, 2, 3] * 30
    errors = np.log(snapshot.specific_variance**0.5 / planted.specific_volatility)
    assert abs(errors.mean()) < 0.05 and errors.std() < 0.15
    industry = np.arange(120) % 4
    long_short = ((industry == 0) * 1 - (industry == 1)) / 30
    for weights, factor_variance in [(long_short, 2 * 0.006**2), (np.full(120, 1 / 120), 0.012**2 + 0.006**2 / 4)]:
        expected = factor_variance + weights**2 @ planted.specific_volatility**2
        forecasts = [
            planted_model.get_snapshot(day, planted.codes).compute_variance(weights) for day in range(300, 800, 50)
        ]
        assert np.mean(forecasts) ** 0.5 == pytest.approx(expected**0.5, rel=0.2)


def test_the_forecast_includes_a_factor_that_the_model_lacks(tmp_path):
    """Two interleaved groups in every industry load on a hidden factor with opposite signs."""
    market = make_planted_market(day_count=600, seed=1)
    signs = np.where(np.arange(120) // 4 % 2, 1.0, -1.0)
    hidden = signs[:, None] * np.random.default_rng(2).normal(0, 0.005, 600)
    market.fields["change"] += hidden
    market.fields["close"] = 10 * (1 + market.fields["change"]).cumprod(axis=1)
    weights, model = signs[2:] / 118, load_risk_model(market.write(tmp_path))
    expected = 0.005**2 + weights**2 @ market.specific_volatility[2:] ** 2
    snapshot = model.get_snapshot(540, market.codes[2:])
    assert snapshot.compute_variance(weights) ** 0.5 == pytest.approx(expected**0.5, rel=0.25)
    assert replace(snapshot, specific_loadings=None).compute_variance(weights) < 0.4 * expected


@pytest.mark.parametrize("day", [5, 300, 510, 630, 710])
def test_specific_covariances_equal_a_dense_calculation(planted, planted_model, day):
    """The windows include the calendar's start, two cache blocks, a suspension, a listing and an unknown code."""
    codes = [*planted.codes[:6], "SZ000001"]
    snapshot, days = planted_model.get_snapshot(day, codes), np.arange(max(day - 239, 0), day + 1)
    returns = pd.DataFrame([planted_model.get_specific_returns(row, codes) for row in days]).diff()
    day_weights = 0.5 ** ((day - days) / 60) / (0.5 ** (np.arange(239) / 60)).sum()
    moments = returns.fillna(0).to_numpy().T * day_weights @ returns.fillna(0).to_numpy()
    scales = np.sqrt(snapshot.specific_variance * (day_weights @ returns.notna()) / (moments.diagonal() + 1e-300))
    covariance = moments * np.outer(scales, scales)
    np.fill_diagonal(covariance, snapshot.specific_variance)
    weights = np.random.default_rng(day).standard_normal((3, len(codes)))
    np.testing.assert_allclose(snapshot.compute_specific_variance(weights), np.diag(weights @ covariance @ weights.T))


def test_bias_statistics_are_near_one_and_detect_a_wrong_forecast(planted_model, monkeypatch):
    arguments = planted_model, "2018-01-01", "2019-12-31"
    statistics = compute_bias_statistics(*arguments, pool="all", horizon=2)
    assert statistics[["random", "random_active"]].between(0.85, 1.1).all()
    # With 120 stocks, estimation noise in the factor returns makes the forecast conservative.
    assert statistics.between(0.6, 1.1).all()
    snapshot_type = type(planted_model.get_snapshot(700, []))
    compute_variance = snapshot_type.compute_variance
    monkeypatch.setattr(snapshot_type, "compute_variance", lambda *values: compute_variance(*values) / 4)
    pd.testing.assert_series_equal(compute_bias_statistics(*arguments, pool="all", horizon=2), 2 * statistics)


def test_suspended_unlisted_and_unknown_stocks_get_finite_forecasts(planted, planted_model):
    before, during = (planted_model.get_snapshot(day, [*planted.codes[:2], "SZ000001"]) for day in (599, 615))
    np.testing.assert_array_equal(during.exposures[0], before.exposures[0])
    assert during.exposures[1].tolist() == during.exposures[2].tolist() == [1] + [0] * 12
    others = planted_model.get_snapshot(615, planted.codes[2:]).specific_variance
    assert np.median(others) < during.specific_variance[1] == during.specific_variance[2] < others.max()
    listed = planted_model.get_snapshot(700, planted.codes[1:2])
    assert listed.exposures[0, 1] != 0 and 0.005 < listed.specific_variance[0] ** 0.5 < 0.05


@pytest.mark.parametrize("stop", [130, 610])
def test_deleting_the_future_changes_no_value(planted, planted_model, tmp_path, stop):
    truncated = load_risk_model(planted.write(tmp_path, stop))
    for day in (0, 1, stop - 2, stop - 1):
        assert_snapshots_equal(
            truncated.get_snapshot(day, planted.codes), planted_model.get_snapshot(day, planted.codes)
        )


@pytest.mark.parametrize(
    ("stock_count", "omitted", "styles"),
    [
        (30, ["industry", "turn", "pb_mrq"], STYLE_NAMES[:6]),
        (30, ["industry", "turn", "pb_mrq", "volume"], STYLE_NAMES[2:6]),
        (7, [], STYLE_NAMES[:8]),
    ],
)
def test_few_stocks_or_fields_give_a_smaller_valid_model(tmp_path, stock_count, omitted, styles):
    market = make_planted_market(stock_count, day_count=200)
    snapshot = load_risk_model(market.write(tmp_path, omitted=omitted)).get_snapshot(199, market.codes[2:])
    assert snapshot.style_names == styles and len(snapshot.industry_names) == (0 if omitted else 4)
    assert np.linalg.eigvalsh(snapshot.factor_covariance).min() > 0
    ratios = snapshot.compute_variance(np.eye(stock_count - 2)) / (market.specific_volatility[2:] ** 2 + 0.00018)
    assert 0.8 < np.median(ratios) ** 0.5 < 1.4


def test_converted_data_gives_every_style_and_named_industries(market_directory):
    reader = QlibDataReader(market_directory)
    snapshot = load_risk_model(reader).get_snapshot(499, sorted(reader.read_pool("csi300")))
    assert snapshot.style_names == STYLE_NAMES
    assert sorted(snapshot.industry_names) == sorted(reader.manifest["industries"])


def test_invalid_days_and_periods_are_refused(planted_model):
    with pytest.raises(InputError, match="Day 800 is outside the calendar"):
        planted_model.get_snapshot(800, [])
    with pytest.raises(InputError, match="no period of horizon=5"):
        compute_bias_statistics(planted_model, "2030-01-01", "2031-01-01", pool="all")


def test_specific_risk_follows_a_market_wide_rise_within_days(tmp_path):
    market = make_planted_market(stock_count=100, day_count=300)
    shocks = np.random.default_rng(1).standard_normal((100, 10)) * market.specific_volatility[:, None]
    market.fields["close"][:, 290:] *= (1 + 3**0.5 * shocks).cumprod(axis=1)
    model = load_risk_model(market.write(tmp_path))
    before, after = (model.get_snapshot(day, market.codes[2:]).specific_variance for day in (289, 299))
    # The variance quadrupled, and the stocks' own histories alone would raise the forecast 1.6 times.
    assert 2.4 < np.median(after / before) < 4
