"""Time-series operators, as formulas over the graph's primitives.

A window total is built by joining two shorter windows, in O(log window) vectorised passes that windows of different
lengths share. As in pandas, an infinity is missing, and a statistic uses the values that its window holds.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

from qlib_film.expressions.graph import (
    UNBOUNDED,
    Node,
    compute_sqrt,
    fill_missing,
    is_equal,
    is_finite,
    make_constant,
    make_node,
    select,
)
from qlib_film.expressions.kernels import Opcode

T = TypeVar("T")

# Qlib voids a correlation or an R squared where a standard deviation is at most this.
_CONSTANT_STD = 2e-5
# pandas voids skewness and kurtosis where the variance is at most this.
_CONSTANT_VARIANCE = 1e-14
_NEGLIGIBLE_WEIGHT = 1e-30


def _fold(one_day: T, window: int, join: Callable[[T, T, int], T]) -> T:
    """Return a window's state. `join(recent, older, lag)` appends the window that ends `lag` days earlier."""
    states = {1: one_day}

    def build_state(length: int) -> T:
        if length not in states:
            # Splitting off five days lets the usual windows (5, 10, 20, 30, 60) share most passes.
            recent = length // 2 if length % 2 == 0 else 5 if length % 5 == 0 and length > 5 else 1
            states[length] = join(build_state(recent), build_state(length - recent), recent)
        return states[length]

    return build_state(window)


def _shift_add(recent: Node, older: Node, lag: int, weight: float = 1.0) -> Node:
    return make_node(Opcode.SHIFT_ADD, older, recent, lag=lag, value=weight)


@lru_cache(maxsize=256)
def _sum_raw(x: Node, window: int, decay: float = 1.0) -> Node:
    """Return the window's sum of x * decay ** age. NaN propagates."""

    def join(recent: Node, older: Node, lag: int) -> Node:
        return _shift_add(recent, older, lag, decay**lag) if decay**lag > _NEGLIGIBLE_WEIGHT else recent

    return _fold(x, window, join)


def _sum_known(x: Node, window: int, decay: float = 1.0) -> Node:
    return _sum_raw(fill_missing(x, 0), window, decay)


def _count_known(x: Node, window: int, decay: float = 1.0) -> Node:
    return _sum_raw(is_finite(x), window, decay)


def _count_days(window: int) -> Node:
    """Return the window's length, which is shorter in the stock's first days."""
    return _sum_raw(make_constant(1), window)


@lru_cache(maxsize=16)
def _sum_by_age(x: Node, window: int) -> tuple[Node, Node, Node]:
    """Return the window's sums of x, x * age and x * age ** 2."""

    def join(recent: tuple[Node, Node, Node], older: tuple[Node, Node, Node], lag: int) -> tuple[Node, Node, Node]:
        first = _shift_add(_shift_add(recent[1], older[1], lag), older[0], lag, lag)
        second = _shift_add(_shift_add(recent[2], older[2], lag), older[1], lag, 2 * lag)
        return _shift_add(recent[0], older[0], lag), first, _shift_add(second, older[0], lag, lag * lag)

    return _fold((x, make_constant(0), make_constant(0)), window, join)


def _max_raw(x: Node, window: int, offset_per_day: float = 0.0) -> Node:
    def join(recent: Node, older: Node, lag: int) -> Node:
        return make_node(Opcode.SHIFT_MAX, older, recent, lag=lag, value=offset_per_day * lag)

    return _fold(x, window, join)


def _compute_comoment(x: Node, y: Node, window: int, decay: float = 1.0) -> Node:
    """Return count * sum(x * y) - sum(x) * sum(y). The two series must be missing on the same days."""
    count, known_x, known_y = _count_known(x, window, decay), fill_missing(x, 0), fill_missing(y, 0)
    sums = (_sum_raw(series, window, decay) for series in (known_x * known_y, known_x, known_y))
    return make_node(Opcode.COMOMENT, count, *sums)


def _align_missing(x: Node, y: Node) -> tuple[Node, Node]:
    both_known = is_finite(x) * is_finite(y)
    return select(both_known, x), select(both_known, y)


def _is_constant(x: Node, window: int) -> Node:
    return compute_variance(x, window) < _CONSTANT_STD**2


def _take(x: Node, age: Node, window: int) -> Node:
    return make_node(Opcode.TAKE, x, age, lag=window - 1)


