"""Estimate each member's index shares from the index's own returns, with an extended Kalman filter.

The state is the logarithm of each member's share count, up to a common constant. Each day gives one observation: the
index's return is the weighted mean of its members' price returns. Arrays are (days, codes).
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg.blas import dsymv, dsyr


@dataclass(frozen=True)
class FilterSettings:
    """Standard deviations are in log shares unless stated otherwise. The values were chosen on 2016 to 2019."""

    prior_deviation: float = 0.35
    daily_deviation: float = 0.008
    float_change_deviation: float = 0.25
    """Per unit of change in log float shares."""
    float_change_response: float = 0.5
    """The expected change in log index shares, per unit of change in log float shares."""
    return_deviation: float = 1e-4
    """The smallest observation noise, as a daily return."""
    noise_decay: float = 0.95
    outlier_threshold: float = 3.0
    """The variance of a larger standardised innovation is inflated until the innovation has this size."""


@dataclass(frozen=True)
class MemberHistory:
    is_member: np.ndarray
    log_price: np.ndarray
    """Adjusted for splits and not for cash dividends, as in a price index."""
    price_return: np.ndarray
    prior_log_value: np.ndarray
    """The estimate of log free-float value that uses no index return."""
    predictors: np.ndarray
    """Shape (days, codes, predictors). The prior's error is regressed on them to initialise a new member."""
    float_change: np.ndarray
    """The day's change in log float shares."""


def normalize_log_weights(log_values: np.ndarray) -> np.ndarray:
    values = np.exp(log_values - log_values.max())
    return values / values.sum()


class _ShareFilter:
    """`covariance` is in Fortran order, and only its upper triangle is maintained."""

    def __init__(self, history: MemberHistory, settings: FilterSettings) -> None:
        self.history, self.settings = history, settings
        self.members = np.empty(0, np.intp)
        self.log_shares, self.covariance = np.empty(0), np.empty((0, 0), order="F")
        self.noise_variance = 0.0

    def set_members(self, day: int, members: np.ndarray) -> None:
        history = self.history
        _, previous, kept = np.intersect1d(self.members, members, assume_unique=True, return_indices=True)
        log_shares = history.prior_log_value[day, members] - history.log_price[day, members]
        if len(kept):
            errors = self.log_shares[previous] - log_shares[kept]
            predictors = history.predictors[day, members]
            predictors = predictors - predictors[kept].mean(axis=0)
            normal_matrix = predictors[kept].T @ predictors[kept] + np.eye(predictors.shape[1])
            log_shares += errors.mean() + predictors @ np.linalg.solve(normal_matrix, predictors[kept].T @ errors)
            log_shares[kept] = self.log_shares[previous]
        covariance = np.eye(len(members), order="F") * self.settings.prior_deviation**2
        covariance[np.ix_(kept, kept)] = self.covariance[np.ix_(previous, previous)]
        self.members, self.log_shares, self.covariance = members, log_shares, covariance

    def predict(self, day: int) -> None:
        settings, change = self.settings, self.history.float_change[day, self.members]
        self.log_shares += settings.float_change_response * change
        diagonal = np.einsum("ii->i", self.covariance)
        diagonal += settings.daily_deviation**2 + (settings.float_change_deviation * change) ** 2

    def update(self, day: int, index_return: float) -> None:
        settings, returns = self.settings, self.history.price_return[day, self.members]
        weights = self.get_weights(day) / (1 + returns)
        weights /= weights.sum()
        expected_return = weights @ returns
        innovation, gradient = index_return - expected_return, weights * (returns - expected_return)
        cross_covariance = dsymv(1.0, self.covariance, gradient)
        # The second term is the variance that the linearisation of exp(log_shares) omits.
        model_variance = gradient @ cross_covariance + 0.5 * np.sum((gradient * self.covariance.diagonal()) ** 2)
        variance = model_variance + max(self.noise_variance, 0) + settings.return_deviation**2
        squared_innovation = min(innovation**2, settings.outlier_threshold**2 * variance)
        self.noise_variance += (1 - settings.noise_decay) * (squared_innovation - model_variance - self.noise_variance)
        variance = max(variance, (innovation / settings.outlier_threshold) ** 2)
        self.log_shares += cross_covariance * (innovation / variance)
        self.covariance = dsyr(-1 / variance, cross_covariance, a=self.covariance, overwrite_a=True)

    def get_weights(self, day: int) -> np.ndarray:
        return normalize_log_weights(self.log_shares + self.history.log_price[day, self.members])


def estimate_weights(history: MemberHistory, index_returns: np.ndarray, settings: FilterSettings) -> np.ndarray:
    """Return the weights at each day's close, shape (days, codes).

    Until the first finite value of `index_returns`, the weights are those of `history.prior_log_value`.
    """
    weights = np.zeros(history.is_member.shape)
    share_filter = _ShareFilter(history, settings)
    for day, index_return in enumerate(index_returns):
        members = np.flatnonzero(history.is_member[day])
        if not len(members):
            continue
        if np.isnan(index_return) and not len(share_filter.members):
            weights[day, members] = normalize_log_weights(history.prior_log_value[day, members])
            continue
        if len(share_filter.members):
            share_filter.predict(day)
        if not np.array_equal(members, share_filter.members):
            share_filter.set_members(day, members)
        if not np.isnan(index_return):
            share_filter.update(day, index_return)
        weights[day, members] = share_filter.get_weights(day)
    return weights
