"""Autograd wrapper of the Numba recurrent loops, which splits the stocks into blocks across threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qlib_film.nn.kernels import recurrent_loops as loops

# Stocks per block: above the maximum a step leaves the CPU cache; below the minimum a thread costs more than it saves.
_MAX_STOCKS, _MIN_STOCKS = 160, 32


def _map_blocks(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    threads = min(torch.get_num_threads(), len(arguments[0]))
    if threads == 1:
        return list(map(function, *arguments))
    with ThreadPoolExecutor(threads, initializer=partial(torch.set_flush_denormal, True)) as pool:
        return list(pool.map(function, *arguments))


def _count_blocks(stocks: int) -> int:
    threads = max(min(torch.get_num_threads(), stocks // _MIN_STOCKS), 1)
    return threads * -(-stocks // (threads * _MAX_STOCKS))


def _concatenate_blocks(blocks: list[Tensor]) -> Tensor:
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=2)


class _States(torch.autograd.Function):
    """Forward and backward pass of `compute_states`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, is_gru: bool, last: int) -> Tensor:
        (steps, _, stocks), hidden, matrix = x.shape, len(weights) // 4, weights.detach().numpy()
        run, ctx.run = (loops.gru_forward, loops.gru_backward) if is_gru else (loops.lstm_forward, loops.lstm_backward)
        saved_steps = steps if any(ctx.needs_input_grad) else 2

        def run_block(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            inputs = np.empty((steps + 1, matrix.shape[1], features.shape[2]), np.float32)
            saved = np.empty((saved_steps, (4 if is_gru else 5) * hidden, features.shape[2]), np.float32)
            inputs[0, :hidden], inputs[:-1, hidden:-1], inputs[:, -1] = 0, features, 1
            run(matrix, inputs, saved)
            return inputs, saved

        ctx.matrix, ctx.blocks = (
            matrix,
            _map_blocks(run_block, np.array_split(x.detach().numpy(), _count_blocks(stocks), 2)),
        )
        return _concatenate_blocks([torch.from_numpy(inputs[-last:, :hidden]) for inputs, _ in ctx.blocks])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        features = ctx.matrix.shape[1] - grad.shape[1] - 1 if ctx.needs_input_grad[0] else 0

        def run_block(saved: tuple[np.ndarray, np.ndarray], d_states: np.ndarray) -> tuple[Tensor, np.ndarray]:
            d_x = np.empty((len(saved[1]), features, d_states.shape[2]), np.float32)
            return torch.from_numpy(d_x), ctx.run(ctx.matrix, *saved, np.ascontiguousarray(d_states), d_x)

        d_x, d_weights = zip(
            *_map_blocks(run_block, ctx.blocks, np.array_split(grad.numpy(), len(ctx.blocks), 2)), strict=True
        )
        return (
            _concatenate_blocks(list(d_x)) if features else None,
            torch.from_numpy(np.sum(d_weights, axis=0)),
            None,
            None,
        )


def _stack_weights(layer: nn.GRU | nn.LSTM) -> Tensor:
    """Return one matrix over the state, the features and the bias. The GRU's candidate has separate rows per term."""
    from_x, from_state, x_bias, state_bias = layer.parameters()
    if isinstance(layer, nn.LSTM):
        return torch.column_stack([from_state, from_x, x_bias + state_bias])
    gates, features = 2 * layer.hidden_size, layer.input_size
    recurrent = torch.column_stack([from_state, from_x.new_zeros(len(from_x), features), state_bias])
    projected = torch.column_stack([torch.zeros_like(from_state), from_x, x_bias])
    return torch.cat([recurrent[:gates] + projected[:gates], recurrent[gates:], projected[gates:]])


def compute_states(layer: nn.GRU | nn.LSTM, x: Tensor, last: int) -> Tensor:
    """Map (steps, features, stocks) to the states of the `last` steps, (last, hidden, stocks)."""
    return _States.apply(x, _stack_weights(layer), isinstance(layer, nn.GRU), last)
