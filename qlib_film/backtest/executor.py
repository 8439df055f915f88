"""Qlib's daily executor and account, on an explicit calendar and without their per-stock overhead."""

import warnings
from collections import defaultdict
from typing import Any

import pandas as pd
from qlib.backtest.account import Account
from qlib.backtest.decision import BaseTradeDecision
from qlib.backtest.executor import SimulatorExecutor
from qlib.backtest.utils import CommonInfrastructure
from qlib.strategy.base import BaseStrategy

from qlib_film.backtest.config import POSITION_TYPE
from qlib_film.backtest.exchange import AShareExchange
from qlib_film.backtest.trade_calendar import ExplicitCalendar
from qlib_film.portfolio.schedule import build_extended_dates


class _DailyAccount(Account):
    def update_current_position(
        self, trade_start_time: pd.Timestamp, trade_end_time: pd.Timestamp, trade_exchange: AShareExchange
    ) -> None:
        quotes, position = trade_exchange.quotes, self.current_position
        codes, column = position.get_stock_list(), quotes.get_column(trade_start_time)
        rows = [quotes.rows[code] for code in codes]
        prices = quotes.last_close[rows, column] * quotes.factor[rows, column]
        for code, price in zip(codes, prices.tolist(), strict=True):
            stock = position.position[code]
            stock["price"], stock["count_day"] = price, stock.get("count_day", 0) + 1


class _DailyExecutor(SimulatorExecutor):
    def __init__(self, calendar: ExplicitCalendar, common_infra: CommonInfrastructure) -> None:
        self._explicit_calendar = calendar
        super().__init__("day", generate_portfolio_metrics=True, common_infra=common_infra)

    def reset(self, common_infra: CommonInfrastructure | None = None, **kwargs: Any) -> None:
        self.level_infra.reset_infra(trade_calendar=self._explicit_calendar)
        super().reset(common_infra, **kwargs)

    def _collect_data(self, trade_decision: BaseTradeDecision, level: int = 0) -> tuple[list[Any], dict[str, Any]]:
        """Deal the orders in sequence. A step is one day, so Qlib's date check for each order is not needed."""
        exchange, fills = self.trade_exchange, []
        dealt_amounts: dict[str, float] = defaultdict(float)
        for order in trade_decision.get_decision():
            fills.append((order, *exchange.deal_order(order, self.trade_account, None, dealt_amounts)))
            dealt_amounts[order.stock_id] += order.deal_amount
        return fills, {"trade_info": fills}


def execute_strategy(strategy: BaseStrategy, exchange: AShareExchange, days: range, cash: float) -> Account:
    """Run Qlib's executor over `days`, and return its account."""
    account = _DailyAccount(cash, benchmark_config={"benchmark": None}, pos_type=POSITION_TYPE)
    common_infra = CommonInfrastructure(trade_account=account, trade_exchange=exchange)
    executor = _DailyExecutor(ExplicitCalendar(build_extended_dates(exchange.quotes.reader), days), common_infra)
    strategy.reset(level_infra=executor.get_level_infra(), common_infra=common_infra)
    execute_result = None
    with warnings.catch_warnings():
        # Qlib averages over each day's orders, and warns on every day that has none.
        warnings.filterwarnings("ignore", "Mean of empty slice")
        while not executor.finished():
            execute_result = executor.execute(strategy.generate_trade_decision(execute_result))
            strategy.post_exe_step(execute_result)
    strategy.post_upper_level_exe_step()
    return account
