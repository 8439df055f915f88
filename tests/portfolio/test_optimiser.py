from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest

from qlib_film.market.rules import get_lot_rule, round_down_to_lots
from qlib_film.portfolio import optimiser
from qlib_film.portfolio.limits import EnhancementOptions, RebalanceProblem
from qlib_film.portfolio.lots import OrderSizes, round_to_lots
from qlib_film.portfolio.optimiser import TradeBounds, optimise_trades
from qlib_film.risk import RiskSnapshot

STYLES, INDUSTRIES = ["size", "beta"], ["a", "b", "c", "d"]


def make_problem(seed, stock_count=200, **options):
    """Half of the stocks are members, and the portfolio holds the index."""
    random = np.random.default_rng(seed)
    styles, industries = random.standard_normal((stock_count, 2)), np.eye(4)[random.integers(4, size=stock_count)]
    volatilities = np.array([0.012, 0.003, 0.003, *[0.006] * 4])
    risk = RiskSnapshot(
        np.column_stack([np.ones(stock_count), styles, industries]),
        np.outer(volatilities, volatilities) * (0.2 + 0.8 * np.eye(7)),
        random.uniform(0.01, 0.03, stock_count) ** 2,
        STYLES,
        INDUSTRIES,
    )
    index_weights = random.lognormal(sigma=0.7, size=stock_count) * (np.arange(stock_count) % 2)
    index_weights /= index_weights.sum()
    returns = 0.004 * (random.standard_normal(stock_count) + styles[:, 0] + industries[:, 0])
    codes = [f"SH6{88 if row % 5 == 0 else 0:02}{row:03}" for row in range(stock_count)]
    parsed = EnhancementOptions(index="csi500", **options)
    return RebalanceProblem(parsed, codes, returns, 0.995 * index_weights, index_weights, risk, 0.001, 0.002)


def make_bounds(problem, max_active=0.02):
    zeros = np.zeros(len(problem.codes))
    return TradeBounds(zeros, zeros + max_active, zeros, problem.weights.clip(max=max_active))


def solve_reference(problem, bounds):
    """The same problem written directly, with tracking error as a cone and no slack."""
    options, risk, margin = problem.options, problem.risk, 1 - optimiser.ROUNDING_MARGIN
    trades = cp.Variable(len(problem.codes))
    active = problem.weights + trades - problem.index_weights
    exposures = risk.exposures.T @ active
    risks = cp.hstack(
        [np.linalg.cholesky(risk.factor_covariance).T @ exposures, cp.multiply(risk.specific_variance**0.5, active)]
    )
    costs = 0.001 * cp.sum(cp.pos(trades)) + 0.002 * cp.sum(cp.neg(trades))
    utility = (
        problem.expected_returns @ trades - costs - options.risk_aversion * options.horizon * cp.sum_squares(risks)
    )
    limits = [
        trades <= bounds.max_buy,
        trades >= -bounds.max_sell,
        cp.sum(problem.weights + trades) == 0.995,
        cp.abs(exposures[1:3]) <= 0.3 * margin,
        cp.abs(exposures[3:]) <= 0.02 * margin,
        (problem.index_weights == 0) @ trades <= 0.2 * 0.995 * margin,
        cp.sum(cp.neg(trades)) <= options.max_turnover * margin,
        cp.norm(risks) * 238**0.5 <= (options.max_tracking_error or 1),
    ]
    cp.Problem(cp.Maximize(1000 * utility), limits).solve(cp.CLARABEL)
    return trades.value


@pytest.mark.parametrize("options", [{"max_turnover": 0.15}, {"max_turnover": 0.6, "risk_aversion": 30}])
def test_trades_equal_those_of_a_direct_formulation(options, monkeypatch):
    monkeypatch.setattr(optimiser, "PURCHASES_PER_ROUND", 3)
    problem = make_problem(0, max_tracking_error=None, **options)
    bounds = make_bounds(problem)
    trades = optimise_trades(problem, bounds)
    assert np.abs(trades).sum() > 0.25
    np.testing.assert_allclose(trades, solve_reference(problem, bounds), atol=2e-5)


def test_tracking_error_limit_gives_the_optimum_of_the_cone_programme():
    problem = make_problem(1, max_tracking_error=0.015, max_turnover=0.6)
    bounds = make_bounds(problem)
    trades = optimise_trades(problem, bounds)
    tracking_error = problem.compute_tracking_error(trades)
    assert 0.0145 < tracking_error < 0.015
    reference = replace(problem, options=problem.options.model_copy(update={"max_tracking_error": tracking_error}))
    np.testing.assert_allclose(trades, solve_reference(reference, bounds), atol=2e-5)


