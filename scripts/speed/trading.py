"""The trading rows: the same fills in Qlib's executor on each exchange, and one rebalance by each optimiser."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from qlib.backtest import backtest
from qlib.backtest.decision import Order, TradeDecisionWO
from qlib.backtest.exchange import Exchange
from qlib.strategy.base import BaseStrategy

from qlib_film.backtest.exchange import AShareExchange
from qlib_film.backtest.executor import execute_strategy
from qlib_film.backtest.strategy import TopRankStrategy
from qlib_film.handlers import FilmHandler
from qlib_film.market.calendar import get_day_range
from qlib_film.market.reader import QlibDataReader
from qlib_film.market.rules import get_lot_rule
from qlib_film.portfolio.limits import EnhancementOptions, RebalanceProblem
from qlib_film.portfolio.lots import OrderSizes, round_to_lots
from qlib_film.portfolio.optimiser import ROUNDING_MARGIN, optimise_trades
from qlib_film.risk import load_index_weights, load_risk_model
from speed.inputs import Inputs, Stopwatch, init_qlib

START, END, HOLDING_COUNT, ACCOUNT, COST_RATE = "2020-01-02", "2021-12-30", 800, 1e8, 0.001
# The costs that Qlib's exchange can express.
_FLAT_COSTS: dict[str, Any] = {"commission": COST_RATE, "slippage": 0, "stamp_duty": False, "max_volume_share": None}
# The limits that Qlib's optimiser can express. The account is large, so that lots hardly change the weights.
MAX_ACTIVE_WEIGHT, MAX_STYLE_EXPOSURE, MAX_INDUSTRY_WEIGHT, MAX_TURNOVER = 0.01, 0.3, 0.02, 0.15
RISK_AVERSION, OPTIMISED_ACCOUNT = 20.0, 1e9


class ReplayStrategy(BaseStrategy):
    def __init__(self, fills: dict[pd.Timestamp, list[tuple[str, float, int]]]) -> None:
        super().__init__()
        self.fills = fills

    def generate_trade_decision(self, execute_result: Any = None) -> TradeDecisionWO:
        start, end = self.trade_calendar.get_step_time()
        return TradeDecisionWO([Order(*fill, start, end) for fill in self.fills.get(start, ())], self)


def _run_on_our_exchange(strategy: BaseStrategy, codes: list[str]) -> tuple[AShareExchange, pd.DataFrame]:
    exchange = AShareExchange(START, END, codes, **_FLAT_COSTS)
    account = execute_strategy(strategy, exchange, get_day_range(exchange.quotes.reader.days, START, END), ACCOUNT)
    return exchange, account.get_portfolio_metrics()[0]


def _record_fills(inputs: Inputs) -> tuple[list[str], ReplayStrategy]:
    """Return the codes and fills of a monthly portfolio of the stocks with the lowest turnover."""
    init_qlib(inputs.qlib_directory)
    scores = -FilmHandler(start_time="2019-12-01", end_time=END, window=1).fetch(col_set="feature")["turn20"]
    codes = sorted(scores.index.unique("instrument"))
    strategy = TopRankStrategy(scores, topk=min(HOLDING_COUNT // inputs.every, len(codes) // 2))
    exchange = _run_on_our_exchange(strategy, codes)[0]
    fills: dict[pd.Timestamp, list[tuple[str, float, int]]] = {}
    for date, code, side, shares, *_ in exchange.trades.itertuples(index=False):
        amount = shares / exchange.get_factor(code, date, date)
        fills.setdefault(date, []).append((code, amount, Order.BUY if side == "buy" else Order.SELL))
    return codes, ReplayStrategy(fills)


def backtest_ours(inputs: Inputs, watch: Stopwatch) -> np.ndarray:
    codes, strategy = _record_fills(inputs)
    with watch:
        return _run_on_our_exchange(strategy, codes)[1]["account"].to_numpy() / ACCOUNT


def backtest_peer(inputs: Inputs, watch: Stopwatch) -> np.ndarray:
    codes, strategy = _record_fills(inputs)
    costs = {"open_cost": COST_RATE, "close_cost": COST_RATE, "min_cost": 5, "trade_unit": None}
    executor: dict[str, Any] = {"class": "SimulatorExecutor", "module_path": "qlib.backtest.executor"}
    executor["kwargs"] = {"time_per_step": "day", "generate_portfolio_metrics": True}
    with watch, warnings.catch_warnings(action="ignore"):
        # The fills have passed the price limits already.
        exchange = Exchange("day", START, END, codes, "close", limit_threshold=99.0, **costs)
        reports, _ = backtest(START, END, strategy, executor, "CSI_ALL_EW", ACCOUNT, {"exchange": exchange})
    return reports["1day"][0]["account"].to_numpy() / ACCOUNT


def _optimise_weights(problem: RebalanceProblem, prices: np.ndarray) -> np.ndarray:
    share_weights, unlimited = prices / OPTIMISED_ACCOUNT, np.full(len(prices), np.inf)
    min_lot, increment = np.array([get_lot_rule(code) for code in problem.codes], float).T
    targets = [(problem.index_weights + side * MAX_ACTIVE_WEIGHT).clip(min=0) / share_weights for side in (-1, 1)]
    held = np.round(problem.weights / share_weights)
    sizes = OrderSizes(held, share_weights, min_lot, increment, min_lot, unlimited, unlimited, *targets)
    return (held + round_to_lots(problem, sizes, optimise_trades(problem, sizes.weight_bounds))) * share_weights


def _build_problem(inputs: Inputs) -> tuple[RebalanceProblem, np.ndarray]:
    """Return a rebalance of every stock on the last day against CSI500, from the optimum of correlated scores."""
    reader = QlibDataReader(inputs.qlib_directory)
    day, codes = len(reader.days) - 1, sorted(reader.read_pool("all"))
    close, factor = (reader.read_many(codes, name, day, day + 1)[:, 0].astype(float) for name in ("close", "factor"))
    codes, prices = np.array(codes)[close > 0].tolist(), (close / factor)[close > 0]
    index_weights = load_index_weights(reader, "csi500").get_weights(day).reindex(codes, fill_value=0).to_numpy()
    index_weights = index_weights / index_weights.sum()
    risk = load_risk_model(reader).get_snapshot(day, codes)
    # As Qlib scales them: to the stocks' mean volatility.
    volatility = np.sqrt(
        np.mean((risk.exposures @ risk.factor_covariance * risk.exposures).sum(axis=1) + risk.specific_variance)
    )
    earlier, noise = np.random.default_rng(0).standard_normal((2, len(codes)))
    earlier, scores = (volatility * values / values.std() for values in (earlier, earlier + 0.5 * noise))
    limits = {
        "max_style_exposure": MAX_STYLE_EXPOSURE,
        "max_industry_weight": MAX_INDUSTRY_WEIGHT,
        "max_turnover": MAX_TURNOVER,
    }
    options = EnhancementOptions.parse(
        "rebalance",
        {"index": "csi500", "invested": 1, "horizon": 1, "risk_aversion": RISK_AVERSION, "min_member_share": 0}
        | {name: limit / (1 - ROUNDING_MARGIN) for name, limit in limits.items()}
        | {"max_tracking_error": None},
    )
    problem = RebalanceProblem(options, codes, earlier, np.zeros(len(codes)), index_weights, risk, 0, 0)
    return replace(problem, expected_returns=scores, weights=_optimise_weights(problem, prices)), prices


def rebalance_ours(inputs: Inputs, watch: Stopwatch) -> np.ndarray:
    problem, prices = _build_problem(inputs)
    with watch:
        return _optimise_weights(problem, prices)


def rebalance_peer(inputs: Inputs, watch: Stopwatch) -> np.ndarray:
    from qlib.contrib.strategy.optimizer import EnhancedIndexingOptimizer

    problem, _ = _build_problem(inputs)
    risk = problem.risk
    factor_limits = [
        1,
        *[MAX_STYLE_EXPOSURE] * len(risk.style_names),
        *[MAX_INDUSTRY_WEIGHT] * len(risk.industry_names),
    ]
    optimiser = EnhancedIndexingOptimizer(RISK_AVERSION, 2 * MAX_TURNOVER, MAX_ACTIVE_WEIGHT, factor_limits)
    model = risk.exposures, risk.factor_covariance, risk.specific_variance
    with watch:
        return optimiser(problem.expected_returns, *model, problem.weights, problem.index_weights)
