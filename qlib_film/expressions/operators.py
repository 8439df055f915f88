"""The operators by name. A function's parameter names say what each argument is; see `parser._convert_argument`."""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from qlib_film.expressions import cross_section, windows
from qlib_film.expressions.graph import Node, Source, compute_sqrt, is_equal, make_constant, make_node, select
from qlib_film.expressions.kernels import Opcode

CATEGORY_FIELD = "industry"


class ResultType(Enum):
    """Qlib's results have NumPy's types. Fields are float32, and so is arithmetic on them."""

    ARITHMETIC = auto()  # the operands' type, rounded to it
    SELECTION = auto()  # the operands' type, and exact in it
    BOOLEAN = auto()
    FLOAT64 = auto()
    CROSS_SECTION = auto()  # float64, from a function of (days, stocks) arrays


class Operator(NamedTuple):
    function: Callable[..., Any]
    result_type: ResultType


def _compute_maximum(x: Node, y: Node) -> Node:
    return make_node(Opcode.MAXIMUM, x, y)


def _compute_power(x: Node, y: Node) -> Node:
    if y is make_constant(2):
        return x * x
    return compute_sqrt(x) if y is make_constant(0.5) else make_node(Opcode.POWER, x, y)


def _compute_sign(x: Node) -> Node:
    return select(is_equal(x, x), (x > 0) - (x < 0))


def _is_true(x: Node) -> Node:
    return abs(x) > 0


_OPERATORS_BY_TYPE: dict[ResultType, dict[str, Callable[..., Any]]] = {
    ResultType.ARITHMETIC: {
        "Add": lambda x, y: x + y,
        "Sub": lambda x, y: x - y,
        "Mul": lambda x, y: x * y,
        "Div": lambda x, y: x / y,
        "Power": _compute_power,
        "SignedPower": lambda x, y: _compute_sign(x) * _compute_power(abs(x), y),
        "Sqrt": compute_sqrt,
        "Log": lambda x: make_node(Opcode.LOG, x),
        "Exp": lambda x: _compute_power(make_constant(math.e), x),
        "Delta": lambda x, lag: x - windows.shift(x, lag),
    },
    ResultType.SELECTION: {
        "Neg": lambda x: -x,
        "Abs": lambda x: abs(x),
        "Sign": _compute_sign,
        "Greater": _compute_maximum,
        "Less": lambda x, y: -_compute_maximum(-x, -y),
        "If": lambda condition, x, y: select(condition, x, y),
        "FillNa": lambda x, y: select(abs(x) < math.inf, x, y),
        "Ref": windows.shift,
        "ValueWhen": windows.take_value_when,
    },
    ResultType.BOOLEAN: {
        "Gt": lambda x, y: x > y,
        "Ge": lambda x, y: (x > y) + is_equal(x, y),
        "Lt": lambda x, y: x < y,
        "Le": lambda x, y: (x < y) + is_equal(x, y),
        "Eq": lambda x, y: is_equal(x, y),
        "Ne": lambda x, y: is_equal(is_equal(x, y), 0),
        "And": lambda x, y: _is_true(x) * _is_true(y),
        "Or": lambda x, y: _compute_maximum(_is_true(x), _is_true(y)),
        "Not": lambda x: is_equal(_is_true(x), 0),
    },
    ResultType.FLOAT64: {
        "Count": windows.compute_count,
        "Sum": windows.compute_sum,
        "Mean": windows.compute_mean,
        "Var": windows.compute_variance,
        "Std": windows.compute_std,
        "Skew": windows.compute_skewness,
        "Kurt": windows.compute_kurtosis,
        "Mad": windows.compute_mean_deviation,
        "Max": windows.compute_max,
        "Min": windows.compute_min,
        "IdxMax": windows.compute_argmax,
        "IdxMin": lambda x, window: windows.compute_argmax(-x, window),
        "Rank": windows.compute_rank,
        "Quantile": windows.compute_quantile,
        "Med": lambda x, window: windows.compute_quantile(x, window, 0.5),
        "Slope": windows.compute_slope,
        "Rsquare": windows.compute_r_squared,
        "Resi": windows.compute_trend_residual,
        "WMA": windows.compute_wma,
        "EMA": windows.compute_ema,
        "Cov": windows.compute_covariance,
        "Corr": windows.compute_correlation,
        "DecayLinear": windows.compute_linear_decay,
        "EWMean": windows.compute_weighted_mean,
        "EWCov": windows.compute_weighted_covariance,
        "EWStd": lambda x, window, halflife: compute_sqrt(windows.compute_weighted_covariance(x, x, window, halflife)),
        "Beta": windows.compute_beta,
        "DaysSince": windows.count_days_since,
        "FullMean": windows.compute_full_mean,
        "FullStd": windows.compute_full_std,
    },
}


def _make_cross_section(function: Callable[..., Any], *inputs: Node) -> Node:
    return make_node(Source.CROSS_SECTION, *inputs, detail=function)


def is_category(node: Node) -> bool:
    """Return whether `node` is the industry field, whose numbers are labels and have no order."""
    source = node.inputs[0] if node.operation is Source.TRADED else node
    return source.operation is Source.FIELD and source.detail == CATEGORY_FIELD


def _make_residual(y: Node, x: Node, *more: Node) -> Node:
    regressors = [node for node in (x, *more) if not is_category(node)]
    group = next((node for node in (x, *more) if is_category(node)), make_constant(0))
    return _make_cross_section(cross_section.compute_residual, group, y, *regressors)


_OPERATORS_BY_TYPE[ResultType.CROSS_SECTION] = {
    "CSRank": lambda x: _make_cross_section(cross_section.compute_rank, x),
    "CSZScore": lambda x: _make_cross_section(cross_section.compute_z_score, x),
    "CSScale": lambda x: _make_cross_section(cross_section.scale_to_unit_sum, x),
    "CSMean": lambda x: make_node(Source.MARKET, _make_cross_section(cross_section.compute_mean, x)),
    "CSResidual": _make_residual,
    "GroupRank": lambda x, group: _make_cross_section(cross_section.compute_rank, x, group),
    "GroupDemean": lambda x, group: _make_cross_section(cross_section.subtract_group_mean, x, group),
}

OPERATORS = {
    name: Operator(function, result_type)
    for result_type, functions in _OPERATORS_BY_TYPE.items()
    for name, function in functions.items()
}
