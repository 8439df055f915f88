"""The compiled loops: an interpreter that runs a program on one stock's series at a time, and cross-sectional ranks.

No instruction carries a running total from one day to the next, and none uses fast-math. A value therefore depends
only on its own window, bit for bit, and never on the first day loaded.
"""

from enum import IntEnum, auto
from typing import Any

import numba
import numpy as np

# The kernels allocate nothing. Reference counts on their array slices would cost 60 ns an instruction.
_OPTIONS: dict[str, Any] = {"nogil": True, "cache": True, "error_model": "numpy", "_nrt": False}
_compile = numba.njit(**_OPTIONS)
# A co-moment below this fraction of its terms is rounding error.
_CANCELLATION_TOLERANCE = 1e-14


class Opcode(IntEnum):
    """The inputs are a, b, c and d. An instruction reads `a` up to `lag` days back, and the others on the same day."""

    LOAD = auto()
    STORE = auto()
    FILL = auto()
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    POWER = auto()
    MAXIMUM = auto()
    LESS = auto()
    EQUAL = auto()
    WHERE = auto()  # b where a is not 0, else c
    ABS = auto()
    SQRT = auto()
    LOG = auto()
    ROUND_TO_FLOAT32 = auto()
    IS_FINITE = auto()
    FINITE_OR = auto()  # a where it is finite, else `value`
    COMOMENT = auto()  # a * b - c * d
    SHIFT = auto()  # a[t - lag]
    SHIFT_ADD = auto()  # b + value * a[t - lag]
    SHIFT_MAX = auto()  # max(b, value + a[t - lag])
    TAKE = auto()  # a[t - b]
    RANK_SUM = auto()  # the count of a below b in the window, plus half the count equal to it
    DEVIATION_SUM = auto()  # the window's sum of (a - b) ** value; absolute where value is 1
    DECAY_SUM = auto()  # the window's sum of a * b ** age
    QUANTILE = auto()  # the window's quantile at `value`


@_compile
def _apply_elementwise(
    opcode: int, value: float, out: np.ndarray, a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray
) -> None:
    length = len(out)
    if opcode == Opcode.DIVIDE:
        for t in range(length):
            out[t] = a[t] / b[t]
    elif opcode == Opcode.MULTIPLY:
        for t in range(length):
            out[t] = a[t] * b[t]
    elif opcode == Opcode.ADD:
        for t in range(length):
            out[t] = a[t] + b[t]
    elif opcode == Opcode.SUBTRACT:
        for t in range(length):
            out[t] = a[t] - b[t]
    elif opcode == Opcode.WHERE:
        for t in range(length):
            if_true, if_false = b[t], c[t]
            out[t] = if_true if a[t] != 0 else if_false
    elif opcode == Opcode.COMOMENT:
        for t in range(length):
            product = a[t] * b[t]
            difference = product - c[t] * d[t]
            out[t] = 0.0 if abs(difference) < _CANCELLATION_TOLERANCE * abs(product) else difference
    elif opcode == Opcode.LESS:
        for t in range(length):
            out[t] = 1.0 if a[t] < b[t] else 0.0
    elif opcode == Opcode.EQUAL:
        for t in range(length):
            out[t] = 1.0 if a[t] == b[t] else 0.0
    elif opcode == Opcode.MAXIMUM:
        for t in range(length):
            left, right = a[t], b[t]
            out[t] = left if (left > right) | (left != left) else right
    elif opcode == Opcode.FINITE_OR:
        for t in range(length):
            out[t] = a[t] if abs(a[t]) < np.inf else value
    elif opcode == Opcode.IS_FINITE:
        for t in range(length):
            out[t] = 1.0 if abs(a[t]) < np.inf else 0.0
    elif opcode == Opcode.ROUND_TO_FLOAT32:
        for t in range(length):
            out[t] = np.float32(a[t])
    elif opcode == Opcode.FILL:
        for t in range(length):
            out[t] = value
    elif opcode == Opcode.ABS:
        for t in range(length):
            out[t] = abs(a[t])
    elif opcode == Opcode.SQRT:
        for t in range(length):
            out[t] = np.sqrt(a[t])
    elif opcode == Opcode.LOG:
        for t in range(length):
            out[t] = np.log(a[t])
    else:
        for t in range(length):
            out[t] = a[t] ** b[t]


