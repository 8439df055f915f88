"""Alpha360's normalisation, applied to a window as it is gathered."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

CLIP = 3.0
BAR_SHAPES = ("GAP", "BODY", "UPPER", "LOWER", "CHANGE", "SURGE")
# Each shape's scale. A daily change of 10% is not clipped, since a close at the price limit is predictive.
_SHAPE_UNITS, _SHAPE_CLIP = (0.015, 0.025, 0.015, 0.015, 0.025, 0.5), 5.0


@cache
def _get_shape_units(device: torch.device) -> Tensor:
    """Cached because a CUDA graph cannot capture a copy from pageable host memory."""
    return torch.tensor(_SHAPE_UNITS, device=device)


def divide_by_last(windows: Tensor) -> Tensor:
    """(steps, stocks, series): prices over the last close, which comes first, and volume over its own last value."""
    last = windows[-1, :, :1].repeat(1, windows.shape[2])
    last[:, -1] = windows[-1, :, -1] + 1e-12
    return windows / last


def compute_bar_shapes(windows: Tensor) -> Tensor:
    """Return the log ratios named in BAR_SHAPES for each step, scaled and clipped."""
    logs = windows.log()
    close, open_, high, low, _, volume = logs.unbind(2)
    before = torch.cat([torch.full_like(logs[:1], torch.nan), logs[:-1]])
    moves = (
        open_ - before[:, :, 0],
        close - open_,
        high - torch.maximum(open_, close),
        torch.minimum(open_, close) - low,
        close - before[:, :, 0],
        volume - before[:, :, -1],
    )
    shapes = torch.stack(moves, dim=2).div_(_get_shape_units(windows.device))
    return shapes.clamp_(-_SHAPE_CLIP, _SHAPE_CLIP).nan_to_num_(0)


@dataclass(frozen=True)
class RobustScaler:
    """Qlib's RobustZScoreNorm and Fillna. Both statistics are (steps, 1, series)."""

    median: Tensor
    spread: Tensor
    adds_shapes: bool = False

    def __call__(self, windows: Tensor) -> Tensor:
        scaled = divide_by_last(windows).sub_(self.median).div_(self.spread).clamp_(-CLIP, CLIP).nan_to_num_(0)
        return torch.cat([scaled, compute_bar_shapes(windows)], dim=2) if self.adds_shapes else scaled

    def to(self, device: torch.device) -> "RobustScaler":
        return RobustScaler(self.median.to(device), self.spread.to(device), self.adds_shapes)
