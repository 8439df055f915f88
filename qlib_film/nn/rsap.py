"""RSAP-DFM (Xiang and others, IJCAI 2024), and its GRU control. docs/rsap-dfm.md gives the equations."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from qlib_film.nn.cross_section import average_stocks, standardise_stocks
from qlib_film.nn.factors import (
    AlphaBeta,
    AttentionPrior,
    DayOutput,
    Exposures,
    FactorNetwork,
    Gaussian,
    ReturnPosterior,
    make_mlp,
)
from qlib_film.nn.losses import compute_ic_loss
from qlib_film.nn.recurrent import GRU

Auxiliary = Literal["gradient", "returns", "returns_kl", "both", "none"]
PerturbationKind = Literal["unit", "sign", "raw"]


def _append_z_scores(windows: Tensor, weights: Tensor | None) -> Tensor:
    return torch.cat([windows, standardise_stocks(windows, weights)], dim=2)


class GRUNetwork(nn.Module):
    """RSAP-DFM's feature extractor and alpha layer, without factors or regimes."""

    whole_day = replayable = True

    def __init__(self, n_features: int, *, hidden: int, relative: bool) -> None:
        super().__init__()
        self.relative = relative
        self.gru, self.head = GRU(n_features * (1 + relative), hidden), make_mlp(hidden, hidden, 1)

    def forward(self, windows: Tensor, context: Tensor, weights: Tensor | None = None) -> Tensor:
        return self.head(self.gru(_append_z_scores(windows, weights) if self.relative else windows)).squeeze(1)


class RSAPNetwork(FactorNetwork):
    def __init__(
        self,
        n_features: int,
        *,
        hidden: int,
        n_factors: int,
        n_regimes: int,
        n_portfolios: int,
        jump: bool,
        loading: bool,
        relative: bool,
        auxiliary: Auxiliary,
        perturbation: float,
        perturbation_kind: PerturbationKind,
        ic_weight: float,
    ) -> None:
        super().__init__()
        self.relative, self.auxiliary, self.ic_weight = relative, auxiliary, ic_weight
        self.perturbation, self.perturbation_kind = perturbation, perturbation_kind
        self.gru, self.prior = GRU(n_features * (1 + relative), hidden), AttentionPrior(hidden, n_factors)
        self.alpha_beta = AlphaBeta(hidden, n_factors)
        self.regime = make_mlp(hidden, hidden, n_regimes) if jump or loading else None
        self.jump = make_mlp(n_regimes, hidden, n_factors) if jump else None
        self.loading = make_mlp(hidden + n_regimes, hidden, 1 + n_factors) if loading else None
        uses_returns = auxiliary not in ("gradient", "none")
        self.posterior = ReturnPosterior(hidden, n_factors, n_portfolios) if uses_returns else None

    def get_model_parameters(self) -> list[nn.Parameter]:
        """Return the paper's theta_D: the dual dynamic factor model."""
        return [*self.alpha_beta.parameters(), *(self.loading.parameters() if self.loading else ())]

    def get_construction_parameters(self) -> list[nn.Parameter]:
        """Return the paper's theta_C: all other parameters."""
        excluded = set(self.get_model_parameters())
        return [parameter for parameter in self.parameters() if parameter not in excluded]

    def _construct_factors(self, windows: Tensor, weights: Tensor | None) -> tuple[Tensor, Gaussian, Tensor]:
        features = self.gru(_append_z_scores(windows, weights) if self.relative else windows)
        regime = average_stocks(self.regime(features), weights).tanh() if self.regime else features.new_zeros(0)
        prior = self.prior(features, weights)
        if self.jump:
            prior = Gaussian(prior.mean + self.jump(regime), prior.std)
        return features, prior, regime

    def forward_day(self, windows: Tensor, weights: Tensor | None = None, learn_construction: bool = True) -> DayOutput:
        with torch.set_grad_enabled(learn_construction and torch.is_grad_enabled()):
            features, prior, regime = self._construct_factors(windows, weights)
        alpha, beta = self.alpha_beta(features)
        if self.loading:
            loads = 1 + self.loading(torch.cat([features, regime.expand(len(features), -1)], dim=1))
            alpha, beta = Gaussian(loads[:, 0] * alpha.mean, loads[:, 0].abs() * alpha.std), loads[:, 1:] * beta
        return DayOutput(features, Exposures(alpha, beta / beta.shape[1] ** 0.5), prior, regime)

    def _compute_error(self, day: DayOutput, factors: Tensor, returns: Tensor, weights: Tensor | None) -> Tensor:
        return compute_ic_loss(day.exposures.compute_mean_returns(factors), returns, self.ic_weight, weights)

    def perturb_factors(
        self, exposures: Exposures, factors: Tensor, returns: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        """Section 4.4: step along the gradient of the squared error, ascending if `perturbation` is positive."""
        with torch.no_grad():
            residuals = exposures.compute_mean_returns(factors) - returns
            step = 2 * average_stocks(residuals[:, None] * exposures.beta, weights)
            if self.perturbation_kind != "raw":
                step = step.sign() if self.perturbation_kind == "sign" else normalize(step, dim=0)
        return factors + self.perturbation * step

    def compute_main_loss(self, day: DayOutput, returns: Tensor, weights: Tensor | None = None) -> Tensor:
        (alpha, beta), prior = day.exposures, day.prior
        # The error term has no gradient for the standard deviations. This likelihood has one for them alone.
        detached = Exposures(Gaussian(alpha.mean.detach(), alpha.std), beta.detach())
        distribution = detached.compute_returns(Gaussian(prior.mean.detach(), prior.std))
        likelihood_loss = distribution.compute_negative_log_likelihood(returns, weights)
        return self._compute_error(day, prior.sample(), returns, weights) + 0.1 * likelihood_loss

    def compute_auxiliary_loss(self, day: DayOutput, returns: Tensor, weights: Tensor | None = None) -> Tensor:
        loss = returns.new_zeros(())
        if self.auxiliary in ("gradient", "both"):
            factors = self.perturb_factors(day.exposures, day.prior.sample(), returns, weights)
            loss = loss + self._compute_error(day, factors, returns, weights)
        if self.posterior:
            posterior = self.posterior(day.features, returns, weights)
            loss = loss + self._compute_error(day, posterior.sample(), returns, weights)
            if self.auxiliary == "returns_kl":
                loss = loss + posterior.compute_divergence(day.prior) / len(posterior.mean)
        return loss