@_compile
def _apply_shift(opcode: int, value: float, out: np.ndarray, earlier: np.ndarray, b: np.ndarray) -> None:
    """`earlier` is aligned with the end of `out`, and is shorter where the lag precedes the stock's first day."""
    length = len(earlier)
    head = len(out) - length
    for t in range(head):
        out[t] = np.nan if opcode == Opcode.SHIFT else b[t]
    out, b = out[head:], b[head:]
    if opcode == Opcode.SHIFT_ADD:
        for t in range(length):
            out[t] = b[t] + value * earlier[t]
    elif opcode == Opcode.SHIFT_MAX:
        for t in range(length):
            recent, older = b[t], value + earlier[t]
            out[t] = recent if recent > older else older
    else:
        for t in range(length):
            out[t] = earlier[t]


@_compile
def _accumulate_age(opcode: int, value: float, out: np.ndarray, earlier: np.ndarray, b: np.ndarray) -> None:
    """Add the terms of one age to a window total. Ages arrive from the oldest to 0."""
    length = len(out)
    if opcode == Opcode.RANK_SUM:
        for t in range(length):
            out[t] += (0.5 if earlier[t] < b[t] else 0.0) + (0.5 if earlier[t] <= b[t] else 0.0)
    elif opcode == Opcode.DEVIATION_SUM:
        for t in range(length):
            deviation = earlier[t] - b[t]
            term = abs(deviation) if value == 1 else deviation * deviation
            term *= deviation if value == 3 else (term if value == 4 else 1.0)
            out[t] += term if term == term else 0.0
    else:
        for t in range(length):
            out[t] = out[t] * b[t] + earlier[t]


@_compile
def _apply_quantile(
    level: float, window: int, start: int, out: np.ndarray, a: np.ndarray, current: np.ndarray, updated: np.ndarray
) -> None:
    """Keep the window sorted without branches, between two sentinels. A missing value in `a` is +inf."""
    size, first, count = min(window, len(a)), max(start - window + 1, 0), 0
    for index in range(size + 2):
        current[index] = updated[index] = np.inf
    current[0] = updated[0] = -np.inf
    for t in range(first, len(a)):
        added, removed = a[t], a[t - window] if t - window >= first else np.inf
        count += int(added < np.inf) - int(removed < np.inf)
        for index in range(size):
            lower, middle, upper = current[index], current[index + 1], current[index + 2]
            below = lower if lower < removed else middle
            above = middle if middle < removed else upper
            # Unlike min and max, which handle NaN, these conditionals are one vector instruction each.
            above = above if above < added else added
            updated[index + 1] = below if below > above else above
        current, updated = updated, current
        position = level * (count - 1)
        rank = int(position)
        low, high = current[rank + 1], current[min(rank + 2, count)]
        out[t] = low + (high - low) * (position - rank) if count else np.nan


@_compile
def run_program(
    instructions: np.ndarray,
    values: np.ndarray,
    inputs: np.ndarray,
    is_active: np.ndarray,
    columns: np.ndarray,
    registers: np.ndarray,
    indices: np.ndarray,
    outputs: np.ndarray,
) -> None:
    """Fill `outputs` (results, stocks, columns) from `inputs` (leaves, stocks, days).

    A stock's series consists of its days where `is_active` (stocks, days) is true; its other outputs are NaN. An
    instruction is (opcode, target, a, b, c, d, lag, lookback). `registers` and `indices` are scratch memory.
    """
    active_days, positions = indices[0], indices[1]
    for stock in range(len(is_active)):
        length, column, first_position = 0, 0, -1
        for day in range(is_active.shape[1]):
            if column < len(columns) and columns[column] == day:
                positions[column] = length if is_active[stock, day] else -1
                if first_position < 0:
                    first_position = positions[column]
                column += 1
            active_days[length] = day
            length += is_active[stock, day]
        if first_position < 0:
            first_position = length
        is_contiguous = length - first_position == len(columns) == columns[-1] - columns[0] + 1

        for step in range(len(instructions)):
            opcode, target, lag = instructions[step, 0], instructions[step, 1], instructions[step, 6]
            value, start = values[step], max(first_position - instructions[step, 7], 0)
            a, b = registers[instructions[step, 2], :length], registers[instructions[step, 3], :length]
            if opcode == Opcode.STORE:
                result, a = outputs[target, stock], a[start:]
                if is_contiguous:
                    for column in range(len(a)):
                        result[column] = a[column]
                else:
                    for column in range(len(columns)):
                        result[column] = a[positions[column] - start] if positions[column] >= 0 else np.nan
                continue
            out = registers[target, :length]
            if opcode == Opcode.LOAD:
                for t in range(start, length):
                    out[t] = inputs[lag, stock, active_days[t]]
            elif opcode <= Opcode.COMOMENT:
                c, d = registers[instructions[step, 4], start:], registers[instructions[step, 5], start:]
                _apply_elementwise(opcode, value, out[start:], a[start:], b[start:], c, d)
            elif opcode <= Opcode.SHIFT_MAX:
                _apply_shift(opcode, value, out[start:], a[max(start - lag, 0) : max(length - lag, 0)], b[start:])
            elif opcode == Opcode.TAKE:
                for t in range(start, length):
                    out[t] = a[t - int(b[t])] if 0 <= b[t] <= min(lag, t) else np.nan
            elif opcode == Opcode.QUANTILE:
                _apply_quantile(value, lag + 1, start, out, a, registers[-1], registers[-2])
            else:
                for t in range(start, length):
                    out[t] = 0.0
                for age in range(min(lag, length - 1), -1, -1):
                    first = max(start, age)
                    _accumulate_age(opcode, value, out[first:], a[first - age :], b[first:])


