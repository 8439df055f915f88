"""Order sizes for an optimised portfolio: bounds in whole lots, and rounding that keeps the limits."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qlib_film.market.calendar import TRADING_DAYS_PER_YEAR
from qlib_film.market.rules import BOARD_LOT
from qlib_film.portfolio.limits import RebalanceProblem
from qlib_film.portfolio.optimiser import TradeBounds

MAX_REPAIR_STEPS = 500
# The smallest change of weight in one repair step, and the smallest trade that counts as chosen by the solver.
MIN_STEP_WEIGHT, MIN_TRADE_WEIGHT = 5e-5, 1e-6
# A unit of style exposure matters about as much as this much weight.
STYLE_SCALE = 0.2


@dataclass(frozen=True)
class OrderSizes:
    """What may be ordered of each stock, in shares. `share_weights` is one share's fraction of the account.

    `max_buy` and `max_sell` are never exceeded. `min_target` and `max_target` bound the resulting holding where those
    and the lot size allow. An order below `min_economic` is placed only to exit or to reach those bounds.
    """

    held: np.ndarray
    share_weights: np.ndarray
    min_lot: np.ndarray
    increment: np.ndarray
    min_economic: np.ndarray
    max_buy: np.ndarray
    max_sell: np.ndarray
    min_target: np.ndarray
    max_target: np.ndarray

    def _round_down(self, shares: np.ndarray) -> np.ndarray:
        return np.where(shares >= self.min_lot, np.floor(shares / self.increment) * self.increment, 0)

    def _round_up(self, shares: np.ndarray) -> np.ndarray:
        return np.where(shares > 0, np.maximum(np.ceil(shares / self.increment) * self.increment, self.min_lot), 0)

    @cached_property
    def min_order(self) -> np.ndarray:
        return self._round_up(np.maximum(self.min_economic, 1))

    def _bound_side(
        self, required: np.ndarray, allowed: np.ndarray, cap: np.ndarray, exit_size: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return valid sizes between `required` and `allowed`, or the nearest outside them if there is none."""
        lower = np.minimum(self._round_up(required), exit_size)
        upper, cap = (np.where(size >= exit_size, exit_size, self._round_down(size)) for size in (allowed, cap))
        upper = np.where((lower > upper) & (lower - allowed < required - upper), lower, upper)
        upper = np.minimum(upper, cap)
        lower = np.minimum(lower, upper)
        return lower, np.where(upper < np.minimum(self.min_order, exit_size), lower, upper)

    @cached_property
    def share_bounds(self) -> TradeBounds:
        shortfall, room = self.min_target - self.held, self.max_target - self.held
        purchases = self._bound_side(shortfall, room, self.max_buy, np.full(len(self.held), np.inf))
        return TradeBounds(*purchases, *self._bound_side(-room, -shortfall, self.max_sell, self.held))

    @property
    def weight_bounds(self) -> TradeBounds:
        return TradeBounds(*(shares * self.share_weights for shares in self.share_bounds))


