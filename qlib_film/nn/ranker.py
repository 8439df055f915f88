"""Encoder, fusion and head as one network."""

from collections.abc import Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from qlib_film.nn.encoders import ENCODERS, TCN
from qlib_film.nn.fusions import FUSIONS, FiLM
from qlib_film.nn.noise import Dropout
from qlib_film.nn.precision import disable_autocast

# oneDNN compiles and caches a bf16 kernel per shape, so CPU batches are padded to multiples of these sizes.
SIZE_STEP, _SERIES_STEP = 32, 256


def _make_padded_index(stocks: int, device: torch.device) -> Tensor:
    return torch.arange(stocks + -stocks % SIZE_STEP, device=device) % stocks


class Ranker(nn.Module):
    """Windows (stocks, steps, features) and context (stocks, fundamentals) to scores (stocks)."""

    def __init__(self, encoder: nn.Module, fusion: nn.Module, head_widths: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.encoder, self.fusion = encoder, fusion
        self.head = nn.Sequential()
        for inputs, outputs in pairwise([getattr(fusion, "width"), *head_widths]):  # noqa: B009
            self.head.extend([nn.Linear(inputs, outputs), nn.ReLU(), Dropout(dropout)])
        self.head.append(nn.Linear(head_widths[-1], 1))
        # A custom module may mix stocks, as batch normalisation does, so its input must not be padded.
        self.is_built_in = type(encoder) in ENCODERS.values() and type(fusion) in FUSIONS.values()
        self.modulates_inside = isinstance(fusion, FiLM) and fusion.site != "output"

    def forward(self, windows: Tensor, context: Tensor) -> Tensor:
        stocks = len(windows)
        if self.is_built_in and stocks % SIZE_STEP and not windows.is_cuda:
            padded = _make_padded_index(stocks, windows.device)
            return self.forward(windows[padded], context[padded])[:stocks]
        hooks = [cast(FiLM, self.fusion).make_modulator(context)] if self.modulates_inside else []
        return self.fuse_and_score(self.encoder(windows, *hooks), context)

    @property
    def shares_steps(self) -> bool:
        """Whether `forward_overlapping` applies."""
        return self.is_built_in and isinstance(self.encoder, TCN) and not self.modulates_inside

    def forward_overlapping(self, series: Tensor, row_indices: Tensor, context: Tensor) -> Tensor:
        """Return `forward` of the windows `series[row_indices]`, for scoring."""
        series = pad(series, (0, 0, 0, -len(series) % _SERIES_STEP))
        padded = _make_padded_index(len(context), context.device)
        encoded = cast(TCN, self.encoder).forward_overlapping(series, row_indices[:, padded])
        return self.fuse_and_score(encoded, context[padded])[: len(context)]

    def fuse_and_score(self, encoded: Tensor, context: Tensor) -> Tensor:
        hidden = self.head[0](self.fusion(encoded.to(context.dtype), context))
        # bf16 has too few values to rank thousands of stocks without ties.
        with disable_autocast(hidden):
            hidden = hidden.to(context.dtype)
            for layer in list(self.head)[1:]:
                hidden = layer(hidden)
        return hidden.squeeze(1)