def test_turnover_is_relaxed_before_industry_weights_and_after_tracking_error():
    problem = make_problem(2, max_turnover=0.02, max_active_weight=None, max_tracking_error=0.002)
    tilted = problem.weights * (1 + problem.risk.exposures[:, 3])
    problem = replace(problem, weights=tilted * 0.995 / tilted.sum())
    limits = {row.limit for row in problem.find_relaxations(optimise_trades(problem, make_bounds(problem)))}
    assert limits == {"max_turnover", "max_tracking_error"}

    problem = replace(problem, options=problem.options.model_copy(update={"max_industry_weight": None}))
    limits = {row.limit for row in problem.find_relaxations(optimise_trades(problem, make_bounds(problem)))}
    assert limits == {"max_tracking_error"}


def make_sizes(problem, account, random, locked_share=0.0):
    stock_count, limit = len(problem.codes), problem.options.max_active_weight
    share_weights = random.lognormal(2.5, 0.7, stock_count) / account
    max_buy, max_sell = np.where(
        random.random((2, stock_count)) < locked_share, 0, random.lognormal(15, 1, stock_count)
    )
    return OrderSizes(
        np.floor(problem.weights / share_weights),
        share_weights,
        *np.array([get_lot_rule(code) for code in problem.codes], float).T,
        2500 / account / share_weights,
        max_buy,
        max_sell,
        (problem.index_weights - limit).clip(min=0) / share_weights,
        (problem.index_weights + limit) / share_weights,
    )


def list_broken_limits(problem, trades):
    options, exposures, tolerance = problem.options, problem.risk.exposures, 1.001e-4
    weights = problem.weights + trades
    active = weights - problem.index_weights
    covariance = exposures @ problem.risk.factor_covariance @ exposures.T + np.diag(problem.risk.specific_variance)
    excesses = {
        ("max_tracking_error", ""): (active @ covariance @ active * 238) ** 0.5 - options.max_tracking_error,
        ("max_turnover", ""): -trades[trades < 0].sum() - options.max_turnover,
        ("min_member_share", ""): weights[problem.index_weights == 0].sum() - 0.995 * (1 - options.min_member_share),
        ("invested", ""): max(0.99 - weights.sum(), weights.sum() - 0.997),
    }
    for limit, names, values in [
        ("max_active_weight", problem.codes, active),
        ("max_style_exposure", STYLES, active @ exposures[:, 1:3]),
        ("max_industry_weight", INDUSTRIES, active @ exposures[:, 3:]),
    ]:
        excesses |= {
            (limit, name): abs(value) - getattr(options, limit) for name, value in zip(names, values, strict=True)
        }
    return {key for key, excess in excesses.items() if excess > tolerance}


def test_no_limit_is_broken_without_a_recorded_relaxation():
    broken_limits, unbroken_count = set(), 0
    for seed in range(60):
        random = np.random.default_rng(seed)
        choices = {
            "max_tracking_error": [0.005, 0.03, 0.1],
            "max_active_weight": [0.002, 0.02, 0.05],
            "max_industry_weight": [0, 0.01, 0.05],
            "max_style_exposure": [0, 0.1, 0.5],
            "min_member_share": [0, 0.8, 1],
            "max_turnover": [0, 0.1, 1],
        }
        problem = make_problem(seed, 80, **{name: float(random.choice(values)) for name, values in choices.items()})
        concentrated = random.random(80) ** 8
        start = [problem.weights, np.zeros(80), concentrated / concentrated.sum()][seed % 3]
        sizes = make_sizes(
            replace(problem, weights=start), 10 ** random.uniform(6, 9.5), random, random.choice([0, 0.1, 0.7])
        )
        problem = replace(problem, weights=sizes.held * sizes.share_weights)
        shares = round_to_lots(problem, sizes, optimise_trades(problem, sizes.weight_bounds))

        assert (shares <= sizes.max_buy).all() and (-shares <= np.minimum(sizes.max_sell, sizes.held)).all(), seed
        for code, change, held in zip(problem.codes, shares, sizes.held, strict=True):
            assert change == -held or abs(change) == round_down_to_lots(code, abs(change)), seed
        broken = list_broken_limits(problem, shares * sizes.share_weights)
        assert broken == {(row.limit, row.name) for row in problem.find_relaxations(shares * sizes.share_weights)}, seed
        broken_limits |= {limit for limit, _ in broken}
        unbroken_count += not broken
    assert broken_limits == {*choices, "invested"} and unbroken_count


@pytest.mark.parametrize("account", [1e6, 1e7, 1e9])
def test_feasible_limits_survive_lot_rounding(account):
    for seed in range(5):
        problem = make_problem(seed, max_active_weight=0.02, max_style_exposure=0.3)
        problem = replace(problem, weights=np.zeros(len(problem.codes)))
        sizes = make_sizes(problem, account, np.random.default_rng(seed))
        sizes = replace(sizes, max_buy=np.full(len(problem.codes), np.inf))
        trades = round_to_lots(problem, sizes, optimise_trades(problem, sizes.weight_bounds)) * sizes.share_weights
        assert not list_broken_limits(problem, trades), seed
        assert trades[trades > 0].min() * account >= 2500
