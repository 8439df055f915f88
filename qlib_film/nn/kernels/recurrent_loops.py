"""The GRU's and the LSTM's loops over time, compiled by Numba so that a whole pass releases the GIL.

Stocks lie along the last axis, so each gate is one contiguous block and a step is one matrix product.
`inputs[t]` stacks the state before step t, that step's features and a row of ones. `saved[t]` holds the activations
of step t for the backward pass; for inference it is a ring buffer of two steps, which stays in the CPU cache.
"""

import numba
import numpy as np
from numpy import ndarray

_compiled = numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"contract"})

_ONE, _HALF = np.float32(1), np.float32(0.5)
# A minimax fit of tanh(x) / x as a ratio of polynomials in x squared. It is within 2e-8 up to the limit.
_TANH_LIMIT = np.float32(8.5)
_P1, _P2, _P3, _P4 = np.array([1.341250849e-01, 3.533154247e-03, 2.123696098e-05, 1.425026654e-08], np.float32)
_Q1, _Q2, _Q3, _Q4 = np.array([4.674583224e-01, 2.601941775e-02, 3.347449081e-04, 8.137246294e-07], np.float32)


@_compiled
def _tanh(x: np.float32) -> np.float32:
    """Compute tanh with operations that LLVM vectorises. NaN propagates."""
    x = _TANH_LIMIT if x > _TANH_LIMIT else x
    x = -_TANH_LIMIT if x < -_TANH_LIMIT else x
    s = x * x
    numerator = x * (_ONE + s * (_P1 + s * (_P2 + s * (_P3 + s * _P4))))
    return numerator / (_ONE + s * (_Q1 + s * (_Q2 + s * (_Q3 + s * _Q4))))


@_compiled
def _sigmoid_(rows: ndarray) -> None:
    values = rows.ravel()
    for index in range(len(values)):
        values[index] = _HALF + _HALF * _tanh(_HALF * values[index])


@_compiled
def _add_(total: ndarray, term: ndarray) -> None:
    totals, terms = total.ravel(), term.ravel()
    for index in range(len(totals)):
        totals[index] += terms[index]


@_compiled
def _get_gate(rows: ndarray, gate_index: int, hidden: int) -> ndarray:
    return rows[gate_index * hidden : (gate_index + 1) * hidden].ravel()


@_compiled
def gru_forward(weights: ndarray, inputs: ndarray, saved: ndarray) -> None:
    """Gate order in `weights` and `saved`: reset, update, and the candidate's recurrent and input terms."""
    hidden = len(weights) // 4
    from_features = weights[3 * hidden :, hidden:].copy()
    for step in range(len(inputs) - 1):
        step_gates = saved[step % len(saved)]
        np.dot(weights[: 3 * hidden], inputs[step], step_gates[: 3 * hidden])
        np.dot(from_features, inputs[step][hidden:], step_gates[3 * hidden :])
        _sigmoid_(step_gates[: 2 * hidden])
        reset, update, recurrent = (
            _get_gate(step_gates, 0, hidden),
            _get_gate(step_gates, 1, hidden),
            _get_gate(step_gates, 2, hidden),
        )
        candidate = _get_gate(step_gates, 3, hidden)
        previous, current = _get_gate(inputs[step], 0, hidden), _get_gate(inputs[step + 1], 0, hidden)
        for index in range(len(current)):
            candidate[index] = _tanh(candidate[index] + reset[index] * recurrent[index])
        for index in range(len(current)):
            current[index] = candidate[index] + update[index] * (previous[index] - candidate[index])


@_compiled
def gru_backward(weights: ndarray, inputs: ndarray, saved: ndarray, d_states: ndarray, d_x: ndarray) -> ndarray:
    """Return the gradient of `weights`, and fill `d_x` unless it is empty. `d_states` covers the last steps."""
    hidden, width, steps = len(weights) // 4, weights.shape[1], len(saved)
    to_state = weights[: 3 * hidden, :hidden].T.copy()
    to_features = weights[:, hidden : hidden + d_x.shape[1]].T.copy()
    d_gates, d_projection = np.zeros((3 * hidden, width), np.float32), np.zeros((hidden, width - hidden), np.float32)
    d_gates_step, d_projection_step, d_step_gates = d_gates.copy(), d_projection.copy(), saved[0].copy()
    d_reset, d_update, d_recurrent = (
        _get_gate(d_step_gates, 0, hidden),
        _get_gate(d_step_gates, 1, hidden),
        _get_gate(d_step_gates, 2, hidden),
    )
    d_candidate, d_previous = _get_gate(d_step_gates, 3, hidden), np.zeros_like(d_states[0])
    d_state = d_previous.flatten()
    for step in range(steps - 1, -1, -1):
        if steps - step <= len(d_states):
            _add_(d_previous, d_states[step - steps])
        step_gates, previous, carried = saved[step], _get_gate(inputs[step], 0, hidden), d_previous.ravel()
        reset, update, recurrent = (
            _get_gate(step_gates, 0, hidden),
            _get_gate(step_gates, 1, hidden),
            _get_gate(step_gates, 2, hidden),
        )
        candidate = _get_gate(step_gates, 3, hidden)
        for index in range(len(d_state)):
            total = d_state[index] + carried[index]
            d_state[index] = total * update[index]
            d_candidate[index] = total * (_ONE - update[index]) * (_ONE - candidate[index] * candidate[index])
        for index in range(len(d_state)):
            d_update[index] = d_state[index] * (_ONE - update[index]) * (previous[index] - candidate[index])
        for index in range(len(d_state)):
            d_recurrent[index] = d_candidate[index] * reset[index]
            d_reset[index] = d_recurrent[index] * (_ONE - reset[index]) * recurrent[index]
        _add_(d_gates, np.dot(d_step_gates[: 3 * hidden], inputs[step].T, d_gates_step))
        _add_(d_projection, np.dot(d_step_gates[3 * hidden :], inputs[step][hidden:].T, d_projection_step))
        np.dot(to_state, d_step_gates[: 3 * hidden], d_previous)
        if len(to_features):
            np.dot(to_features, d_step_gates, d_x[step])
    d_weights = np.zeros_like(weights)
    _add_(d_weights[: 3 * hidden], d_gates)
    for row in range(hidden):
        _add_(d_weights[3 * hidden + row][hidden:], d_projection[row])
    return d_weights


