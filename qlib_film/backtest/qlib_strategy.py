"""Runs any Qlib strategy on what was known at the previous close."""

import datetime
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
from qlib.backtest.account import Account
from qlib.backtest.decision import TradeDecisionWO
from qlib.backtest.position import Position
from qlib.backtest.utils import CommonInfrastructure, LevelInfrastructure
from qlib.strategy.base import BaseStrategy

from qlib_film.backtest.exchange import PlanningExchange
from qlib_film.backtest.strategy import Plan, PlannedStrategy, Rebalance
from qlib_film.backtest.trade_calendar import ExplicitCalendar
from qlib_film.market.quotes import Quotes
from qlib_film.portfolio.costs import Costs
from qlib_film.portfolio.orders import AccountSnapshot, PlanState


class QlibStrategyAdapter(PlannedStrategy):
    """Gives `strategy` a PlanningExchange and a position in whole shares, and carries over its unfilled orders."""

    def __init__(self, signal: pd.Series | pd.DataFrame, strategy: BaseStrategy, position_type: type[Position]) -> None:
        super().__init__(signal)
        self.strategy, self._position_type = strategy, position_type
        self._execute_result: Any = None
        self._entry_dates: dict[str, datetime.date] = {}

    def bind_market(self, quotes: Quotes, costs: Costs, days: range, signal_days: np.ndarray | None = None) -> None:
        super().bind_market(quotes, costs, days, signal_days)
        self._planning_exchange = PlanningExchange(quotes, costs)
        self._account = Account(port_metr_enabled=False)
        self._calendar = ExplicitCalendar(self.dates, days)
        common_infra = CommonInfrastructure(trade_account=self._account, trade_exchange=self._planning_exchange)
        level_infra = LevelInfrastructure(trade_calendar=self._calendar, common_infra=common_infra)
        self.strategy.reset(level_infra=level_infra, common_infra=common_infra)

    def _needs_plan(self, day: int) -> bool:
        return True

    def generate_trade_decision(self, execute_result: Any = None) -> TradeDecisionWO:
        self._execute_result = execute_result
        return super().generate_trade_decision(execute_result)

    def post_exe_step(self, execute_result: Any) -> None:
        self.strategy.post_exe_step(execute_result)

    def post_upper_level_exe_step(self) -> None:
        self.strategy.post_upper_level_exe_step()

    def _build_position(self, day: int, account: AccountSnapshot, factors: list[float]) -> Position:
        entry_dates = np.array([self._entry_dates[code] for code in account.shares], "datetime64[D]")
        holding_days = (day + 1 - np.searchsorted(self.dates, entry_dates)).tolist()
        stocks = {}
        for (code, shares), day_count in zip(account.shares.items(), holding_days, strict=True):
            price, factor = account.prices[code], factors[self.quotes.rows[code]]
            weight = shares * price / account.total_value
            stocks[code] = {
                "amount": shares / factor,
                "price": price * factor,
                "weight": weight,
                "count_day": day_count,
            }
        return self._position_type(account.cash, stocks)

    def compute_rebalance(self, day: int, scores: pd.Series, account: AccountSnapshot) -> Rebalance:
        factors, rows = self.quotes.factor[:, day - self.quotes.days.start].tolist(), self.quotes.rows
        self._planning_exchange.day = day
        self._calendar.trade_step = day + 1 - self._calendar.start_index
        self._account.current_position = self._build_position(day, account, factors)
        changes: dict[str, float] = defaultdict(float)
        for order in self.strategy.generate_trade_decision(self._execute_result).get_decision():
            if order.stock_id in rows and np.isfinite(order.amount * account.prices[order.stock_id]):
                changes[order.stock_id] += order.amount_delta * factors[rows[order.stock_id]]
        return Rebalance(changes)

    def plan_orders(self, day: int, account: AccountSnapshot, state: PlanState | None, force: bool = False) -> Plan:
        # Without a previous state, holdings count as old enough for any minimum holding period.
        known_dates = state.entry_dates if state else None
        default_date = self.dates[0 if known_dates is None else day].item()
        self._entry_dates = {code: (known_dates or {}).get(code, default_date) for code in account.shares}
        has_signal = day in self._signal_dates
        scores = self._get_ranked_scores(day) if has_signal or day in self.schedule else pd.Series()
        # A Qlib strategy may also trade on a day without a signal.
        rebalance = self.compute_rebalance(day, scores, account)
        if has_signal or rebalance.changes:
            plan = self._plan_rebalance(day, account, rebalance, scores.index.tolist())
        else:
            plan = self._plan_carry_over(day, account, state)
        plan.state.entry_dates = self._entry_dates
        return plan