@_compile
def copy_series(words: np.ndarray, offsets: np.ndarray, start: int, out: np.ndarray) -> None:
    """See `fields.FieldBlock.copy_to`."""
    for stock in range(len(out)):
        row, values = out[stock], words[offsets[stock] + 1 : offsets[stock + 1]]
        for day in range(len(row)):
            row[day] = np.nan
        first = int(words[offsets[stock]])
        row, values = row[max(first - start, 0) :], values[max(start - first, 0) :]
        for day in range(min(len(row), len(values))):
            row[day] = values[day]


@_compile
def find_lookback_start(words: np.ndarray, offsets: np.ndarray, start: int, lookback: int) -> int:
    """See `fields.FieldBlock.find_lookback_start`. A stock whose file ends before `start` needs no day."""
    earliest = start
    for stock in range(len(offsets) - 1):
        first, values, count = int(words[offsets[stock]]), words[offsets[stock] + 1 : offsets[stock + 1]], 0
        for index in range(start - first - 1 if start - first < len(values) else -1, -1, -1):
            if count == lookback:
                break
            if abs(values[index]) < np.inf:
                count += 1
                earliest = min(earliest, first + index)
    return earliest


@_compile
def rank_within_groups(
    values: np.ndarray, order: np.ndarray, groups: np.ndarray, counts: np.ndarray, out: np.ndarray
) -> None:
    """Write each row's average ranks over its group's size. `order` sorts each row; a group below 0 is skipped.

    `counts` (2, groups) is scratch memory.
    """
    seen, tied = counts[0], counts[1]
    width = values.shape[1]
    for row in range(len(values)):
        for group in range(len(seen)):
            seen[group] = tied[group] = 0
        first = 0
        for last in range(width):
            column = order[row, last]
            if groups[row, column] >= 0:
                tied[groups[row, column]] += 1
            if last + 1 < width and values[row, order[row, last + 1]] == values[row, column]:
                continue
            for index in range(first, last + 1):
                group = groups[row, order[row, index]]
                if group >= 0:
                    out[row, order[row, index]] = seen[group] + (tied[group] + 1) / 2
            for index in range(first, last + 1):
                group = groups[row, order[row, index]]
                if group >= 0:
                    seen[group] += tied[group]
                    tied[group] = 0
            first = last + 1
        for column in range(width):
            group = groups[row, column]
            out[row, column] = out[row, column] / seen[group] if group >= 0 else np.nan


@_compile
def scatter_rows(values: np.ndarray, rows: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
    """Copy `values` (results, stocks, days) to `out[rows[stock, day], columns[result]]`, skipping rows below 0."""
    for stock in range(values.shape[1]):
        for first in range(0, values.shape[2], 256):
            for result in range(len(values)):
                column = columns[result]
                for day in range(first, min(first + 256, values.shape[2])):
                    if rows[stock, day] >= 0:
                        out[rows[stock, day], column] = values[result, stock, day]
