"""Turn an expression into a graph: resolve its names, check its arguments and track Qlib's data types."""

import difflib
import inspect
import math
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from qlib_film.data.tables import VALUATION_FIELDS
from qlib_film.expressions.graph import UNBOUNDED, Node, Source, list_cross_sections, make_constant, make_node
from qlib_film.expressions.kernels import Opcode
from qlib_film.expressions.libraries import NAMED_EXPRESSIONS
from qlib_film.expressions.operators import OPERATORS, ResultType
from qlib_film.expressions.syntax import Call, ExpressionError, parse_syntax

MAX_WINDOW, MAX_CROSS_SECTIONS = 10_000, 64

_SERIES_PARAMETERS = ("x", "y", "condition", "group", "more")
_DAY_PARAMETERS = ("window", "lag", "span")
_QLIB_KEYWORDS = {"feature": "x", "feature_left": "x", "feature_right": "y"}
_POINT_IN_TIME_OPERATORS = ("P", "PRef")
_SPECIAL_FORMS = {
    "Traded": lambda x: None,
    "Mask": lambda x, instrument: None,
    "ChangeInstrument": lambda instrument, x: None,
    "Feature": lambda name: None,
    "Rolling": lambda x, window, func: None,
}
_ROLLING_FUNCTIONS = {"median": "Med"} | {
    name.lower(): name for name in ("Mean", "Sum", "Std", "Var", "Skew", "Kurt", "Max", "Min", "Count")
}
_get_signature = cache(inspect.signature)


class Series(NamedTuple):
    """A node, and the type that Qlib's result would have: bool, np.float32 or np.float64."""

    node: Node
    dtype: type


def parse_expression(expression: str) -> Node:
    """Return the graph of an expression. One word that no library defines is the field of that name."""
    if not isinstance(expression, str):
        raise ExpressionError(f"Expected an expression as a string; got {expression!r}.")
    return _parse_expression(expression, tuple(_get_user_operators().items()))


def _get_user_operators() -> dict[str, type]:
    # No operator can be registered before Qlib is imported, and importing it takes seconds.
    if "qlib.data.ops" not in sys.modules:
        return {}
    from qlib_film.expressions.qlib_operators import get_user_operators

    return get_user_operators()


@lru_cache(maxsize=2048)
def _parse_expression(expression: str, user_operators: tuple[tuple[str, type], ...]) -> Node:
    word = expression.strip()
    text = f"${word}" if word.isidentifier() and word not in NAMED_EXPRESSIONS else expression
    node = _Builder(text, dict(user_operators)).build_root(is_traded=False).node
    if len(list_cross_sections(node)) > MAX_CROSS_SECTIONS:
        raise ExpressionError.at_offset(text, 0, f"it has more than {MAX_CROSS_SECTIONS} cross-sectional operators")
    return node


def _format_suggestion(name: str, known: Iterable[str]) -> str:
    by_lowercase = {item.lower(): item for item in known}
    nearest = difflib.get_close_matches(name.lower(), by_lowercase, n=1)
    return f" (the nearest is {by_lowercase[nearest[0]]})" if nearest else ""


def _build_field(name: str, is_traded: bool) -> Series:
    dtype = np.float64 if is_traded else np.float32
    values = Series(make_node(Source.FIELD, detail=name), dtype)
    if name not in VALUATION_FIELDS:
        return values
    # BaoStock's ratios include a report on its publication day, which may be after the close. Use the previous day's
    # ratio, moved by today's return.
    previous = _apply_operator("Ref", [values, 1], {}, is_traded)
    growth = _apply_operator("Add", [1, _build_field("change", is_traded)], {}, is_traded)
    return _apply_operator("Mul", [previous, growth], {}, is_traded)


def _convert_argument(parameter: str, value: Any) -> float:
    """Return the value of a numeric parameter, or raise ValueError."""
    if not isinstance(value, int | float):
        raise ValueError(f"expected a number for its {parameter}")
    if parameter in _DAY_PARAMETERS:
        if value < 0:
            raise ValueError(f"a {parameter} of {value} looks {-value} days ahead; expected 0 or more")
        if not value <= MAX_WINDOW or (parameter != "span" and value != int(value)):
            raise ValueError(f"its {parameter} is {value}; expected a whole number of days up to {MAX_WINDOW:,}")
        return value if parameter == "span" else int(value) or (UNBOUNDED if parameter == "window" else 0)
    if not (0 <= value <= 1 if parameter == "qscore" else value > 0):
        raise ValueError(f"its {parameter} is {value}; expected {'0 to 1' if parameter == 'qscore' else 'more than 0'}")
    return value


