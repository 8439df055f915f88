# mypy: allow-untyped-defs
"""The TCN's residual block as one Triton kernel per direction. Rows are ordered by step and then by stock."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qlib_film.nn.kernels.convolution import KERNEL_SIZE
from qlib_film.nn.kernels.launch import compute_tile_width, get_dot_precision
from qlib_film.nn.noise import compute_keep_scale

_ROWS_PER_PROGRAM = 64


@triton.jit
def _locate_tile(rows, row_count, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """Return the offsets of `rows` in a (row_count, WIDTH) matrix, and the mask of those in bounds."""
    columns = tl.arange(0, TILE)[None, :]
    return rows[:, None] * WIDTH + columns, ((rows >= 0) & (rows < row_count))[:, None] & (columns < WIDTH)


@triton.jit(do_not_specialize=["row_count", "shift"])
def _convolve_forward(
    x, shortcut, weight, bias, noise, active, out, row_count, shift, scale,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUT_TILE: tl.constexpr, OUTPUT_TILE: tl.constexpr,
    TAPS: tl.constexpr, ROWS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    inputs, outputs = tl.arange(0, INPUT_TILE)[:, None], tl.arange(0, OUTPUT_TILE)[None, :]
    total = tl.zeros((ROWS, OUTPUT_TILE), tl.float32)
    for tap in tl.static_range(TAPS):
        source, source_mask = _locate_tile(rows - (TAPS - 1 - tap) * shift, row_count, INPUTS, INPUT_TILE)
        matrix = tl.load(weight + (outputs * INPUTS + inputs) * TAPS + tap, (inputs < INPUTS) & (outputs < OUTPUTS), 0)
        total = tl.dot(tl.load(x + source, source_mask, 0), matrix, total, input_precision=PRECISION)
    total += tl.load(bias + outputs, outputs < OUTPUTS, 0)
    offsets, mask = _locate_tile(rows, row_count, OUTPUTS, OUTPUT_TILE)
    is_active = total > 0
    if noise is not None:
        is_active = is_active & (tl.load(noise + offsets, mask, 0) * scale < 1)
    tl.store(active + offsets, is_active.to(tl.int8), mask)
    tl.store(out + offsets, tl.load(shortcut + offsets, mask, 0) + tl.where(is_active, total * scale, 0), mask)


@triton.jit
def _load_active_gradient(grad, active, rows, row_count, scale, WIDTH: tl.constexpr, TILE: tl.constexpr):
    offsets, mask = _locate_tile(rows, row_count, WIDTH, TILE)
    return tl.where(tl.load(active + offsets, mask, 0) != 0, tl.load(grad + offsets, mask, 0) * scale, 0)


@triton.jit(do_not_specialize=["row_count", "shift"])
def _convolve_backward(
    x, weight, active, grad, grad_x, partial_sums, row_count, shift, scale, IS_IDENTITY: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUT_TILE: tl.constexpr, OUTPUT_TILE: tl.constexpr,
    TAPS: tl.constexpr, ROWS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Each program writes its own row of `partial_sums`: atomic additions would not be reproducible."""
    program = tl.program_id(0).to(tl.int64)
    rows = program * ROWS + tl.arange(0, ROWS)
    outputs, inputs = tl.arange(0, OUTPUT_TILE), tl.arange(0, INPUT_TILE)[None, :]
    entries, entry_mask = outputs[:, None] * INPUTS + inputs, (outputs[:, None] < OUTPUTS) & (inputs < INPUTS)
    partial_sums += program * (TAPS * INPUTS + 1) * OUTPUTS
    gated = _load_active_gradient(grad, active, rows, row_count, scale, OUTPUTS, OUTPUT_TILE)
    tl.store(partial_sums + TAPS * INPUTS * OUTPUTS + outputs, tl.sum(gated, 0), outputs < OUTPUTS)
    for tap in tl.static_range(TAPS):
        source, source_mask = _locate_tile(rows - (TAPS - 1 - tap) * shift, row_count, INPUTS, INPUT_TILE)
        product = tl.dot(tl.trans(gated), tl.load(x + source, source_mask, 0), input_precision=PRECISION)
        tl.store(partial_sums + tap * INPUTS * OUTPUTS + entries, product, entry_mask)
    if grad_x is not None:
        offsets, mask = _locate_tile(rows, row_count, INPUTS, INPUT_TILE)
        total = tl.zeros((ROWS, INPUT_TILE), tl.float32)
        for tap in tl.static_range(TAPS):
            later_rows = rows + (TAPS - 1 - tap) * shift
            later = _load_active_gradient(grad, active, later_rows, row_count, scale, OUTPUTS, OUTPUT_TILE)
            matrix = tl.load(weight + entries * TAPS + tap, entry_mask, 0)
            total = tl.dot(later, matrix, total, input_precision=PRECISION)
        if IS_IDENTITY:
            total += tl.load(grad + offsets, mask, 0)
        tl.store(grad_x + offsets, total, mask)


def _launch_kernel(kernel: Any, x: Tensor, weight: Tensor, *arguments: Any) -> None:
    outputs, inputs, _ = weight.shape
    with torch.cuda.device_of(x):
        kernel[(triton.cdiv(len(x), _ROWS_PER_PROGRAM),)](
            x,
            *arguments,
            INPUTS=inputs,
            OUTPUTS=outputs,
            INPUT_TILE=compute_tile_width(inputs),
            OUTPUT_TILE=compute_tile_width(outputs),
            TAPS=KERNEL_SIZE,
            ROWS=_ROWS_PER_PROGRAM,
            PRECISION=get_dot_precision(),
            num_warps=8,
        )


class FusedResidualConvolution(torch.autograd.Function):
    """Same arguments and result as `ResidualConvolution`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shortcut: Tensor | None, weight: Tensor, bias: Tensor, shift: int, rate: float
    ) -> Tensor:
        x, out = x.contiguous(), x.new_empty(len(x), len(weight))
        active, noise = torch.empty_like(out, dtype=torch.int8), torch.rand_like(out) if rate else None
        ctx.shift, ctx.scale, ctx.is_identity = shift, compute_keep_scale(rate), shortcut is None
        buffers = x if shortcut is None else shortcut, weight, bias, noise, active, out
        _launch_kernel(_convolve_forward, x, weight, *buffers, len(x), shift, ctx.scale)
        ctx.save_for_backward(x, weight, active)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, active = ctx.saved_tensors
        grad, grad_x = grad.contiguous(), torch.empty_like(x) if ctx.needs_input_grad[0] else None
        partial_sums = x.new_empty(triton.cdiv(len(x), _ROWS_PER_PROGRAM), weight.numel() + len(weight))
        buffers = weight, active, grad, grad_x, partial_sums
        _launch_kernel(_convolve_backward, x, weight, *buffers, len(x), ctx.shift, ctx.scale, ctx.is_identity)
        grad_taps, grad_bias = partial_sums.sum(0).split([weight.numel(), len(weight)])
        grad_weight = grad_taps.view(KERNEL_SIZE, len(weight), -1).permute(1, 2, 0)
        return grad_x, None if ctx.is_identity else grad, grad_weight, grad_bias, None, None
