"""The quadratic programme of one rebalance: expected return, less risk and costs, within limits.

The variables are purchases, sales, the portfolio's measures and two slacks per measure, all in per cent. Penalised
slacks make every problem feasible. Only a few hundred purchases enter a solve; the others are added while their
reduced cost is negative, so the result is the optimum over all stocks.
"""

from typing import NamedTuple

import numpy as np
import piqp
from scipy import sparse

from qlib_film.portfolio.limits import RebalanceProblem

# The cost, in return, of exceeding a limit by one unit. The cheapest limit is relaxed first.
SLACK_PENALTIES = {
    "max_turnover": 3.0,
    "max_style_exposure": 60.0,
    "max_industry_weight": 600.0,
    "min_member_share": 3000.0,
    "invested": 12000.0,
}
# The share of each limit that is reserved for lot rounding.
ROUNDING_MARGIN = 0.01
# Risk aversion times horizon rises to meet the tracking error limit, but not so far that it outweighs a slack penalty.
MAX_RISK_WEIGHT = 20_000.0
TRACKING_ERROR_TOLERANCE, MAX_SEARCH_STEPS = 0.02, 12
PURCHASES_PER_ROUND, REDUCED_COST_TOLERANCE = 200, 1e-6
_PER_CENT = 100.0


class TradeBounds(NamedTuple):
    """The smallest and largest purchase and sale of each stock, all non-negative."""

    min_buy: np.ndarray
    max_buy: np.ndarray
    min_sell: np.ndarray
    max_sell: np.ndarray


