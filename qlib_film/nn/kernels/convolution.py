"""The TCN's residual block as matrix products, with an explicit backward pass."""

from typing import Any

import torch
from torch import Tensor

from qlib_film.nn.noise import apply_relu_dropout_, compute_keep_scale

KERNEL_SIZE = 3


def _list_lags(rows: int, shift: int) -> list[tuple[int, int]]:
    """Return the index and the row offset of each lagged tap whose offset is less than `rows`."""
    return [(KERNEL_SIZE - 1 - lag, lag * shift) for lag in range(1, KERNEL_SIZE) if lag * shift < rows]


class ResidualConvolution(torch.autograd.Function):
    """shortcut + dropout(relu(causal convolution of x)), on rows ordered by step and then by stock.

    In that order a tap is one matrix product on a contiguous slice, so nothing is padded or copied.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shortcut: Tensor | None, weight: Tensor, bias: Tensor, shift: int, rate: float
    ) -> Tensor:
        taps = weight.permute(2, 1, 0).to(x.dtype, memory_format=torch.contiguous_format, copy=True)
        active = torch.addmm(bias.to(x.dtype), x, taps[-1])
        for tap, offset in _list_lags(len(x), shift):
            active[offset:].addmm_(x[:-offset], taps[tap])
        apply_relu_dropout_(active, rate)
        ctx.save_for_backward(x, taps, active)
        ctx.shift, ctx.scale, ctx.is_identity, ctx.dtype = (
            shift,
            compute_keep_scale(rate),
            shortcut is None,
            weight.dtype,
        )
        return torch.add(x if shortcut is None else shortcut, active, alpha=ctx.scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, taps, active = ctx.saved_tensors
        lags, scale = _list_lags(len(x), ctx.shift), ctx.scale
        # A unit is positive exactly if it passed both the ReLU and the dropout.
        gated = torch.ops.aten.threshold_backward(grad, active, 0)
        grad_taps = torch.zeros_like(taps)
        torch.mm(x.T, gated, out=grad_taps[-1])
        for tap, offset in lags:
            torch.mm(x[:-offset].T, gated[offset:], out=grad_taps[tap])
        grad_x = None
        if ctx.needs_input_grad[0]:
            reverse = (taps * scale).transpose(1, 2).contiguous()
            grad_x = torch.addmm(grad, gated, reverse[-1]) if ctx.is_identity else gated @ reverse[-1]
            for tap, offset in lags:
                grad_x[:-offset].addmm_(gated[offset:], reverse[tap])
        grad_weight = grad_taps.permute(2, 1, 0).to(ctx.dtype, memory_format=torch.contiguous_format, copy=True)
        grad_bias = gated.sum(0).to(ctx.dtype)
        return grad_x, None if ctx.is_identity else grad, grad_weight.mul_(scale), grad_bias.mul_(scale), None, None