@dataclass(frozen=True)
class _Builder:
    """`is_traded` says that the subexpression lies inside `Traded`."""

    text: str
    user_operators: Mapping[str, type]

    def build_root(self, is_traded: bool) -> Series:
        tree = parse_syntax(self.text)
        if isinstance(tree, str):
            raise ExpressionError.at_offset(self.text, 0, "expected a series, not a quoted string")
        return _to_series(self._build(tree, is_traded))

    def _build(self, tree: Any, is_traded: bool) -> Any:
        """Return a Series, or the number or string that `tree` is."""
        if not isinstance(tree, Call):
            return tree
        # Descend the first arguments without recursion: a sum of many terms is a deep chain of them.
        chain = []
        while isinstance(tree, Call) and tree.arguments and self._is_plain_operator(tree.name):
            chain.append(tree)
            tree = tree.arguments[0]
        call = tree
        try:
            result = self._build_other(tree, is_traded) if isinstance(tree, Call) else tree
            for call in reversed(chain):
                others = [self._build(argument, is_traded) for argument in (call.arguments or [])[1:]]
                keywords = {name: self._build(value, is_traded) for name, value in call.keywords.items()}
                result = _apply_operator(call.name, [result, *others], keywords, is_traded)
        except ExpressionError:
            raise
        except ValueError as error:
            prefix = "" if call.arguments is None else f"{call.name}: "
            raise ExpressionError.at_offset(self.text, call.offset, f"{prefix}{error}") from None
        return result

    def _is_plain_operator(self, name: str) -> bool:
        return name in OPERATORS and name not in self.user_operators

    def _build_name(self, name: str, is_traded: bool) -> Any:
        if name.startswith("$$"):
            raise ValueError(f"{name} is a point-in-time field; write P({name}), or {name[1:]} for a daily field")
        if re.fullmatch(r"\$[^$]+", name):
            return _build_field(name[1:].lower(), is_traded)
        if name in NAMED_EXPRESSIONS:
            return _Builder(NAMED_EXPRESSIONS[name], {}).build_root(is_traded)
        if name == "NaN":
            return math.nan
        raise ValueError(f"unknown name {name!r}{_format_suggestion(name, NAMED_EXPRESSIONS)}; a field starts with $")

    def _build_other(self, call: Call, is_traded: bool) -> Any:
        name = call.name
        if call.arguments is None:
            return self._build_name(name, is_traded)
        if name in self.user_operators or name in _POINT_IN_TIME_OPERATORS:
            return self._build_qlib_call(call, is_traded)
        if name in OPERATORS:
            keywords = {key: self._build(value, is_traded) for key, value in call.keywords.items()}
            return _apply_operator(name, [], keywords, is_traded)
        if name not in _SPECIAL_FORMS:
            known = [*OPERATORS, *_SPECIAL_FORMS, *self.user_operators]
            raise ValueError(f"no such daily operator{_format_suggestion(name, known)}")
        arguments = _bind_arguments(_SPECIAL_FORMS[name], call.arguments, call.keywords)
        if name == "Rolling":
            if arguments["func"] not in _ROLLING_FUNCTIONS:
                raise ValueError(f"expected one of {', '.join(_ROLLING_FUNCTIONS)} in quotes for its func")
            operator_name = _ROLLING_FUNCTIONS[arguments["func"]]
            return self._build(Call(operator_name, call.offset, [arguments["x"], arguments["window"]]), is_traded)
        if name == "Traded":
            operand = _to_series(self._build(arguments["x"], is_traded=True))
            return operand if is_traded else operand._replace(node=make_node(Source.TRADED, operand.node))
        word = arguments["name" if name == "Feature" else "instrument"]
        if not isinstance(word, str) or not re.fullmatch(r"\w[\w.\-\u3001\uff1a\uff08\uff09]*", word):
            raise ValueError("expected a quoted name" if name == "Feature" else "expected a code such as 'SH000300'")
        if name == "Feature":
            return _build_field(word.lower(), is_traded)
        operand = _to_series(self._build(arguments["x"], is_traded=False))
        series = make_node(Source.INSTRUMENT, operand.node, detail=word.upper())
        return operand._replace(node=make_node(Source.MARKET, series))

    def _build_qlib_call(self, call: Call, is_traded: bool) -> Series:
        from qlib_film.expressions.qlib_operators import QlibCall

        inputs: list[Series] = []

        def add_input(tree: Call) -> int:
            inputs.append(_to_series(self._build(tree, is_traded)))
            return len(inputs) - 1

        is_point_in_time = call.name not in self.user_operators
        qlib_call = QlibCall.from_syntax(call, None if is_point_in_time else add_input, inputs)
        nodes = [_leave_traded(series.node, is_traded) for series in inputs]
        return Series(make_node(Source.QLIB_OPERATOR, *nodes, detail=qlib_call), np.float64)


