"""Evaluate graphs on a Qlib directory, a block of stocks at a time."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, cast

import numpy as np

from qlib_film.errors import InputError
from qlib_film.expressions.fields import FieldBlock, FieldReader
from qlib_film.expressions.graph import UNBOUNDED, Node, Source, list_cross_sections
from qlib_film.expressions.program import Program, compile_program
from qlib_film.market.indexing import build_membership_mask
from qlib_film.market.reader import Pool, QlibDataReader
from qlib_film.parallel import thread_map

Consumer = Callable[[np.ndarray, slice, slice, np.ndarray], None]
"""Receives a block: the indices of its expressions, its days, its stocks, and float64 (expressions, stocks, days)."""

# The working set: a block's results, one cross-section's input, and the fields kept between cross-sections.
_VALUES_PER_BLOCK, _MAX_STOCKS_PER_BLOCK = 1 << 20, 64
_CELLS_PER_CROSS_SECTION, _CROSS_SECTIONS_PER_PASS, _CELLS_PER_TASK = 1 << 22, 8, 1 << 16
_FIELD_CACHE_BYTES = 1 << 29

_SHARED_SOURCES = (Source.CROSS_SECTION, Source.INSTRUMENT, Source.MARKET)
# The code of the one series that market-wide nodes have. It exists on every day of the calendar.
_MARKET = ""


class _SharedValues(NamedTuple):
    """`values` is (stocks, days). Without `rows` it has one row, which applies to every stock."""

    days: np.ndarray
    values: np.ndarray
    rows: dict[str, int] | None = None


def _extend_days(days: np.ndarray, lookback: int) -> np.ndarray:
    return np.arange(max(days[0] - lookback, 0), days[-1] + 1) if lookback else days


def _split_days(days: np.ndarray, stock_count: int) -> list[slice]:
    """Return slices of `days` that each cover a bounded number of calendar days."""
    chunks = (days - days[0]) // max(_CELLS_PER_CROSS_SECTION // stock_count, 1)
    starts = np.flatnonzero(np.diff(chunks, prepend=-1)).tolist()
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], len(days)], strict=True)]


class Evaluator:
    """Evaluates graphs for `codes` on `days`, which are increasing indices within the calendar.

    `pool` gives the members of cross-sections; by default they are `codes`.
    """

    def __init__(self, reader: QlibDataReader, codes: list[str], days: np.ndarray, pool: Pool | None) -> None:
        self._reader, self._codes, self._days = reader, codes, days
        self._pool = {code: [(0, len(reader.days) - 1)] for code in codes} if pool is None else pool
        self._fields = FieldReader(reader, int(days[-1]) + 1)
        self._programs: dict[tuple[tuple[Node, ...], bool], Program | None] = {}
        self._shared: dict[Node, _SharedValues] = {}
        self.cache_key = uuid.uuid4().hex

    def run(self, roots: Sequence[Node], consume: Consumer) -> None:
        """Pass every block to `consume`, from several threads."""
        free_cache_bytes = _FIELD_CACHE_BYTES
        for indices, chunks in self._plan_passes(roots):
            # Only cross-sections read a field more than once.
            if roots[indices[0]].has_cross_section and free_cache_bytes:
                self._fields.free_cache_bytes, free_cache_bytes = free_cache_bytes, 0
            for chunk in chunks:
                store = partial(consume, np.array(indices), chunk)
                self._run_pass(tuple(roots[index] for index in indices), self._codes, self._days[chunk], store)
                self._shared = {node: shared for node, shared in self._shared.items() if shared.rows is None}

    @cached_property
    def _membership(self) -> tuple[np.ndarray, np.ndarray]:
        """The pool's codes in order, and whether each is a member, as (days, codes)."""
        codes = sorted(self._pool) or self._codes[:1]
        return np.array(codes), build_membership_mask(self._pool, codes, 0, self._days[-1] + 1).T

    def _plan_passes(self, roots: Sequence[Node]) -> Iterator[tuple[list[int], list[slice]]]:
        """Group the roots and split the days so that few cross-sections are in memory at once."""
        days, groups = self._days, [[index for index, root in enumerate(roots) if not root.has_cross_section]]
        in_group: set[Node] = set()
        for index, root in enumerate(roots):
            if nodes := list_cross_sections(root):
                if not in_group or len(in_group.union(nodes)) > _CROSS_SECTIONS_PER_PASS:
                    groups.append([])
                    in_group.clear()
                groups[-1].append(index)
                in_group.update(nodes)
        if groups[0]:
            yield groups[0], [slice(0, len(days))]
        for group in groups[1:]:
            lookback = max(self._find_shared_leaves(tuple(roots[index] for index in group)).values())
            stock_count = 1 if lookback >= UNBOUNDED - 1 else max(len(self._codes), len(self._pool))
            yield group, _split_days(days, stock_count)

    def get_program(self, roots: tuple[Node, ...], is_traded: bool) -> Program | None:
        """Return the program for those of `roots` that run on traded days, or for the others."""
        if (roots, is_traded) not in self._programs:
            selected = {
                row: root.inputs[0] if is_traded else root
                for row, root in enumerate(roots)
                if (root.operation is Source.TRADED) == is_traded
            }
            self._programs[roots, is_traded] = compile_program(selected) if selected else None
        return self._programs[roots, is_traded]

    def read_field(self, codes: list[str], name: str) -> FieldBlock:
        if codes == [_MARKET]:
            return FieldBlock.from_files([bytes(4 * len(self._reader.days) + 4)])
        return self._fields.read_block(codes, name)

    def _find_shared_leaves(self, roots: tuple[Node, ...], lookback: int = 0) -> dict[Node, int]:
        """Return the inputs that a block cannot compute from its own stocks, with their lookback in calendar days."""
        found: dict[Node, int] = {}
        for is_traded in (False, True):
            program = self.get_program(roots, is_traded)
            for leaf, days in program.leaves.items() if program else ():
                total = UNBOUNDED if is_traded and days else lookback + days
                if leaf.operation is Source.TRADED:
                    inner = self._find_shared_leaves((leaf,), total)
                elif leaf.operation is Source.QLIB_OPERATOR:
                    inner = self._find_shared_leaves(leaf.inputs, UNBOUNDED)
                else:
                    inner = {leaf: total} if leaf.operation in _SHARED_SOURCES else {}
                found |= {node: max(value, found.get(node, 0)) for node, value in inner.items()}
        return found

    def _run_pass(
        self, roots: tuple[Node, ...], codes: list[str], days: np.ndarray, store: Callable[[slice, np.ndarray], None]
    ) -> None:
        shared = {}
        for leaf, lookback in self._find_shared_leaves(roots).items():
            needed_days = _extend_days(days, lookback)
            if leaf not in self._shared or not np.isin(needed_days, self._shared[leaf].days).all():
                self._shared[leaf] = self._evaluate_shared(leaf, needed_days)
            shared[leaf] = self._shared[leaf]
        size = min(max(_VALUES_PER_BLOCK // (len(roots) * len(days)), 1), _MAX_STOCKS_PER_BLOCK)

        def evaluate_block(first: int) -> None:
            stocks = slice(first, first + size)
            with np.errstate(all="ignore"):
                store(stocks, _Block(self, codes[stocks], shared).evaluate(roots, days))

        list(thread_map(evaluate_block, range(0, len(codes), size)))

    def _evaluate_by_day(self, roots: tuple[Node, ...], codes: list[str], days: np.ndarray) -> np.ndarray:
        """Return shape (roots, days, codes)."""
        result = np.empty((len(roots), len(days), len(codes)))
        self._run_pass(roots, codes, days, lambda stocks, values: np.copyto(result[:, :, stocks], values.mT))
        return result

    def _evaluate_shared(self, node: Node, days: np.ndarray) -> _SharedValues:
        if node.operation is not Source.CROSS_SECTION:
            code = str(node.detail or _MARKET)
            if code != _MARKET and not self._reader.has_field("close", [code]):
                raise InputError(
                    f"The data in {self._reader.root} has no instrument {code!r}, which an expression names. "
                    f"Its indices are: {', '.join(self._reader.list_benchmarks()) or 'none'}."
                )
            return _SharedValues(days, self._evaluate_by_day(node.inputs, [code], days)[0].T)
        pool_codes, is_member = self._membership
        # A cross-section without members is computed on one stock that is not a member, and is NaN.
        stocks = np.flatnonzero(is_member[days].any(axis=0)).tolist() or [0]
        codes, parts = pool_codes[stocks].tolist(), []
        for chunk in _split_days(days, len(codes)):
            parts += self._apply_cross_section(node, codes, days[chunk], is_member[days[chunk]].take(stocks, axis=1))
        rows = None if parts[0].shape[1] < len(codes) else {code: row for row, code in enumerate(codes)}
        return _SharedValues(days, np.concatenate(parts).T, rows)

    def _apply_cross_section(
        self, node: Node, codes: list[str], days: np.ndarray, is_member: np.ndarray
    ) -> list[np.ndarray]:
        """Return a cross-sectional node's values as consecutive (days, codes) arrays."""
        inputs = self._evaluate_by_day(node.inputs, codes, days)
        size = max(_CELLS_PER_TASK // len(codes), 1)

        def apply_function(first: int) -> np.ndarray:
            rows = slice(first, first + size)
            with np.errstate(all="ignore"):
                return cast(Any, node.detail)(*np.where(is_member[rows], inputs[:, rows], np.nan))

        return list(thread_map(apply_function, range(0, len(days), size)))


@dataclass(frozen=True)
class _Block:
    """Some stocks, and the fields read for them so far. A stock exists on the days that its `close` file covers."""

    evaluator: Evaluator
    codes: list[str]
    shared: dict[Node, _SharedValues]
    fields: dict[str, FieldBlock] = field(default_factory=dict)

    def evaluate(self, roots: tuple[Node, ...], days: np.ndarray) -> np.ndarray:
        """Return shape (roots, codes, days)."""
        outputs = np.empty((len(roots), len(self.codes), len(days)))
        for is_traded in (False, True):
            if program := self.evaluator.get_program(roots, is_traded):
                is_active = self._find_active_days(int(days[0]), int(days[-1]) + 1, program.lookback, is_traded)
                start = int(days[-1]) + 1 - is_active.shape[1]
                program.run(self._load_inputs(program, days, start), is_active, days - start, outputs)
        return outputs

    def _read_field(self, name: str) -> FieldBlock:
        if name not in self.fields:
            self.fields[name] = self.evaluator.read_field(self.codes, name)
        return self.fields[name]

    def _find_active_days(self, start: int, stop: int, lookback: int, is_traded: bool) -> np.ndarray:
        """Return (codes, days) up to `stop`, from early enough that each stock has `lookback` days before `start`."""
        close = self._read_field("close")
        if not is_traded:
            return close.build_extent_mask(max(start - lookback, 0), stop)
        first = close.find_lookback_start(start, lookback)
        return np.isfinite(close.copy_to(np.empty((len(self.codes), stop - first)), first))

    def _load_inputs(self, program: Program, days: np.ndarray, start: int) -> np.ndarray:
        """Return shape (leaves, codes, days from `start`)."""
        stop = int(days[-1]) + 1
        inputs = np.empty((len(program.leaves), len(self.codes), stop - start))
        traded = {index: leaf for index, leaf in enumerate(program.leaves) if leaf.operation is Source.TRADED}
        if traded:
            first = max(int(days[0]) - max(program.leaves[leaf] for leaf in traded.values()), start)
            inputs[list(traded), :, first - start :] = self.evaluate(tuple(traded.values()), np.arange(first, stop))
        for out, leaf in zip(inputs, program.leaves, strict=True):
            if leaf.operation is Source.FIELD:
                self._read_field(str(leaf.detail)).copy_to(out, start)
            elif leaf.operation is Source.QLIB_OPERATOR:
                self._evaluate_in_qlib(leaf, start, out)
            elif leaf.operation in _SHARED_SOURCES:
                self._copy_shared(self.shared[leaf], start, out)
        return inputs

    def _evaluate_in_qlib(self, node: Node, start: int, out: np.ndarray) -> None:
        stop = start + out.shape[1]

        @lru_cache(maxsize=1)
        def load_operands(code: str) -> tuple[range, np.ndarray]:
            block = _Block(self.evaluator, [code], self.shared)
            (first,), (end,) = block._read_field("close").get_extents()
            return range(first, min(end, stop)), block.evaluate(node.inputs, np.arange(stop))[:, 0]

        for row, code in zip(out, self.codes, strict=True):
            row[:] = cast(Any, node.detail).evaluate(code, start, load_operands, f"{self.evaluator.cache_key}_{stop}")

    def _copy_shared(self, shared: _SharedValues, start: int, out: np.ndarray) -> None:
        columns = slice(*np.searchsorted(shared.days, [start, start + out.shape[1]]))
        rows = np.array([0 if shared.rows is None else shared.rows.get(code, -1) for code in self.codes])
        rows = rows.clip(0) if self.codes == [_MARKET] else rows
        out[:] = np.nan
        out[:, shared.days[columns] - start] = shared.values[rows, columns]
        out[rows < 0] = np.nan