def shift(x: Node, lag: int) -> Node:
    """Return x of `lag` days before; for 0, as in Qlib, that of the stock's first day."""
    return make_node(Opcode.SHIFT, x, lag=lag) if lag else _take(x, _count_days(UNBOUNDED) - 1, UNBOUNDED)


def compute_count(x: Node, window: int) -> Node:
    return _sum_raw(is_equal(x, x), window)


def compute_sum(x: Node, window: int) -> Node:
    return select(_count_known(x, window), _sum_known(x, window))


def compute_mean(x: Node, window: int) -> Node:
    return _sum_known(x, window) / _count_known(x, window)


def compute_variance(x: Node, window: int) -> Node:
    count = _count_known(x, window)
    return _compute_comoment(x, x, window) / (count * (count - 1))


def compute_std(x: Node, window: int) -> Node:
    return compute_sqrt(compute_variance(x, window))


def compute_covariance(x: Node, y: Node, window: int) -> Node:
    x, y = _align_missing(x, y)
    count = _count_known(x, window)
    return _compute_comoment(x, y, window) / (count * (count - 1))


def compute_correlation(x: Node, y: Node, window: int) -> Node:
    is_void = _is_constant(x, window) + _is_constant(y, window)
    x, y = _align_missing(x, y)
    scale = compute_sqrt(_compute_comoment(x, x, window) * _compute_comoment(y, y, window))
    return select(is_void, math.nan, fill_missing(_compute_comoment(x, y, window) / scale, math.nan))


def compute_max(x: Node, window: int) -> Node:
    return fill_missing(_max_raw(fill_missing(x, -math.inf), window), math.nan)


def compute_min(x: Node, window: int) -> Node:
    return -compute_max(-x, window)


def compute_argmax(x: Node, window: int) -> Node:
    """Return the first maximum's index in the window, from 1. As in Qlib, a missing value counts as the maximum."""

    def join(recent: tuple[Node, Node], older: tuple[Node, Node], lag: int) -> tuple[Node, Node]:
        maximum = make_node(Opcode.SHIFT_MAX, older[0], recent[0], lag=lag)
        is_older = is_equal(shift(older[0], lag), maximum)
        return maximum, select(is_older, _shift_add(make_constant(lag), older[1], lag), recent[1])

    _, age = _fold((fill_missing(x, math.inf), make_constant(0)), window, join)
    return select(_count_known(x, window), _count_days(window) - age)


def compute_rank(x: Node, window: int) -> Node:
    known = fill_missing(x, math.nan)
    rank = make_node(Opcode.RANK_SUM, known, known, lag=window - 1) + 0.5
    return select(is_finite(x), rank / _count_known(x, window))


def compute_quantile(x: Node, window: int, qscore: float) -> Node:
    return make_node(Opcode.QUANTILE, fill_missing(x, math.inf), lag=window - 1, value=qscore)


def _compute_central_moment(x: Node, window: int, power: int) -> Node:
    total = make_node(
        Opcode.DEVIATION_SUM, fill_missing(x, math.nan), compute_mean(x, window), lag=window - 1, value=power
    )
    return total / _count_known(x, window)


def compute_mean_deviation(x: Node, window: int) -> Node:
    return _compute_central_moment(x, window, 1)


def _guard_shape_statistic(statistic: Node, x: Node, window: int, min_count: int) -> Node:
    is_varying = _compute_central_moment(x, window, 2) > _CONSTANT_VARIANCE
    return select(is_varying * (_count_known(x, window) > min_count - 1), statistic)


def compute_skewness(x: Node, window: int) -> Node:
    if window < 3:
        raise ValueError(f"the window is {window}; expected at least 3")
    count, variance = _count_known(x, window), _compute_central_moment(x, window, 2)
    biased = _compute_central_moment(x, window, 3) / (variance * compute_sqrt(variance))
    return _guard_shape_statistic(biased * compute_sqrt(count * (count - 1)) / (count - 2), x, window, 3)


def compute_kurtosis(x: Node, window: int) -> Node:
    if window < 4:
        raise ValueError(f"the window is {window}; expected at least 4")
    count, variance = _count_known(x, window), _compute_central_moment(x, window, 2)
    biased = _compute_central_moment(x, window, 4) / (variance * variance)
    excess = (biased * (count + 1) - (count - 1) * 3) * (count - 1) / ((count - 2) * (count - 3))
    return _guard_shape_statistic(excess, x, window, 4)


