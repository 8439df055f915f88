"""Encoders: a window (stocks, steps, features) to a vector (stocks, width). FiLM paper, section 4.1.3."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from qlib_film.nn.noise import Dropout
from qlib_film.nn.recurrent import compute_states
from qlib_film.nn.tcn import CausalBlock

Modulate = Callable[[str, int, Tensor], Tensor]
"""Called with a site inside the encoder, a layer index and the activations; returns the modulated activations."""


def skip_modulation(site: str, layer: int, values: Tensor) -> Tensor:
    return values


class Encoder(nn.Module):
    """Subclasses take `n_features`, `window`, `hidden` and `dropout`, and set `width`.

    `film_sites` maps each internal site where FiLM can apply to (layer count, *shape of one stock's activations).
    """

    width: int
    film_sites: dict[str, tuple[int, ...]]
    default_film_site = "output"


class LSTM(Encoder):
    """Two layers; the last hidden state."""

    def __init__(self, n_features: int, window: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.width, self.film_sites = hidden, {}
        # Two modules, since the dropout inside one would draw from torch's shared generator.
        self.first, self.second = nn.LSTM(n_features, hidden), nn.LSTM(hidden, hidden)
        self.dropout = Dropout(dropout)

    def forward(self, windows: Tensor) -> Tensor:
        lower = compute_states(self.first, windows.permute(1, 2, 0), last=windows.shape[1])
        return compute_states(self.second, self.dropout(lower), last=1).squeeze(0).T.contiguous()


class TCN(Encoder):
    """Six causal blocks with dilations 1 to 32; the mean over time."""

    def __init__(self, n_features: int, window: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(CausalBlock(hidden if i else n_features, hidden, 2**i, dropout) for i in range(6))
        self.width, self.film_sites = hidden, {"blocks": (len(self.blocks), hidden)}

    def forward(self, windows: Tensor, modulate: Modulate = skip_modulation) -> Tensor:
        x = windows.transpose(0, 1)
        for layer, block in enumerate(self.blocks):
            x = modulate("blocks", layer, block(x))
        return _average_over_time(x)

    def forward_overlapping(self, series: Tensor, row_indices: Tensor) -> Tensor:
        """Return `forward` of the windows `series[row_indices]`, without dropout.

        A step whose receptive field lies inside its window is the same in every window, and is computed once on the
        series. Only the `prefix` steps, which depend on the padding, are computed for each window.
        """
        prefix, receptive_field = series[row_indices[:1]], 0

        def gather_first_steps(count: int) -> Tensor:
            return (
                torch.cat([prefix, embedding(row_indices[len(prefix) : count], series)])
                if len(prefix) < count
                else prefix
            )

        for block in cast(list[CausalBlock], self.blocks):
            receptive_field = min(receptive_field + block.max_lag, len(row_indices))
            prefix = block(gather_first_steps(receptive_field))
            if receptive_field < len(row_indices):
                series = block(series[:, None])[:, 0]
        return _average_over_time(gather_first_steps(len(row_indices)))


def _average_over_time(x: Tensor) -> Tensor:
    return x.sum(0).float() / len(x)


class _VariateLayer(nn.Module):
    """Equations 26 (`attend`) and 27 (`forward`), separate because FiLM applies between them."""

    HEADS = 4

    def __init__(self, hidden: int, dropout: float) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.feed = nn.Sequential(
            nn.Linear(hidden, 4 * hidden), nn.ReLU(), Dropout(dropout), nn.Linear(4 * hidden, hidden)
        )
        self.attention_norm, self.feed_norm = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        self.dropout = Dropout(dropout)

    def attend(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(tokens).unflatten(2, (3, self.HEADS, -1)).permute(2, 0, 3, 1, 4).contiguous()
        # Keys lie along the outer axis: the CPU softmax does not vectorise over a short last axis.
        weights = (key @ query.transpose(2, 3) * query.shape[3] ** -0.5).softmax(2)
        attended = (weights.transpose(2, 3) @ value).transpose(1, 2).flatten(2)
        return self.attention_norm(tokens + self.dropout(self.out(attended)))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.feed_norm(tokens + self.dropout(self.feed(tokens)))


class ITransformer(Encoder):
    """Each feature's series is a token; two attention layers; all tokens side by side."""

    default_film_site = "blocks"

    def __init__(self, n_features: int, window: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Linear(window, hidden)
        self.layers = nn.ModuleList(_VariateLayer(hidden, dropout) for _ in range(2))
        self.norm = nn.LayerNorm(hidden)
        self.width = n_features * hidden
        self.film_sites = {"blocks": (len(self.layers), n_features, hidden), "embedding": (1, n_features, hidden)}
        self.head_widths = (2 * hidden, hidden // 2)

    def forward(self, windows: Tensor, modulate: Modulate = skip_modulation) -> Tensor:
        tokens = modulate("embedding", 0, self.embedding(windows.transpose(1, 2)))
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, _VariateLayer)
            tokens = layer(modulate("blocks", index, layer.attend(tokens)))
        return self.norm(tokens).flatten(1)


ENCODERS: dict[str, Callable[..., nn.Module]] = {"lstm": LSTM, "tcn": TCN, "itransformer": ITransformer}
