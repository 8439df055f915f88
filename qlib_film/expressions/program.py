"""Compile a graph to the instructions that `kernels.run_program` interprets."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from qlib_film.expressions.graph import UNBOUNDED, Node, Source, sort_topologically
from qlib_film.expressions.kernels import Opcode, run_program

_INPUT_COUNT, _SCRATCH_REGISTER_COUNT = 4, 2


@dataclass(frozen=True)
class Program:
    """`leaves` gives, in input order, how many days before the first output each input is needed."""

    instructions: np.ndarray
    values: np.ndarray
    leaves: dict[Node, int]
    lookback: int
    register_count: int

    def run(self, inputs: np.ndarray, is_active: np.ndarray, columns: np.ndarray, outputs: np.ndarray) -> None:
        """See `kernels.run_program` for the shapes."""
        # Rows that start on cache lines, an odd number of lines apart, do not alias in the cache.
        width = ((is_active.shape[1] + 2) // 8 + 1 | 1) * 8
        size = (self.register_count + _SCRATCH_REGISTER_COUNT) * width
        memory = np.empty(size + 8)
        registers = memory[-memory.ctypes.data // 8 % 8 :][:size].reshape(-1, width)
        indices = np.empty((2, width), np.int64)
        run_program(self.instructions, self.values, inputs, is_active, columns, registers, indices, outputs)


def _is_source(node: Node) -> bool:
    return isinstance(node.operation, Source)


def compile_program(roots: dict[int, Node]) -> Program:
    """Return the program that stores each of `roots` in the output row given by its key."""
    nodes = sort_topologically(roots.values(), _is_source)
    inputs = {node: () if _is_source(node) else node.inputs for node in nodes}
    lookbacks = dict.fromkeys(nodes, 0)
    for node in reversed(nodes):
        for index, item in enumerate(inputs[node]):
            lookbacks[item] = min(max(lookbacks[item], lookbacks[node] + node.lag * (index == 0)), UNBOUNDED)
    output_rows = defaultdict(list)
    for row, root in roots.items():
        output_rows[root].append(row)

    remaining_uses = Counter(item for items in inputs.values() for item in items)
    registers: dict[Node, int] = {}
    leaves: dict[Node, int] = {}
    free_registers: list[int] = []
    instructions: list[tuple[Opcode | Source | int, ...]] = []
    values, register_count = [], 0
    for node in nodes:
        target = registers[node] = free_registers.pop() if free_registers else register_count
        register_count = max(register_count, target + 1)
        operands = [registers[item] for item in inputs[node]] + [0] * (_INPUT_COUNT - len(inputs[node]))
        if _is_source(node):
            instructions.append((Opcode.LOAD, target, *operands, len(leaves), lookbacks[node]))
            leaves[node] = lookbacks[node]
        else:
            instructions.append((node.operation, target, *operands, node.lag, lookbacks[node]))
        values.append(node.value)
        for row in output_rows.get(node, ()):
            instructions.append((Opcode.STORE, row, *[target] * _INPUT_COUNT, 0, 0))
            values.append(0.0)
        remaining_uses.subtract(inputs[node])
        free_registers += [registers[item] for item in dict.fromkeys((*inputs[node], node)) if not remaining_uses[item]]
    return Program(
        np.array(instructions, np.int64), np.array(values, float), leaves, max(lookbacks.values()), register_count
    )
