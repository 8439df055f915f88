"""One backtest in Qlib's executor, without a recorder or a global data provider."""

from typing import Any

import pandas as pd

from qlib_film.backtest.benchmark import Benchmark
from qlib_film.backtest.config import BacktestOptions, PortfolioConfig
from qlib_film.backtest.exchange import AShareExchange
from qlib_film.backtest.executor import execute_strategy
from qlib_film.backtest.result import BacktestResult
from qlib_film.errors import InputError
from qlib_film.market.reader import QlibDataReader
from qlib_film.portfolio.orders import PlannedOrder

_SCALED_COSTS = ("commission", "min_commission", "slippage")


def run_backtest(
    scores: pd.Series | pd.DataFrame,
    config: dict[str, Any],
    reader: QlibDataReader,
    *,
    start_time: Any = None,
    end_time: Any = None,
    account: float | None = None,
    cost_multiplier: float = 1.0,
) -> BacktestResult:
    """Backtest `scores`, indexed by datetime and instrument, under PortAnaRecord's `config`.

    `start_time`, `end_time` and `account` override the config. `cost_multiplier` scales commission and slippage.
    """
    portfolio = PortfolioConfig.parse(config)
    overrides = {"start_time": start_time, "end_time": end_time, "account": account}
    given = {name: value for name, value in overrides.items() if value is not None}
    options = BacktestOptions.parse("backtest", dict(portfolio.backtest) | given)
    if scores.empty:
        raise InputError("The backtest has no scores. Check that the test segment contains a sampled day.")
    days = options.find_trading_days(reader, scores.index.get_level_values("datetime").min())
    strategy = portfolio.create_strategy(scores)
    benchmark = Benchmark(reader, options.benchmark, getattr(portfolio.strategy_options, "index", None))

    exchange_options = dict(portfolio.exchange)
    exchange_options |= {name: exchange_options[name] * cost_multiplier for name in _SCALED_COSTS}
    first_date, last_date = reader.days[[days[0], days[-1]]]
    exchange = AShareExchange(first_date, last_date, strategy.list_codes(reader), reader=reader, **exchange_options)
    qlib_account = execute_strategy(strategy, exchange, days, options.account)

    report, positions = qlib_account.get_portfolio_metrics()
    trades = exchange.trades
    # The benchmark is entered with the first fill, or with the backtest if nothing fills.
    entry_index = report.index.get_loc(trades["date"].iloc[0]) if len(trades) else 0
    report["bench"] = benchmark.compute_returns(days, days[entry_index], portfolio.exchange.deal_price)
    rows = [(date, *order) for date, orders in strategy.planned_orders.items() for order in orders]
    orders = pd.DataFrame(rows, columns=["date", *PlannedOrder._fields]).astype({"rank": "Int64"})
    return BacktestResult(
        report,
        positions,
        qlib_account.get_trade_indicator(),
        orders,
        trades,
        {"code": benchmark.code, "pool": benchmark.pool},
        strategy.get_artifacts(),
        exchange.quotes,
    )
