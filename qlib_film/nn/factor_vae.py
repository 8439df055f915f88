"""FactorVAE (Duan and others, AAAI 2022)."""

from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from qlib_film.nn.factors import AlphaBeta, AttentionPrior, DayOutput, FactorNetwork, ReturnPosterior
from qlib_film.nn.recurrent import GRU


class FactorVAENetwork(FactorNetwork):
    def __init__(self, n_features: int, *, projection: int, hidden: int, n_factors: int, n_portfolios: int) -> None:
        super().__init__()
        self.project, self.gru = nn.Linear(n_features, projection), GRU(projection, hidden)
        self.prior, self.alpha_beta = AttentionPrior(hidden, n_factors), AlphaBeta(hidden, n_factors)
        self.posterior = ReturnPosterior(hidden, n_factors, n_portfolios)

    def forward_day(self, windows: Tensor, weights: Tensor | None = None) -> DayOutput:
        features = self.gru(leaky_relu(self.project(windows.transpose(0, 1))).transpose(0, 1))
        return DayOutput(features, self.alpha_beta(features), self.prior(features, weights), features.new_zeros(0))

    def compute_loss(self, windows: Tensor, returns: Tensor, kl_weight: float, weights: Tensor | None = None) -> Tensor:
        """Equation 17."""
        day = self.forward_day(windows, weights)
        posterior = self.posterior(day.features, returns, weights)
        reconstruction = day.exposures.compute_returns(posterior).compute_negative_log_likelihood(returns, weights)
        return reconstruction + kl_weight * posterior.compute_divergence(day.prior)
