# mypy: allow-untyped-defs
"""The GRU's and the LSTM's loops over time as one Triton kernel per direction, where cuDNN launches several per step.

A program keeps the recurrent weights on chip and takes its stocks through all steps. Gates are in torch's order.
`states` is (steps + 1, stocks, hidden) and starts with the zero state. `saved` is (steps, stocks, 6, hidden): the
LSTM's four gates, previous cell and tanh(cell), or the GRU's three gates and the candidate's recurrent term.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from qlib_film.nn.kernels.launch import compute_tile_width, get_dot_precision

_STOCKS_PER_PROGRAM = 16
_SAVED_COUNT = tl.constexpr(6)


@triton.jit
def _tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _load_matrices(weight, rows, columns, HIDDEN: tl.constexpr, GATES: tl.constexpr):
    """Return each gate's recurrent matrix. The fourth repeats the third for a GRU."""
    first, mask, size = weight + rows * HIDDEN + columns, (rows < HIDDEN) & (columns < HIDDEN), HIDDEN * HIDDEN
    return (
        tl.load(first, mask, 0),
        tl.load(first + size, mask, 0),
        tl.load(first + 2 * size, mask, 0),
        tl.load(first + (GATES - 1) * size, mask, 0),
    )


@triton.jit(do_not_specialize=["step_count", "stock_count"])
def _recur_forward(
    projected, weight, bias, states, saved, step_count, stock_count,
    HIDDEN: tl.constexpr, GATES: tl.constexpr, TILE: tl.constexpr, STOCKS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    stocks = (tl.program_id(0).to(tl.int64) * STOCKS + tl.arange(0, STOCKS))[:, None]
    units = tl.arange(0, TILE)[None, :]
    mask = (stocks < stock_count) & (units < HIDDEN)
    matrix0, matrix1, matrix2, matrix3 = _load_matrices(weight, units, tl.arange(0, TILE)[:, None], HIDDEN, GATES)
    bias0, bias1 = tl.load(bias + units, units < HIDDEN, 0), tl.load(bias + HIDDEN + units, units < HIDDEN, 0)
    bias2 = tl.load(bias + 2 * HIDDEN + units, units < HIDDEN, 0)
    bias3 = tl.load(bias + (GATES - 1) * HIDDEN + units, units < HIDDEN, 0)
    state, cell = tl.zeros((STOCKS, TILE), tl.float32), tl.zeros((STOCKS, TILE), tl.float32)
    tl.store(states + stocks * HIDDEN + units, state, mask)
    for step in range(step_count):
        rows = step * stock_count + stocks
        source = projected + rows * (GATES * HIDDEN) + units
        x0, x1, x2 = tl.load(source, mask, 0), tl.load(source + HIDDEN, mask, 0), tl.load(source + 2 * HIDDEN, mask, 0)
        x3 = tl.load(source + (GATES - 1) * HIDDEN, mask, 0)
        gate0 = tl.sigmoid(tl.dot(state, matrix0, input_precision=PRECISION) + bias0 + x0)
        gate1 = tl.sigmoid(tl.dot(state, matrix1, input_precision=PRECISION) + bias1 + x1)
        recurrent = tl.dot(state, matrix2, input_precision=PRECISION) + bias2
        previous_cell = cell
        if GATES == 3:
            candidate, gate3 = _tanh(x2 + gate0 * recurrent), recurrent
            state = candidate + gate1 * (state - candidate)
        else:
            candidate = _tanh(x2 + recurrent)
            gate3 = tl.sigmoid(tl.dot(state, matrix3, input_precision=PRECISION) + bias3 + x3)
            cell = gate1 * cell + gate0 * candidate
            state = gate3 * _tanh(cell)
        tl.store(states + (rows + stock_count) * HIDDEN + units, state, mask)
        if saved is not None:
            target = saved + rows * (_SAVED_COUNT * HIDDEN) + units
            tl.store(target, gate0, mask)
            tl.store(target + HIDDEN, gate1, mask)
            tl.store(target + 2 * HIDDEN, candidate, mask)
            tl.store(target + 3 * HIDDEN, gate3, mask)
            if GATES == 4:
                tl.store(target + 4 * HIDDEN, previous_cell, mask)
                tl.store(target + 5 * HIDDEN, _tanh(cell), mask)


@triton.jit(do_not_specialize=["first_output", "step_count", "stock_count"])
def _recur_backward(
    weight, states, saved, d_outputs, d_projected, d_recurrent, first_output, step_count, stock_count,
    HIDDEN: tl.constexpr, GATES: tl.constexpr, TILE: tl.constexpr, STOCKS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """`d_outputs` starts at step `first_output`. For an LSTM, `d_projected` and `d_recurrent` are one tensor."""
    stocks = (tl.program_id(0).to(tl.int64) * STOCKS + tl.arange(0, STOCKS))[:, None]
    units = tl.arange(0, TILE)[None, :]
    mask = (stocks < stock_count) & (units < HIDDEN)
    matrix0, matrix1, matrix2, matrix3 = _load_matrices(weight, tl.arange(0, TILE)[:, None], units, HIDDEN, GATES)
    d_state, d_cell = tl.zeros((STOCKS, TILE), tl.float32), tl.zeros((STOCKS, TILE), tl.float32)
    for steps_done in range(step_count):
        step = step_count - 1 - steps_done
        rows = step * stock_count + stocks
        source, target = saved + rows * (_SAVED_COUNT * HIDDEN) + units, rows * (GATES * HIDDEN) + units
        gate0, gate1 = tl.load(source, mask, 0), tl.load(source + HIDDEN, mask, 0)
        candidate, gate3 = tl.load(source + 2 * HIDDEN, mask, 0), tl.load(source + 3 * HIDDEN, mask, 0)
        output_offsets = (rows - first_output * stock_count) * HIDDEN + units
        d_state += tl.load(d_outputs + output_offsets, mask & (step >= first_output), 0)
        if GATES == 3:
            previous = tl.load(states + rows * HIDDEN + units, mask, 0)
            d_candidate = d_state * (1 - gate1) * (1 - candidate * candidate)
            d_gate0 = d_candidate * gate3 * gate0 * (1 - gate0)
            d_gate1 = d_state * (previous - candidate) * gate1 * (1 - gate1)
            d_gate2 = d_candidate * gate0
            tl.store(d_projected + target, d_gate0, mask)
            tl.store(d_projected + target + HIDDEN, d_gate1, mask)
            tl.store(d_projected + target + 2 * HIDDEN, d_candidate, mask)
            d_state *= gate1
        else:
            previous, cell_tanh = tl.load(source + 4 * HIDDEN, mask, 0), tl.load(source + 5 * HIDDEN, mask, 0)
            d_cell += d_state * gate3 * (1 - cell_tanh * cell_tanh)
            d_gate0 = d_cell * candidate * gate0 * (1 - gate0)
            d_gate1 = d_cell * previous * gate1 * (1 - gate1)
            d_gate2 = d_cell * gate0 * (1 - candidate * candidate)
            d_gate3 = d_state * cell_tanh * gate3 * (1 - gate3)
            tl.store(d_recurrent + target + 3 * HIDDEN, d_gate3, mask)
            d_cell *= gate1
            d_state = tl.dot(d_gate3, matrix3, input_precision=PRECISION)
        tl.store(d_recurrent + target, d_gate0, mask)
        tl.store(d_recurrent + target + HIDDEN, d_gate1, mask)
        tl.store(d_recurrent + target + 2 * HIDDEN, d_gate2, mask)
        d_state = tl.dot(d_gate0, matrix0, d_state, input_precision=PRECISION)
        d_state = tl.dot(d_gate1, matrix1, d_state, input_precision=PRECISION)
        d_state = tl.dot(d_gate2, matrix2, d_state, input_precision=PRECISION)


def _launch_kernel(kernel: Any, weight: Tensor, states: Tensor, *arguments: Any) -> None:
    state_count, stock_count, hidden = states.shape
    with torch.cuda.device_of(states):
        kernel[(triton.cdiv(stock_count, _STOCKS_PER_PROGRAM),)](
            *arguments,
            state_count - 1,
            stock_count,
            HIDDEN=hidden,
            GATES=len(weight) // hidden,
            TILE=compute_tile_width(hidden),
            STOCKS=_STOCKS_PER_PROGRAM,
            PRECISION=get_dot_precision(),
            num_warps=8,
        )


class _States(torch.autograd.Function):
    """From the projected inputs (steps, stocks, gates * hidden) to the `last` states, (last, stocks, hidden)."""

    @staticmethod
    def forward(ctx: Any, projected: Tensor, weight: Tensor, bias: Tensor, last: int, needs_gradient: bool) -> Tensor:
        (step_count, stock_count, _), hidden = projected.shape, weight.shape[1]
        states = projected.new_empty(step_count + 1, stock_count, hidden)
        saved = projected.new_empty(step_count, stock_count, _SAVED_COUNT.value, hidden) if needs_gradient else None
        _launch_kernel(_recur_forward, weight, states, projected.contiguous(), weight, bias, states, saved)
        ctx.save_for_backward(weight, states, saved)
        return states[-last:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        weight, states, saved = ctx.saved_tensors
        d_projected = saved.new_empty(*saved.shape[:2], len(weight))
        d_recurrent = torch.empty_like(d_projected) if len(weight) == 3 * weight.shape[1] else d_projected
        buffers = weight, states, saved, grad.contiguous(), d_projected, d_recurrent
        _launch_kernel(_recur_backward, weight, states, *buffers, len(saved) - len(grad))
        d_gates = d_recurrent.flatten(0, 1)
        return d_projected, d_gates.T @ states[:-1].flatten(0, 1), d_gates.sum(0), None, None


def compute_states(layer: nn.GRU | nn.LSTM, x: Tensor, last: int) -> Tensor:
    """Map (steps, features, stocks) to the states of the `last` steps, (last, hidden, stocks)."""
    input_weight, state_weight, input_bias, state_bias = layer.parameters()
    projected = nn.functional.linear(x.mT, input_weight, input_bias)
    return _States.apply(projected, state_weight, state_bias, last, torch.is_grad_enabled()).mT
