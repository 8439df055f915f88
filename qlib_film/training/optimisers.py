"""AdamW, with Muon (Jordan and others, 2024) for the weight matrices, in a form that a CUDA graph can capture."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

_MOMENTUM, _ITERATIONS = 0.95, 5
# Coefficients of the authors' Newton-Schulz polynomial, which maps every singular value to about 1.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315
# The RMS of an AdamW update, so that both rules take one learning rate (Liu and others, 2025).
_ADAMW_RMS = 0.2
# A matrix with a shorter side is an output layer, which keeps AdamW.
_MIN_MUON_SIDE = 8


def _orthogonalise_batch(matrices: Tensor) -> Tensor:
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=_LINEAR)
    return matrices


def orthogonalise_(matrices: Sequence[Tensor]) -> None:
    """Orthogonalise in place, as one zero-padded batch. Zero rows and columns do not change the iteration."""
    wide = [matrix.T if len(matrix) > matrix.shape[1] else matrix for matrix in matrices]
    batch = wide[0].new_zeros(len(wide), *map(max, zip(*(matrix.shape for matrix in wide), strict=True)))
    for padded, matrix in zip(batch, wide, strict=True):
        padded[: len(matrix), : matrix.shape[1]] = matrix
    for padded, matrix in zip(_orthogonalise_batch(batch), wide, strict=True):
        matrix.copy_(padded[: len(matrix), : matrix.shape[1]])


class Optimiser:
    """Gradient clipping and one update of `parameters`. With `name="muon"`, AdamW takes what is not a wide matrix.

    Muon computes in float32: torch's own always uses bf16, which most CPUs only emulate.
    """

    def __init__(self, name: str, parameters: list[nn.Parameter], weight_decay: float, max_grad_norm: float) -> None:
        self.parameters, self.weight_decay, self.max_grad_norm = parameters, weight_decay, max_grad_norm
        self.uses_muon = [name == "muon" and p.ndim == 2 and min(p.shape) >= _MIN_MUON_SIDE for p in parameters]
        self.momenta, self.second_moments = ([torch.zeros_like(p) for p in parameters] for _ in range(2))
        self.step_counts = [torch.zeros((), device=p.device) for p in parameters]

    @property
    def state(self) -> list[Tensor]:
        return [*self.momenta, *self.second_moments, *self.step_counts]

    @torch.no_grad()
    def apply_gradients(self, gradients: Sequence[Tensor | None], lr: float | Tensor) -> None:
        """A parameter whose gradient is None is not updated."""
        present = {index: gradient.contiguous() for index, gradient in enumerate(gradients) if gradient is not None}
        norm = nn.utils.get_total_norm(present.values(), foreach=True)
        # Out of place, because autograd may return one tensor as the gradient of two parameters.
        clipped = torch._foreach_mul([*present.values()], (self.max_grad_norm / (norm + 1e-6)).clamp_(max=1))
        columns = self.parameters, self.momenta, self.second_moments, self.step_counts
        for is_muon, update in enumerate([self._apply_adamw, self._apply_muon]):
            rows = [
                (gradient, *(column[index] for column in columns))
                for index, gradient in zip(present, clipped, strict=True)
                if self.uses_muon[index] == is_muon
            ]
            if rows:
                update(lr, *map(list, zip(*rows, strict=True)))

    def _apply_adamw(self, lr: float | Tensor, *columns: list[Tensor]) -> None:
        gradients, parameters, momenta, second_moments, step_counts = columns
        adamw(
            parameters,
            gradients,
            momenta,
            second_moments,
            [],
            step_counts,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=lr,
            weight_decay=self.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _apply_muon(self, lr: float | Tensor, *columns: list[Tensor]) -> None:
        updates, matrices, momenta, *_ = columns
        torch._foreach_lerp_(momenta, updates, 1 - _MOMENTUM)
        torch._foreach_lerp_(updates, momenta, _MOMENTUM)
        # A GPU is bound by kernel launches, and a CPU by the arithmetic that padding would add.
        for batch in [updates] if updates[0].is_cuda else [[update] for update in updates]:
            orthogonalise_(batch)
        torch._foreach_mul_(updates, [_ADAMW_RMS * max(matrix.shape) ** 0.5 for matrix in matrices])
        torch._foreach_add_(updates, matrices, alpha=self.weight_decay)
        torch._foreach_mul_(updates, lr)
        torch._foreach_sub_(matrices, updates)
