"""FiLM conditioned on a firm's context and on RSAP-DFM's market regime, with attention across stocks."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from qlib_film.nn.cross_section import average_stocks
from qlib_film.nn.factors import make_mlp
from qlib_film.nn.fusions import FiLM
from qlib_film.nn.noise import Dropout
from qlib_film.nn.recurrent import GRU


class GroupAttention(nn.Module):
    """Attention across stocks through learned groups, so that its cost is linear in the stock count.

    Each group averages the stocks that it attends to, and each stock then reads the groups that it is closest to.
    """

    def __init__(self, width: int, n_groups: int) -> None:
        super().__init__()
        self.affinity, self.value = nn.Linear(width, n_groups), nn.Linear(width, width)

    def forward(self, states: Tensor, weights: Tensor | None = None) -> Tensor:
        """Map (stocks, width) to the same shape."""
        logits = self.affinity(states)
        member_logits = logits if weights is None else logits.masked_fill(weights[:, None] == 0, -torch.inf)
        return logits.softmax(1) @ self.value(member_logits.softmax(0).T @ states)


class RegimeFiLMNetwork(nn.Module):
    """Map one day's windows (stocks, steps, features) and context (stocks, fundamentals) to scores (stocks)."""

    whole_day = True

    def __init__(
        self,
        n_features: int,
        n_context: int,
        *,
        hidden: int,
        encoder_hidden: int,
        n_regimes: int,
        n_groups: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.encoder = GRU(n_features, encoder_hidden)
        self.embedding = nn.Linear(encoder_hidden + n_context, hidden)
        self.regime = make_mlp(hidden, hidden, n_regimes) if n_regimes else None
        self.film = FiLM(hidden, n_context + n_regimes, generator_width=hidden)
        self.attention = GroupAttention(hidden, n_groups) if n_groups else None
        self.dropout = Dropout(dropout)
        self.head = make_mlp(hidden, hidden, 1)
        self.shortcut = nn.Linear(encoder_hidden + n_context, 1, bias=False)

    def forward(self, windows: Tensor, context: Tensor, weights: Tensor | None = None) -> Tensor:
        inputs = torch.cat([self.encoder(windows), context], dim=1)
        states = gelu(self.embedding(inputs))
        if self.regime:
            regime = average_stocks(self.regime(states), weights).tanh()
            context = torch.cat([context, regime.expand(len(context), -1)], dim=1)
        states = self.film(states, context)
        if self.attention:
            states = states + self.attention(states, weights)
        return (self.head(self.dropout(states)) + self.shortcut(inputs)).squeeze(1)
