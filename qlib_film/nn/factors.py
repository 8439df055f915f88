"""Layers that FactorVAE and RSAP-DFM share. Equation numbers are FactorVAE's; `features` is (stocks, hidden)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus

from qlib_film.nn.cross_section import average_stocks
from qlib_film.nn.noise import sample_normal_like

EPSILON = 1e-6


class Gaussian(NamedTuple):
    mean: Tensor
    std: Tensor

    def sample(self) -> Tensor:
        return torch.addcmul(self.mean, self.std, sample_normal_like(self.std))

    def compute_negative_log_likelihood(self, values: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the mean over stocks, without the constant term."""
        return average_stocks(self.std.log() + ((values - self.mean) / self.std).square() / 2, weights)

    def compute_divergence(self, other: "Gaussian") -> Tensor:
        """Return KL(self, other), summed over the factors."""
        ratio = self.std / other.std
        return ((ratio.square() + ((self.mean - other.mean) / other.std).square() - 1) / 2 - ratio.log()).sum()


class Exposures(NamedTuple):
    """Alpha is (stocks) and beta (stocks, factors)."""

    alpha: Gaussian
    beta: Tensor

    def compute_mean_returns(self, factors: Tensor) -> Tensor:
        return torch.addmv(self.alpha.mean, self.beta, factors)

    def compute_returns(self, factors: Gaussian) -> Gaussian:
        """Equation 12."""
        variance = torch.addmv(self.alpha.std.square(), self.beta.square(), factors.std.square())
        return Gaussian(self.compute_mean_returns(factors.mean), variance.sqrt())


def make_mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.LeakyReLU(), nn.Linear(hidden, outputs))


def _make_gaussian(pairs: Tensor) -> Gaussian:
    mean, raw_std = pairs.unbind(-1)
    return Gaussian(mean, softplus(raw_std) + EPSILON)


class AlphaBeta(nn.Module):
    """Equations 10 and 11."""

    def __init__(self, hidden: int, n_factors: int) -> None:
        super().__init__()
        self.alpha, self.beta = make_mlp(hidden, hidden, 2), nn.Linear(hidden, n_factors)

    def forward(self, features: Tensor) -> Exposures:
        return Exposures(_make_gaussian(self.alpha(features)), self.beta(features))


class AttentionPrior(nn.Module):
    """Equations 14 to 16: one head per factor, each with its own query, over shared keys and values."""

    def __init__(self, hidden: int, n_factors: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(n_factors, hidden))
        self.key, self.value = nn.Linear(hidden, hidden, bias=False), nn.Linear(hidden, hidden, bias=False)
        self.distribution = make_mlp(hidden, hidden, 2)

    def forward(self, features: Tensor, weights: Tensor | None = None) -> Gaussian:
        attention = (normalize(self.queries) @ normalize(self.key(features)).T).relu()
        if weights is not None:
            attention = attention * weights.sign()
        # A head's attention may be all zero. The value projection is linear, so it commutes with the average.
        pooled = attention @ features / (attention.sum(1, keepdim=True) + EPSILON)
        return _make_gaussian(self.distribution(self.value(pooled)))


class ReturnPosterior(nn.Module):
    """Equations 6 to 8: factors from the realised returns of learned portfolios. For training only."""

    def __init__(self, hidden: int, n_factors: int, n_portfolios: int) -> None:
        super().__init__()
        self.portfolios, self.distribution = nn.Linear(hidden, n_portfolios), nn.Linear(n_portfolios, 2 * n_factors)

    def forward(self, features: Tensor, returns: Tensor, weights: Tensor | None = None) -> Gaussian:
        logits = self.portfolios(features)
        if weights is not None:
            logits = logits + weights.sign().log()[:, None]
        return _make_gaussian(self.distribution(returns @ logits.softmax(0)).view(-1, 2))


class DayOutput(NamedTuple):
    """A factor model's outputs for the stocks of one day."""

    features: Tensor
    exposures: Exposures
    prior: Gaussian
    regime: Tensor


class FactorNetwork(nn.Module):
    """Scores are the expected returns under the prior factors: no sampling and no labels."""

    whole_day = replayable = True

    def forward_day(self, windows: Tensor, weights: Tensor | None = None) -> DayOutput:
        raise NotImplementedError

    def forward(self, windows: Tensor, context: Tensor, weights: Tensor | None = None) -> Tensor:
        day = self.forward_day(windows, weights)
        return day.exposures.compute_mean_returns(day.prior.mean)
