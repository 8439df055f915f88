"""The regression, the standardisation and the covariance, against skfolio and direct formulas."""

from dataclasses import replace

import numpy as np
import pytest
from skfolio.linear_model import CSLinearRegression
from skfolio.moments import EWCovariance

from qlib_film.risk import STYLE_NAMES, CovarianceSettings
from qlib_film.risk.covariance import CovarianceForecaster
from qlib_film.risk.regression import FactorRegression, compute_fitted_values
from qlib_film.risk.styles import compute_style_exposures, fill_log_size

UNADJUSTED = CovarianceSettings(
    volatility_half_life=60, correlation_half_life=60, regime_half_life=None, newey_west_lags=0, eigenfactor_scale=0
)


def forecast_last_day(returns, settings):
    forecaster = CovarianceForecaster(returns, np.full(returns.shape[1], 1e-4), settings)
    return forecaster.forecast(len(returns) - 1, np.arange(returns.shape[1]))


@pytest.mark.parametrize("seed", range(3))
def test_regression_matches_skfolio_under_the_industry_constraint(seed):
    random = np.random.default_rng(seed)
    styles, industries = random.normal(size=(3, 200)), random.choice([0, 1, 3, 4], 200)
    caps, returns = np.exp(random.normal(size=200)), random.normal(0.01, 0.02, 200)
    regression = FactorRegression(styles, industries, caps**0.5, caps, ridge=1e-6)
    coefficients = regression.fit(returns)

    dummies = industries[:, None] == np.array([0, 1, 3, 4])
    shares = caps @ dummies
    design = np.column_stack([np.ones(200), styles.T, dummies[:, :3] - dummies[:, 3:] * shares[:3] / shares[3]])
    oracle = CSLinearRegression(fit_intercept=False).fit(design[None], returns[None], cs_weights=caps[None] ** 0.5)
    np.testing.assert_allclose(coefficients[[0, 1, 2, 3, 4, 5, 7]], oracle.coef_[0], atol=1e-8)
    np.testing.assert_allclose(
        compute_fitted_values(coefficients, styles, industries), design @ oracle.coef_[0], atol=1e-8
    )
    assert regression.is_active.tolist() == [True] * 6 + [False, True, True]
    assert regression.parameter_count == pytest.approx(7, abs=0.01)


def test_style_exposures_are_standardized_orthogonal_and_robust():
    random = np.random.default_rng(0)
    descriptors = (random.normal(size=(len(STYLE_NAMES) - 1, 400)) + random.normal(size=400)).astype(np.float32)
    caps = np.exp(descriptors[0], dtype=float)
    descriptors[2, :3], descriptors[-2], descriptors[-1] = [1e30, np.inf, np.nan], 7, np.nan
    exposures = dict(zip(STYLE_NAMES, compute_style_exposures(descriptors, caps), strict=True))
    for name in STYLE_NAMES[:-2]:
        assert exposures[name] @ caps == pytest.approx(0, abs=1e-8)
        assert exposures[name].std() == pytest.approx(1)
    for first, second in [("residual_volatility", "beta"), ("residual_volatility", "size"), ("liquidity", "size")]:
        assert np.corrcoef(exposures[first], exposures[second])[0, 1] == pytest.approx(0, abs=1e-8)
    assert exposures["momentum"].argmax() == 0 and exposures["momentum"][0] < 4
    assert not exposures["growth"].any() and not exposures["profitability"].any()


def test_missing_size_is_filled_from_the_proxy():
    filled = fill_log_size(np.array([20, 22, np.nan, np.nan]), np.array([15, 17, 19, np.nan]))
    assert filled.tolist() == [20, 22, 24, 22]


def test_unadjusted_covariance_matches_skfolio():
    random = np.random.default_rng(0)
    returns = random.normal(0, 0.01, (900, 5)) @ random.normal(size=(5, 5))
    expected = EWCovariance(half_life=60, nearest=False).fit(returns).covariance_
    covariance = forecast_last_day(returns, UNADJUSTED)
    np.testing.assert_allclose(covariance.diagonal(), expected.diagonal(), rtol=1e-4)
    # The correlation window omits the oldest 3% of the weight.
    np.testing.assert_allclose(covariance, expected, atol=0.01 * expected.max())


def test_newey_west_adds_bartlett_weighted_autocovariances():
    shocks = np.random.default_rng(0).normal(0, 0.01, (4001, 2))
    returns = shocks[1:] + 0.5 * shocks[:-1, ::-1]
    settings = replace(UNADJUSTED, volatility_half_life=1e7, correlation_half_life=1e7, newey_west_lags=2)
    lagged = [returns[lag:].T @ returns[:-lag] / 4000 for lag in (1, 2)]
    expected = returns.T @ returns / 4000 + 2 / 3 * (lagged[0] + lagged[0].T) + 1 / 3 * (lagged[1] + lagged[1].T)
    np.testing.assert_allclose(forecast_last_day(returns, settings), expected, rtol=0.005)


def test_eigenfactor_adjustment_removes_the_bias_of_the_smallest_eigenfactors():
    volatilities = np.linspace(0.008, 0.012, 30)
    returns = np.random.default_rng(0).normal(size=(601, 30)) * volatilities
    biases = []
    for scale in (0, 1.4):
        eigenvalues, eigenvectors = np.linalg.eigh(
            forecast_last_day(returns, replace(UNADJUSTED, eigenfactor_scale=scale))
        )
        biases.append(np.sqrt(volatilities**2 @ eigenvectors**2 / eigenvalues)[:5].mean())
    assert biases[0] > 1.25
    assert biases[1] == pytest.approx(1, abs=0.08)


def test_regime_adjustment_follows_a_rise_in_volatility():
    returns = np.random.default_rng(0).normal(0, 0.01, (620, 20))
    returns[600:] *= 2
    slow, fast = (np.trace(forecast_last_day(returns, replace(UNADJUSTED, regime_half_life=h))) for h in (None, 10))
    assert slow / 20 < 0.014**2 and fast / 20 == pytest.approx(0.02**2, rel=0.2)


def test_a_new_factor_starts_at_its_prior_variance():
    returns = np.random.default_rng(0).normal(0, 0.03, (300, 3))
    returns[:, 1], returns[:200, 2] = np.nan, np.nan
    variances = forecast_last_day(returns, UNADJUSTED).diagonal()
    assert variances[1] == pytest.approx(1e-4) and variances[2] == pytest.approx(9e-4, rel=0.3)
