"""Operators that run in Qlib: those that users registered, and its point-in-time operators."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from qlib.data import ops, pit
from qlib.data.base import Expression, PFeature

from qlib_film.errors import InputError
from qlib_film.expressions.syntax import Call
from qlib_film.qlib_adapter import get_registered_operators

OperandLoader = Callable[[str], tuple[range, np.ndarray]]
"""Returns a code's days, and its operands as (inputs, days from 0)."""

# Qlib's expression cache is not thread-safe.
_QLIB_LOCK = threading.RLock()


def get_user_operators() -> dict[str, type]:
    stock_operators = {*ops.OpsList, pit.P, pit.PRef}
    return {name: cls for name, cls in get_registered_operators().items() if cls not in stock_operators}


class _EngineSeries(Expression):
    """An argument that the engine evaluates, for whichever instrument the operator asks. Qlib caches it by `name`."""

    def __init__(self, name: str, load: OperandLoader | None, index: int, dtype: type) -> None:
        self._name, self._load, self._index, self._dtype = name, load, index, dtype

    def __str__(self) -> str:
        return f"{self._name}_{self._index}"

    def _load_internal(self, instrument: str, start_index: int, end_index: int, *args: Any) -> pd.Series:
        assert self._load is not None
        days, operands = self._load(instrument)
        series = pd.Series(operands[self._index, days.start : days.stop], days)
        return series.loc[start_index:end_index].astype(self._dtype)

    def get_longest_back_rolling(self) -> int:
        return 0

    def get_extended_window_size(self) -> tuple[int, int]:
        return 0, 0


def _build_point_in_time(tree: Any) -> Any:
    if not isinstance(tree, Call):
        return tree
    if tree.arguments is None:
        if not tree.name.startswith("$$"):
            raise ValueError(f"expected a point-in-time field such as $$roewa_q, not {tree.name}")
        return PFeature(tree.name[2:])
    keywords = {name: _build_point_in_time(value) for name, value in tree.keywords.items()}
    return _check_causal(getattr(ops.Operators, tree.name)(*map(_build_point_in_time, tree.arguments), **keywords))


def _check_causal(expression: Expression) -> Expression:
    window = expression.N if isinstance(expression, ops.Rolling | ops.PairRolling) else 0
    if (days_ahead := max(-window, expression.get_extended_window_size()[1])) > 0:
        raise ValueError(f"it looks {days_ahead} days ahead")
    return expression


@dataclass(eq=False)
class QlibCall:
    """`build` makes Qlib's expression from its series arguments, whose types are `dtypes`."""

    name: str
    build: Callable[[Sequence[Expression]], Expression]
    dtypes: list[type]
    is_point_in_time: bool
    is_verified: bool = False

    @classmethod
    def from_syntax(cls, call: Call, add_input: Callable[[Call], int] | None, inputs: Sequence[Any]) -> "QlibCall":
        """`add_input` appends a series argument to `inputs`. Without it the whole call is point-in-time."""
        items = [*enumerate(call.arguments or ()), *call.keywords.items()]
        indices = {key: add_input(tree) for key, tree in items if add_input and isinstance(tree, Call)}

        def build(series: Sequence[Expression]) -> Expression:
            if add_input is None:
                return _build_point_in_time(call)
            values = {key: series[indices[key]] if key in indices else tree for key, tree in items}
            arguments = [values.pop(index) for index in range(len(call.arguments or ()))]
            return _check_causal(getattr(ops.Operators, call.name)(*arguments, **values))  # type: ignore[arg-type]

        result = cls(call.name, build, [series.dtype for series in inputs], add_input is None)
        try:
            result._build_expression("", None)
        except (TypeError, AttributeError, RecursionError) as error:
            raise ValueError(str(error)) from None
        return result

    def _build_expression(self, cache_key: str, load: OperandLoader | None) -> Expression:
        return self.build([_EngineSeries(cache_key, load, index, dtype) for index, dtype in enumerate(self.dtypes)])

    def _load(self, expression: Expression, code: str, days: range) -> np.ndarray:
        try:
            return expression.load(code, days[0], days[-1], "day").reindex(days).to_numpy(np.float64)
        except Exception as error:
            raise InputError(f"Operator {self.name} failed on {code}: {type(error).__name__}: {error}") from error

    def evaluate(self, code: str, start: int, load: OperandLoader, cache_key: str) -> np.ndarray:
        """Return the values from day `start`. `cache_key` is equal only among calls whose `load` gives equal values."""
        days, operands = load(code)
        result = np.full(operands.shape[1], np.nan)
        # A point-in-time operator evaluates each day separately, and so needs no earlier day.
        if not (days := range(max(days.start, start), days.stop) if self.is_point_in_time else days):
            return result[start:]
        expression = self._build_expression(f"{cache_key}_{id(self)}", load)
        with _QLIB_LOCK:
            result[days.start : days.stop] = self._load(expression, code, days)
            # An operator declares its own reach, so test it once: deleting later days must change no value.
            if not self.is_verified and len(days) > 100 and np.isfinite(result).any():
                prefix = days[: len(days) * 2 // 3]
                truncated = self._load(expression, code, prefix)
                if not np.allclose(truncated, result[prefix.start : prefix.stop], equal_nan=True):
                    raise InputError(f"Operator {self.name} looks ahead: its values for {code} depend on later days.")
                self.is_verified = True
        return result[start:]
