"""Samples over a panel: a window is gathered when a batch needs it, and never stored."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qlib_film.panel.scaling import RobustScaler


class Batch(NamedTuple):
    """Stocks of one day: windows (stocks, steps, features), context (stocks, fundamentals), labels (stocks).

    In a padded batch, `weights` is 1 / stock count for each stock and 0 for each padding row, which comes last.
    """

    windows: Tensor
    context: Tensor
    labels: Tensor
    weights: Tensor | None = None


@dataclass(frozen=True)
class Samples:
    """Samples in day order. Sample i's window is the `window` rows of `panel` that end with row `ends[i]`.

    Day d holds the samples `day_starts[d]` to `day_starts[d + 1]`. `row_map`, if given, redirects each row, for data
    whose stocks are not stored day after day. `scaler` normalises whole windows.
    """

    panel: Tensor
    ends: Tensor
    window: int
    context: Tensor
    labels: Tensor
    day_starts: np.ndarray
    feature_names: list[str] = field(default_factory=list)
    context_names: list[str] = field(default_factory=list)
    row_map: Tensor | None = None
    scaler: RobustScaler | None = None

    def __len__(self) -> int:
        return len(self.ends)

    @property
    def days(self) -> list[slice]:
        return [slice(start, stop) for start, stop in zip(self.day_starts[:-1], self.day_starts[1:], strict=True)]

    def _compute_rows(self, indices: Tensor | slice) -> Tensor:
        """Steps come first in memory, which is the order that the encoders work in."""
        return torch.arange(1 - self.window, 1, device=self.ends.device)[:, None] + self.ends[indices]

    def _gather_rows(self, rows: Tensor) -> Tensor:
        rows = rows if self.row_map is None else self.row_map[rows]
        return self.panel.index_select(0, rows.view(-1)).view(*rows.shape, self.panel.shape[1])

    def gather_windows(self, indices: Tensor | slice) -> Tensor:
        windows = self._gather_rows(self._compute_rows(indices))
        return (self.scaler(windows) if self.scaler else windows).transpose(0, 1)

    def gather_overlapping(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the windows' distinct unscaled rows (rows, features), and indices (steps, samples) into them."""
        rows, row_indices = self._compute_rows(indices).unique(return_inverse=True)
        return self._gather_rows(rows), row_indices

    def gather_batch(self, indices: Tensor | slice) -> Batch:
        return Batch(self.gather_windows(indices), self.context[indices], self.labels[indices])

    def select_rows(self, mask: np.ndarray) -> "Samples":
        days = np.repeat(np.arange(len(self.day_starts) - 1), np.diff(self.day_starts))
        rows = torch.tensor(mask)
        ends, context, labels = self.ends[rows], self.context[rows], self.labels[rows]
        return replace(self, ends=ends, context=context, labels=labels, day_starts=find_day_starts(days[mask]))

    def select_context(self, columns: list[int]) -> "Samples":
        return replace(self, context=self.context[:, columns], context_names=[self.context_names[c] for c in columns])


def find_day_starts(days: np.ndarray) -> np.ndarray:
    """Return the start index of each run of equal days, followed by `len(days)`."""
    return np.flatnonzero(np.concatenate([[True], days[1:] != days[:-1], [True]])) if len(days) else np.zeros(1, int)


def to_device(device: torch.device, *segments: Samples) -> list[Samples]:
    """Segments that share a panel still share it afterwards."""
    panels = {segment.panel.data_ptr(): segment.panel for segment in segments}
    panels = {address: panel.to(device) for address, panel in panels.items()}
    return [
        replace(
            segment,
            panel=panels[segment.panel.data_ptr()],
            ends=segment.ends.to(device),
            context=segment.context.to(device),
            labels=segment.labels.to(device),
            row_map=None if segment.row_map is None else segment.row_map.to(device),
            scaler=segment.scaler and segment.scaler.to(device),
        )
        for segment in segments
    ]