class _Programme:
    def __init__(self, problem: RebalanceProblem, bounds: TradeBounds) -> None:
        self.problem, self.bounds = problem, bounds
        rows = problem.limit_rows
        self._lower, self._upper = rows.lower * (1 - ROUNDING_MARGIN), rows.upper * (1 - ROUNDING_MARGIN)
        self._lower[0] = self._upper[0] = problem.options.invested - 1
        self._limited = np.flatnonzero(np.isfinite(self._upper))
        self._penalties = np.array([SLACK_PENALTIES[rows.limits[row]] for row in self._limited])
        self._initial_measures = problem.compute_measures(np.zeros(len(problem.codes)))
        self._sales = np.flatnonzero(bounds.max_sell > 0)
        self._is_included = (bounds.min_buy > 0) | ((problem.weights > 0) & (bounds.max_buy > 0))
        for is_member in (problem.index_weights > 0, problem.index_weights == 0):
            self._include_purchases(np.where(is_member, -problem.expected_returns - 1, 0))

    def _include_purchases(self, reduced_costs: np.ndarray) -> bool:
        """Add the excluded purchases with the most negative reduced costs, and return whether there were any."""
        is_improving = (reduced_costs < -REDUCED_COST_TOLERANCE) & (self.bounds.max_buy > 0) & ~self._is_included
        rows = np.flatnonzero(is_improving)
        self._is_included[rows[np.argsort(reduced_costs[rows], kind="stable")[:PURCHASES_PER_ROUND]]] = True
        return bool(len(rows))

    def solve(self, risk_aversion: float) -> np.ndarray:
        """Return the optimal trades."""
        problem = self.problem
        risk_weight = 2 * risk_aversion * problem.options.horizon
        active = problem.weights - problem.index_weights
        gradient = risk_weight * problem.risk.specific_variance * active - problem.expected_returns
        while True:
            trades, duals = self._solve_included(risk_weight / _PER_CENT, gradient)
            if not self._include_purchases(gradient + problem.buy_cost_rate + problem.loadings @ duals[:-1]):
                return trades

    def _solve_included(self, risk_weight: float, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the trades, and the dual values of the equations that define the measures."""
        problem, bounds, limited = self.problem, self.bounds, self._limited
        buys, sales = np.flatnonzero(self._is_included), self._sales
        stocks, signs = np.append(buys, sales), np.repeat([1.0, -1.0], [len(buys), len(sales)])
        trade_count, measure_count, limit_count = len(stocks), len(self._lower), len(limited)
        variable_count = trade_count + measure_count + 2 * limit_count

        # No optimum buys and sells one stock, so specific risk needs no cross terms.
        covariance = problem.risk.factor_covariance
        factor_rows, factor_columns = np.triu_indices(len(covariance))
        diagonal = np.arange(trade_count)
        hessian = sparse.csc_matrix(
            (
                risk_weight
                * np.append(problem.risk.specific_variance[stocks], covariance[factor_rows, factor_columns]),
                (np.append(diagonal, trade_count + factor_rows), np.append(diagonal, trade_count + factor_columns)),
            ),
            shape=(variable_count, variable_count),
        )
        cost_rates = np.where(signs > 0, problem.buy_cost_rate, problem.sell_cost_rate)
        costs = np.concatenate([signs * gradient[stocks] + cost_rates, np.zeros(measure_count), *[self._penalties] * 2])

        equations = np.zeros((variable_count, measure_count))
        equations[:trade_count] = np.column_stack([problem.loadings[stocks] * signs[:, None], signs < 0])
        equations[trade_count : trade_count + measure_count] = -np.eye(measure_count)
        limit_columns = np.append(trade_count + limited, np.arange(trade_count + measure_count, variable_count))
        inequalities = sparse.csc_matrix(
            (np.repeat([1.0, -1.0, 1.0], limit_count), (np.tile(np.arange(limit_count), 3), limit_columns)),
            shape=(limit_count, variable_count),
        )
        free, slacks = np.full(measure_count, np.inf), np.zeros(2 * limit_count)
        lower = np.concatenate([bounds.min_buy[buys], bounds.min_sell[sales], -free, slacks])
        upper = np.concatenate([bounds.max_buy[buys], bounds.max_sell[sales], free, slacks + np.inf])

        solver = piqp.SparseSolver()
        solver.settings.eps_abs, solver.settings.eps_duality_gap_abs = 1e-7, 1e-9
        solver.settings.eps_duality_gap_rel = 0
        # The problem is feasible and bounded, but the large penalties make PIQP's certificates report otherwise.
        solver.settings.eps_primal_inf = solver.settings.eps_dual_inf = 1e-30
        solver.setup(
            hessian,
            costs,
            sparse.csc_matrix(equations.T),
            -self._initial_measures * _PER_CENT,
            inequalities,
            self._lower[limited] * _PER_CENT,
            self._upper[limited] * _PER_CENT,
            lower * _PER_CENT,
            upper * _PER_CENT,
        )
        status = solver.solve()
        # At the iteration limit the last iterate is close to the optimum, and its limits are checked like any other's.
        if status not in (piqp.PIQP_SOLVED, piqp.PIQP_MAX_ITER_REACHED):
            raise ArithmeticError(f"PIQP returned {status} for a rebalance of {len(problem.codes)} stocks.")
        sizes = (solver.result.x / _PER_CENT).clip(lower, upper)[:trade_count]
        return np.bincount(stocks, signs * sizes, len(problem.codes)), solver.result.y


def optimise_trades(problem: RebalanceProblem, bounds: TradeBounds) -> np.ndarray:
    """Return the optimal trades, as signed fractions of the account.

    The tracking error limit is met by raising the risk aversion, with a secant search in its logarithm.
    """
    programme, options = _Programme(problem, bounds), problem.options
    trades = programme.solve(options.risk_aversion)
    if options.max_tracking_error is None:
        return trades
    target = options.max_tracking_error * (1 - ROUNDING_MARGIN) * (1 - TRACKING_ERROR_TOLERANCE / 2)

    def compute_excess(candidate: np.ndarray) -> float:
        return float(np.log(max(problem.compute_tracking_error(candidate), 1e-9) / target))

    low, high = (np.log(options.risk_aversion), compute_excess(trades)), None
    max_log_aversion, slope = np.log(MAX_RISK_WEIGHT / options.horizon), -0.2
    for _ in range(MAX_SEARCH_STEPS):
        if low[1] <= TRACKING_ERROR_TOLERANCE / 2 or low[0] >= max_log_aversion:
            break
        if high is None:
            log_aversion = min(low[0] + np.clip(-low[1] / slope, 0.3, 3), max_log_aversion)
        else:
            log_aversion = low[0] + (high[0] - low[0]) * np.clip(low[1] / (low[1] - high[1]), 0.1, 0.9)
        candidate = programme.solve(np.exp(log_aversion))
        excess = compute_excess(candidate)
        if excess <= TRACKING_ERROR_TOLERANCE / 2:
            trades, high = candidate, (log_aversion, excess)
            if excess >= -TRACKING_ERROR_TOLERANCE / 2:
                break
        else:
            slope = min((excess - low[1]) / (log_aversion - low[0]), -1e-3)
            trades, low = candidate if high is None else trades, (log_aversion, excess)
    return trades