class _Rounding:
    """The stocks that the continuous solution trades, each restricted to its side."""

    def __init__(self, sizes: OrderSizes, trades: np.ndarray) -> None:
        bounds = sizes.share_bounds
        is_forced = (bounds.min_buy > 0) | (bounds.min_sell > 0)
        rows = self.rows = np.flatnonzero((np.abs(trades) > MIN_TRADE_WEIGHT) | is_forced)
        self.is_sale = trades[rows] < 0
        self.lower = np.where(self.is_sale, bounds.min_sell[rows], bounds.min_buy[rows])
        self.upper = np.where(self.is_sale, bounds.max_sell[rows], bounds.max_buy[rows])
        self.unit_trades = np.where(self.is_sale, -1, 1) * sizes.share_weights[rows]
        self._increment, self._min_lot = sizes.increment[rows], sizes.min_lot[rows]
        self._exit_size = np.where(self.is_sale, sizes.held[rows], np.inf)
        self._min_order = np.minimum(sizes.min_order[rows], self._exit_size)
        self._step = np.ceil(MIN_STEP_WEIGHT / sizes.share_weights[rows] / BOARD_LOT) * BOARD_LOT

    def round_sizes(self, shares: np.ndarray) -> np.ndarray:
        """Return the nearest valid sizes. A sale that would leave less than a lot becomes an exit."""
        rounded = np.maximum(np.round(shares / self._increment) * self._increment, self._min_order)
        rounded = np.where(rounded > self._exit_size - self._min_lot, self._exit_size, rounded)
        return np.where(shares < self._min_order / 2, 0, rounded).clip(self.lower, self.upper)

    def list_neighbours(self, shares: np.ndarray) -> np.ndarray:
        """Return the next larger and the next smaller valid size, shape (2, stocks)."""
        larger = np.maximum(shares + self._step, self._min_order)
        smaller = (shares - self._step) // self._increment * self._increment
        return self.round_sizes(np.stack([larger, np.where(smaller < self._min_order, 0, smaller)]))


def round_to_lots(problem: RebalanceProblem, sizes: OrderSizes, trades: np.ndarray) -> np.ndarray:
    """Return signed shares near `trades`.

    After rounding to the nearest size, a greedy search changes one order at a time while that reduces the squared
    excess over the limits. A limit that `trades` already exceeds is taken at that value.
    """
    rounding, limits, risk = _Rounding(sizes, trades), problem.limit_rows, problem.risk
    rows, unit_trades = rounding.rows, rounding.unit_trades
    shares = rounding.round_sizes(trades[rows] / unit_trades)
    optimal_measures = problem.compute_measures(trades)
    lower, upper = np.minimum(limits.lower, optimal_measures), np.maximum(limits.upper, optimal_measures)
    scales = np.where(np.array(limits.limits) == "max_style_exposure", STYLE_SCALE, 1)
    max_tracking_error = max(problem.options.max_tracking_error or np.inf, problem.compute_tracking_error(trades))

    def compute_violation(measures: np.ndarray, specific_variance: np.ndarray) -> np.ndarray:
        exposures = measures[..., :-2]
        variance = (exposures @ risk.factor_covariance * exposures).sum(axis=-1) + specific_variance
        excess_risk = (np.sqrt(variance.clip(min=0) * TRADING_DAYS_PER_YEAR) - max_tracking_error).clip(min=0)
        return (((measures - measures.clip(lower, upper)) * scales) ** 2).sum(axis=-1) + (5 * excess_risk) ** 2

    unit_measures = np.column_stack([problem.loadings[rows], -1.0 * rounding.is_sale]) * unit_trades[:, None]
    measures = problem.compute_measures(np.zeros(len(trades))) + shares @ unit_measures
    active = problem.weights - problem.index_weights
    active[rows] += shares * unit_trades
    for _ in range(MAX_REPAIR_STEPS if len(rows) else 0):
        specific_variance = risk.compute_specific_variance(active)
        if not (violation := compute_violation(measures, specific_variance)):
            break
        steps = rounding.list_neighbours(shares) - shares
        # One order's effect on the specific covariances is neglected until the next step.
        variance_changes = risk.specific_variance[rows] * (
            (active[rows] + steps * unit_trades) ** 2 - active[rows] ** 2
        )
        violations = compute_violation(
            measures + steps[..., None] * unit_measures, specific_variance + variance_changes
        )
        direction, stock = np.unravel_index(violations.argmin(), violations.shape)
        if violations[direction, stock] > violation - 1e-14:
            break
        shares[stock] += steps[direction, stock]
        measures += steps[direction, stock] * unit_measures[stock]
        active[rows[stock]] += steps[direction, stock] * unit_trades[stock]
    changes = np.zeros(len(trades))
    changes[rows] = shares * np.sign(unit_trades)
    return changes