def _to_series(value: Any) -> Series:
    if isinstance(value, str):
        raise ValueError(f"expected a series or a number, not the string {value!r}")
    return value if isinstance(value, Series) else Series(make_constant(value), np.float64)


def _leave_traded(node: Node, is_traded: bool) -> Node:
    """Return `node` on the calendar, for an operator that does not run on traded days."""
    return make_node(Source.TRADED, node) if is_traded else node


def _bind_arguments(function: Any, arguments: list[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    signature = _get_signature(function)
    names = _QLIB_KEYWORDS | {"N": next((name for name in _DAY_PARAMETERS if name in signature.parameters), "N")}
    try:
        return signature.bind(*arguments, **{names.get(key, key): value for key, value in keywords.items()}).arguments
    except TypeError as error:
        raise ValueError(f"{error}; expected ({', '.join(signature.parameters)})") from None


def _apply_operator(name: str, arguments: list[Any], keywords: dict[str, Any], is_traded: bool) -> Series:
    bound = _bind_arguments(OPERATORS[name].function, arguments, keywords)
    if name == "Mean" and isinstance(bound["window"], float) and 0 < bound["window"] < 1:
        return _apply_operator("EMA", list(bound.values()), {}, is_traded)
    pairs = [(key, item) for key, value in bound.items() for item in (value if key == "more" else [value])]
    operands = [value for key, value in pairs if key in ("x", "y")]
    dtypes = {value.dtype for value in operands if isinstance(value, Series)}
    dtype: type = np.float32 if dtypes - {bool} == {np.float32} else np.float64
    # NumPy keeps booleans in these operators, so the sum of two conditions is their disjunction.
    if all(isinstance(value, Series) for value in operands) and dtypes == {bool}:
        name = {"Add": "Or", "Mul": "And"}.get(name, name)
        dtype = bool if name in ("Greater", "Less", "If", "Abs") else dtype

    function, result_type = OPERATORS[name]
    series = [value.node for _, value in pairs if isinstance(value, Series)]
    is_cross_section = result_type is ResultType.CROSS_SECTION
    is_market_wide = not (is_traded or is_cross_section) and {node.operation for node in series} == {Source.MARKET}
    converted: list[Node | float] = []
    for key, value in pairs:
        if key not in _SERIES_PARAMETERS:
            converted.append(_convert_argument(key, value))
        elif isinstance(value, Series):
            node = value.node.inputs[0] if is_market_wide else value.node
            converted.append(_leave_traded(node, is_traded and is_cross_section))
        else:
            with np.errstate(over="ignore"):
                converted.append(_to_series(float(np.float32(value)) if _is_weak(value, dtype) else value).node)
    node = function(*converted)
    if result_type is ResultType.ARITHMETIC and dtype is np.float32:
        node = make_node(Opcode.ROUND_TO_FLOAT32, node)
    if result_type not in (ResultType.ARITHMETIC, ResultType.SELECTION):
        dtype = bool if result_type is ResultType.BOOLEAN else np.float64
    return Series(make_node(Source.MARKET, node) if is_market_wide else node, dtype)


def _is_weak(value: Any, dtype: type) -> bool:
    """Return whether NumPy would round the constant `value` to float32, the type of the other operand."""
    return dtype is np.float32 and not isinstance(value, str)
