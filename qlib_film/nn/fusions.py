"""Fusions: how the context (stocks, fundamentals) joins an encoder's output (stocks, width).

A fusion takes `width` and `n_context`, sets `width` to its own output's, and is called with both tensors.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from qlib_film.nn.encoders import Modulate


class NoFusion(nn.Module):
    """The control, which ignores the context."""

    def __init__(self, width: int, n_context: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, encoded: Tensor, context: Tensor) -> Tensor:
        return encoded


class Concat(nn.Module):
    """Late fusion, equation 20."""

    def __init__(self, width: int, n_context: int) -> None:
        super().__init__()
        self.width = width + n_context

    def forward(self, encoded: Tensor, context: Tensor) -> Tensor:
        return torch.cat([encoded, context], dim=1)


class GMU(nn.Module):
    """z * encoded + (1 - z) * tanh(W context), with the gate z learned from both."""

    def __init__(self, width: int, n_context: int) -> None:
        super().__init__()
        self.width = width
        self.gate, self.project = nn.Linear(width + n_context, width), nn.Linear(n_context, width)

    def forward(self, encoded: Tensor, context: Tensor) -> Tensor:
        gate = self.gate(torch.cat([encoded, context], dim=1)).sigmoid()
        return torch.lerp(self.project(context).tanh().to(encoded.dtype), encoded, gate.to(encoded.dtype))


class FiLM(nn.Module):
    """gamma(context) * values + beta(context), equations 17 to 19.

    `site` is "output" or one of the encoder's own, and `shape` is (layers, *one stock's activations) there. Gamma and
    beta are constant in time, so acting on the TCN's mean equals acting on its feature map (equation 24). With `rank`,
    each (tokens, channels) matrix is a product of two low-rank factors.
    """

    def __init__(
        self,
        width: int,
        n_context: int,
        *,
        site: str = "output",
        shape: tuple[int, ...] | None = None,
        generator_width: int = 64,
        gamma_bound: float = 2.0,
        rank: int | None = None,
    ) -> None:
        super().__init__()
        self.width, self.site, self.gamma_bound, self.rank = width, site, gamma_bound, rank
        self.shape = shape or (1, width)
        outputs = self.shape[0] * rank * sum(self.shape[1:]) if rank else math.prod(self.shape)
        self.generator = nn.Sequential(
            nn.Linear(n_context, generator_width),
            nn.ReLU(),
            nn.Linear(generator_width, generator_width),
            nn.ReLU(),
            nn.Linear(generator_width, 2 * outputs),
        )

    def compute_gamma_beta(self, context: Tensor) -> tuple[Tensor, Tensor]:
        """Return gamma and beta, each (stocks, *shape)."""
        generated = self.generator(context)
        if self.rank:
            tokens, channels = generated.view(len(context), 2, self.shape[0], self.rank, -1).split(self.shape[1:], -1)
            generated = tokens.transpose(3, 4) @ channels
        logits, beta = generated.view(len(context), 2, *self.shape).unbind(1)
        return self.gamma_bound * logits.sigmoid(), beta

    def make_modulator(self, context: Tensor) -> Modulate:
        gammas, betas = (layers.unbind(1) for layers in self.compute_gamma_beta(context))

        def modulate(site: str, layer: int, values: Tensor) -> Tensor:
            return torch.addcmul(betas[layer], gammas[layer], values) if site == self.site else values

        return modulate

    def forward(self, encoded: Tensor, context: Tensor) -> Tensor:
        return self.make_modulator(context)("output", 0, encoded) if self.site == "output" else encoded


FUSIONS: dict[str, Callable[..., nn.Module]] = {"none": NoFusion, "concat": Concat, "gmu": GMU, "film": FiLM}
