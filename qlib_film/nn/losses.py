"""Losses over the stocks of one day. Scores, labels and the optional padding weights all have shape (stocks)."""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, mse_loss

from qlib_film.nn.cross_section import average_stocks


def compute_squared_error(scores: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    return average_stocks(mse_loss(scores, labels, reduction="none"), weights)


def compute_list_mle(scores: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the mean negative log-likelihood of the true order (FiLM paper, equation 33)."""
    if weights is not None:
        # Padding sorts last, so it enters no stock's cumulative sum and `weights` stays aligned.
        labels = labels.masked_fill(weights == 0, torch.inf)
    ascending = scores.gather(0, labels.argsort(stable=True))
    exponents = ascending - ascending.detach().max()
    # Double precision keeps exp from underflowing, and is much cheaper than logcumsumexp's backward pass.
    return average_stocks(exponents.double().exp().cumsum(0).log().to(scores.dtype) - exponents, weights)


def compute_ranking_loss(scores: Tensor, labels: Tensor, list_weight: float, weights: Tensor | None = None) -> Tensor:
    """FiLM paper, equation 31."""
    error = compute_squared_error(scores, labels, weights)
    return error.lerp(compute_list_mle(scores, labels, weights), list_weight) if list_weight else error


def compute_correlation(scores: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    scores, labels = scores - average_stocks(scores, weights), labels - average_stocks(labels, weights)
    if weights is not None:
        mask = weights.sign()
        scores, labels = scores * mask, labels * mask
    return cosine_similarity(scores, labels, dim=0)


def compute_ic_loss(scores: Tensor, labels: Tensor, ic_weight: float, weights: Tensor | None = None) -> Tensor:
    """Return the mean squared error minus `ic_weight` times the Pearson correlation."""
    error = compute_squared_error(scores, labels, weights)
    return error - ic_weight * compute_correlation(scores, labels, weights) if ic_weight else error
