"""Forecast the factor covariance from past factor returns, with Newey-West, eigenfactor and regime adjustments."""

from dataclasses import dataclass

import numpy as np

# The eigenfactor simulation is repeated at multiples of this calendar index, since its result changes slowly.
SIMULATION_INTERVAL = 60
SIMULATION_COUNT = 100
# The weight of a factor's prior variance, in days. It decays like an observation made before the factor's first.
PRIOR_DAYS = 5.0
CORRELATION_WINDOW_HALF_LIVES = 5
MAX_SQUARED_STANDARD_RETURN = 25.0


@dataclass(frozen=True)
class CovarianceSettings:
    """Half-lives and lags are in trading days. The defaults were chosen on 2012 to 2019."""

    volatility_half_life: float = 42
    correlation_half_life: float = 252
    regime_half_life: float | None = 10
    newey_west_lags: int = 4
    """The forecast is the daily variance of returns that are held for this many days plus one."""
    eigenfactor_scale: float = 1.2
    """Multiplies the simulated bias of each eigenfactor's volatility; 0 disables the adjustment."""


def compute_decay(half_life: float) -> float:
    return 0.5 ** (1 / half_life)


def _compute_decayed_sums(values: np.ndarray, half_life: float) -> np.ndarray:
    """Return the exponentially weighted running sum along the first axis."""
    decay, sums = compute_decay(half_life), values.astype(np.float64)
    for day in range(1, len(sums)):
        sums[day] += decay * sums[day - 1]
    return sums


def _sum_lags(returns: np.ndarray, lag_count: int) -> np.ndarray:
    """Return sums over lag_count + 1 days, scaled to one day.

    Their second moment is the Newey-West estimator with Bartlett weights, and is positive semi-definite.
    """
    sums = returns.copy()
    for lag in range(1, lag_count + 1):
        sums[lag:] += returns[:-lag]
    return sums / np.sqrt(lag_count + 1)


class CovarianceForecaster:
    """`factor_returns` has shape (days, factors), with NaN where a factor does not exist. Means are taken as 0."""

    def __init__(self, factor_returns: np.ndarray, prior_variances: np.ndarray, settings: CovarianceSettings) -> None:
        self._settings, self._prior_variances = settings, prior_variances
        is_observed, returns = np.isfinite(factor_returns), np.nan_to_num(factor_returns)
        self._returns = _sum_lags(returns, settings.newey_west_lags)
        moments = np.stack([is_observed, returns**2, self._returns**2], axis=1)
        weights, *squares = _compute_decayed_sums(moments, settings.volatility_half_life).swapaxes(0, 1)
        self._observation_counts = is_observed.cumsum(axis=0)
        prior_weights = PRIOR_DAYS * compute_decay(settings.volatility_half_life) ** self._observation_counts
        daily_variances, self._variances = (squares + prior_weights * prior_variances) / (weights + prior_weights)
        self._regime_scales = np.ones(len(returns))
        if settings.regime_half_life:
            squared = np.minimum(returns[1:] ** 2 / daily_variances[:-1], MAX_SQUARED_STANDARD_RETURN)
            # cumsum adds in order, so the columns of factors that appear later cannot change the rounding.
            totals = np.stack([squared.cumsum(axis=1)[:, -1], is_observed[1:].sum(axis=1)], axis=1)
            total, count = _compute_decayed_sums(totals, settings.regime_half_life).T
            self._regime_scales[1:] = (total + PRIOR_DAYS) / (count + PRIOR_DAYS)
        self._eigenfactor_scales: dict[tuple[int, bytes], np.ndarray] = {}

    def forecast(self, day: int, factors: np.ndarray) -> np.ndarray:
        """Return the daily covariance of the factors with these indices, from returns up to and including `day`."""
        covariance = self._estimate(day, factors)
        if self._settings.eigenfactor_scale:
            key = day - day % SIMULATION_INTERVAL, factors.tobytes()
            if key not in self._eigenfactor_scales:
                self._eigenfactor_scales[key] = self._simulate_eigenfactor_scales(key[0], factors)
            eigenvalues, eigenvectors = np.linalg.eigh(covariance)
            root = eigenvectors * (np.sqrt(eigenvalues) * self._eigenfactor_scales[key])
            covariance = root @ root.T
        return covariance * self._regime_scales[day]

    def _get_correlation_weights(self, day: int) -> np.ndarray:
        half_life = self._settings.correlation_half_life
        day_count = min(day + 1, int(CORRELATION_WINDOW_HALF_LIVES * half_life))
        return compute_decay(half_life) ** np.arange(day_count)[::-1]

    def _estimate(self, day: int, factors: np.ndarray) -> np.ndarray:
        weights = self._get_correlation_weights(day)
        returns = self._returns[day + 1 - len(weights) : day + 1, factors] * np.sqrt(weights)[:, None]
        prior_weights = compute_decay(self._settings.correlation_half_life) ** self._observation_counts[day, factors]
        # The floor keeps the matrix positive definite although the industry returns are linearly dependent.
        priors = np.maximum(PRIOR_DAYS * prior_weights, 0.01) * self._prior_variances[factors]
        moments = returns.T @ returns + np.diag(priors)
        scales = np.sqrt(self._variances[day, factors] / moments.diagonal())
        return moments * np.outer(scales, scales)

    def _simulate_eigenfactor_scales(self, day: int, factors: np.ndarray) -> np.ndarray:
        """Return true over estimated volatility for each eigenfactor, smallest first (Menchero, Wang and Orr, 2011)."""
        weights, size = self._get_correlation_weights(day), len(factors)
        sample_count = max(weights.sum() ** 2 / (weights @ weights), 2 * size)
        eigenvalues = np.linalg.eigvalsh(self._estimate(day, factors))
        # Bartlett's decomposition draws a sample covariance without drawing the sample.
        generator = np.random.default_rng(0)
        roots = np.tril(generator.standard_normal((SIMULATION_COUNT, size, size)), -1)
        roots += np.eye(size) * np.sqrt(
            generator.chisquare(sample_count - np.arange(size), (SIMULATION_COUNT, 1, size))
        )
        roots *= np.sqrt(eigenvalues / sample_count)[:, None]
        estimated, eigenvectors = np.linalg.eigh(roots @ roots.swapaxes(1, 2))
        biases = np.sqrt((eigenvalues @ eigenvectors**2 / estimated).mean(axis=0))
        return 1 + self._settings.eigenfactor_scale * (biases - 1)