@_compiled
def lstm_forward(weights: ndarray, inputs: ndarray, saved: ndarray) -> None:
    """Gate order in `weights` and `saved`: input, forget, candidate and output. `saved` ends with the cell state."""
    hidden = len(weights) // 4
    previous = np.zeros(hidden * inputs.shape[2], np.float32)
    for step in range(len(inputs) - 1):
        step_gates, state = saved[step % len(saved)], _get_gate(inputs[step + 1], 0, hidden)
        np.dot(weights, inputs[step], step_gates[: 4 * hidden])
        _sigmoid_(step_gates[: 2 * hidden])
        _sigmoid_(step_gates[3 * hidden : 4 * hidden])
        input_gate, forget, candidate = (
            _get_gate(step_gates, 0, hidden),
            _get_gate(step_gates, 1, hidden),
            _get_gate(step_gates, 2, hidden),
        )
        output_gate, cell = _get_gate(step_gates, 3, hidden), _get_gate(step_gates, 4, hidden)
        for index in range(len(cell)):
            candidate[index] = _tanh(candidate[index])
            cell[index] = forget[index] * previous[index] + input_gate[index] * candidate[index]
        for index in range(len(cell)):
            state[index] = output_gate[index] * _tanh(cell[index])
        previous = cell


@_compiled
def lstm_backward(weights: ndarray, inputs: ndarray, saved: ndarray, d_states: ndarray, d_x: ndarray) -> ndarray:
    """Same arguments and result as `gru_backward`."""
    hidden, steps = len(weights) // 4, len(saved)
    to_state, to_features = weights[:, :hidden].T.copy(), weights[:, hidden : hidden + d_x.shape[1]].T.copy()
    d_weights, d_weights_step, d_step_gates = (
        np.zeros_like(weights),
        np.zeros_like(weights),
        saved[0][: 4 * hidden].copy(),
    )
    d_input, d_forget, d_candidate = (
        _get_gate(d_step_gates, 0, hidden),
        _get_gate(d_step_gates, 1, hidden),
        _get_gate(d_step_gates, 2, hidden),
    )
    d_output, d_previous = _get_gate(d_step_gates, 3, hidden), np.zeros_like(d_states[0])
    d_state, d_cell, first_cell = d_previous.ravel(), d_previous.flatten(), d_previous.flatten()
    for step in range(steps - 1, -1, -1):
        if steps - step <= len(d_states):
            _add_(d_previous, d_states[step - steps])
        step_gates, previous = saved[step], _get_gate(saved[step - 1], 4, hidden) if step else first_cell
        input_gate, forget, candidate = (
            _get_gate(step_gates, 0, hidden),
            _get_gate(step_gates, 1, hidden),
            _get_gate(step_gates, 2, hidden),
        )
        output_gate, cell = _get_gate(step_gates, 3, hidden), _get_gate(step_gates, 4, hidden)
        for index in range(len(cell)):
            cell_tanh, upstream = _tanh(cell[index]), d_state[index] * output_gate[index]
            d_output[index] = upstream * (_ONE - output_gate[index]) * cell_tanh
            d_cell[index] += upstream * (_ONE - cell_tanh * cell_tanh)
        for index in range(len(cell)):
            upstream, value = d_cell[index] * input_gate[index], candidate[index]
            d_input[index] = upstream * (_ONE - input_gate[index]) * value
            d_candidate[index] = upstream * (_ONE - value * value)
        for index in range(len(cell)):
            d_cell[index] *= forget[index]
            d_forget[index] = d_cell[index] * (_ONE - forget[index]) * previous[index]
        _add_(d_weights, np.dot(d_step_gates, inputs[step].T, d_weights_step))
        np.dot(to_state, d_step_gates, d_previous)
        if len(to_features):
            np.dot(to_features, d_step_gates, d_x[step])
    return d_weights