def _regress_on_time(x: Node, window: int) -> tuple[Node, Node, Node]:
    """Return the co-moment of x with time, that of time with itself, and the known values' sum of ages."""
    count, age_sum, squared_age_sum = _sum_by_age(is_finite(x), window)
    total, product_sum, _ = _sum_by_age(fill_missing(x, 0), window)
    time_comoment = make_node(Opcode.COMOMENT, count, squared_age_sum, age_sum, age_sum)
    return make_node(Opcode.COMOMENT, age_sum, total, count, product_sum), time_comoment, age_sum


def compute_slope(x: Node, window: int) -> Node:
    comoment, time_comoment, _ = _regress_on_time(x, window)
    return comoment / time_comoment


def compute_r_squared(x: Node, window: int) -> Node:
    r_squared = compute_slope(x, window) * _regress_on_time(x, window)[0] / _compute_comoment(x, x, window)
    return select(_is_constant(x, window), math.nan, r_squared) if window < UNBOUNDED else r_squared


def compute_trend_residual(x: Node, window: int) -> Node:
    age_sum = _regress_on_time(x, window)[2]
    fitted = (_sum_known(x, window) + compute_slope(x, window) * age_sum) / _count_known(x, window)
    return fill_missing(x, math.nan) - fitted


def _sum_linearly_weighted(x: Node, window: int) -> Node:
    """Return the window's sum with weight 1 on its oldest day, 2 on the next, and so on."""
    total, product_sum, _ = _sum_by_age(x, window)
    return total * _count_days(window) - product_sum


def compute_wma(x: Node, window: int) -> Node:
    """Return Qlib's WMA, which divides the weighted mean by the count of known values once more."""
    day_count = _count_days(window)
    weight_sum = day_count * (day_count + 1) / 2
    return _sum_linearly_weighted(fill_missing(x, 0), window) / (weight_sum * _count_known(x, window))


def compute_linear_decay(x: Node, window: int) -> Node:
    mean = _sum_linearly_weighted(fill_missing(x, 0), window) / _sum_linearly_weighted(is_finite(x), window)
    return select(_count_known(x, window), mean)


def count_days_since(condition: Node, window: int) -> Node:
    """Return the age of the window's last day on which `condition` held."""
    return fill_missing(abs(_max_raw(select(abs(condition) > 0, 0, -math.inf), window, -1)), math.nan)


def take_value_when(condition: Node, x: Node, window: int) -> Node:
    return _take(x, count_days_since(condition, window), window)


def compute_ema(x: Node, span: float) -> Node:
    """Return pandas' `ewm` mean from the stock's first day. As in Qlib, a span below 1 is the smoothing factor."""
    if span == 0:
        day_count = _count_days(UNBOUNDED)
        total, weight_sum = (
            make_node(Opcode.DECAY_SUM, series, (day_count - 1) / (day_count + 1), lag=UNBOUNDED - 1)
            for series in (fill_missing(x, 0), make_constant(1))
        )
        return select(_count_known(x, UNBOUNDED), total / weight_sum)
    decay = 1 - (span if span < 1 else 2 / (1 + span))
    return take_value_when(is_finite(x), _sum_known(x, UNBOUNDED, decay) / _count_known(x, UNBOUNDED, decay), UNBOUNDED)


def compute_weighted_mean(x: Node, window: int, halflife: float) -> Node:
    decay = 0.5 ** (1 / halflife)
    return _sum_known(x, window, decay) / _count_known(x, window, decay)


def compute_weighted_covariance(x: Node, y: Node, window: int, halflife: float) -> Node:
    (x, y), decay = _align_missing(x, y), 0.5 ** (1 / halflife)
    weight_sum = _count_known(x, window, decay)
    return _compute_comoment(x, y, window, decay) / (weight_sum * weight_sum)


def compute_beta(y: Node, x: Node, window: int, halflife: float = math.inf) -> Node:
    (x, y), decay = _align_missing(x, y), 0.5 ** (1 / halflife)
    return fill_missing(_compute_comoment(x, y, window, decay) / _compute_comoment(x, x, window, decay), math.nan)


def compute_full_mean(x: Node, window: int) -> Node:
    """Return the mean, missing unless all `window` values are known."""
    known = fill_missing(x, math.nan)
    return _sum_raw(known, window) / shift(make_constant(window), window - 1) if window > 1 else known


def compute_full_std(x: Node, window: int) -> Node:
    """Return the population standard deviation, missing unless all `window` values are known."""
    mean = compute_full_mean(x, window)
    return compute_sqrt(make_node(Opcode.COMOMENT, compute_full_mean(x * x, window), 1, mean, mean))
